"""Read a GPU MODE task folder, and the contest file that names its leaderboard. No torch."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, Field

from warpwright.errors import UsageError
from warpwright.problems.text import read, validated
from warpwright.records import Shape

MANIFEST = "task.yml"
_SUBMISSION = "@SUBMISSION@"


def _as_sent(value: Any) -> int | str:
    """A case's value after its trip through the venue's cases file, where only integers are parsed again."""
    if isinstance(value, list) and all(type(item) is int for item in value):
        return str(value)
    if not isinstance(value, int | str):
        raise ValueError("must be an integer, a word, a boolean or a list of integers")
    return str(value) if isinstance(value, bool) else value


_Case = dict[str, Annotated[int | str, BeforeValidator(_as_sent)]]


class _File(BaseModel):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    source: Annotated[str, Field(pattern=r"^[^\x00]+$")]


class _Config(BaseModel):
    main: str = "eval.py"


class _Manifest(BaseModel):
    files: list[_File]
    lang: Literal["py", "cu"] = "py"
    description: str = ""
    config: _Config = _Config()
    tests: list[_Case] = []
    benchmarks: Annotated[list[_Case], Field(min_length=1)]
    ranking_by: Literal["last", "mean", "geom"] = "last"
    multi_gpu: bool = False
    gpus: list[str] = []


class _Entry(BaseModel):
    directory: str
    name: str
    gpus: list[str] = []


class _Contest(BaseModel):
    problems: list[_Entry]


def _yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(read(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path}: is not YAML: {' '.join(str(error).split())}") from error


class TaskFolder:
    def __init__(self, folder: Path) -> None:
        self.path = folder / MANIFEST
        self.manifest = manifest = validated(_Manifest, _yaml(self.path), self.path)
        if manifest.multi_gpu:
            raise UsageError(f"{self.path}: is refused: the task needs several GPUs, and a candidate gets one")
        if manifest.lang != "py":
            raise UsageError(f"{self.path}: lang: only Python tasks can be loaded, not {manifest.lang!r}")
        self.sources = {
            file.name: Path(os.path.normpath(folder / file.source))
            for file in manifest.files
            if file.source != _SUBMISSION
        }
        for name in dict.fromkeys(["reference.py", *self.sources]):
            if name not in self.sources:
                raise UsageError(f"{self.path}: files: {name} is not listed")
            if not self.sources[name].is_file():
                raise UsageError(f"{self.path}: files: {name} should be at {self.sources[name]}, and is not")
        self.contest, entry = _leaderboard(folder)
        self.leaderboard = entry.name if entry else folder.name
        self.gpus = entry.gpus if entry else manifest.gpus
        self.seeded = any("seed" in case for case in manifest.tests + manifest.benchmarks)

    def shapes(self) -> tuple[list[Shape], list[Shape]]:
        """The tests and the benchmarks, without their seeds. A benchmark that does not rank is only checked."""
        tests, benchmarks = (
            [{key: value for key, value in case.items() if key != "seed"} for case in cases]
            for cases in (self.manifest.tests, self.manifest.benchmarks)
        )
        if self.manifest.ranking_by == "last":
            tests, benchmarks = tests + benchmarks[:-1], benchmarks[-1:]
        return [shape for index, shape in enumerate(tests) if shape not in tests[:index]], benchmarks

    def paths(self) -> list[Path]:
        return [self.path, *self.sources.values(), *filter(None, [self.contest])]


def _leaderboard(folder: Path) -> tuple[Path | None, _Entry | None]:
    for parent in folder.parents[:3]:
        for path in sorted(parent.glob("*.yaml")):
            with contextlib.suppress(UsageError):  # a folder above may hold any YAML file
                for entry in validated(_Contest, _yaml(path), path).problems:
                    if parent / entry.directory == folder:
                        return path, entry
    return None, None
