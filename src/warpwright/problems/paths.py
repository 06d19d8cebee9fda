"""Tell from a path which kind of problem it is. Only loading one imports torch."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from warpwright.errors import UsageError
from warpwright.problems.definitions import SOL_DEFINITION, Bundle
from warpwright.problems.task_folder import MANIFEST, TaskFolder
from warpwright.problems.text import read

if TYPE_CHECKING:
    from warpwright.problems.base import Problem


def _open(path: Path) -> TaskFolder | Bundle | str:
    """A problem's files, read and validated but not run. A Python file is its text."""
    if path.is_dir() and (path / MANIFEST).exists():
        return TaskFolder(path)
    if path.name == MANIFEST:
        return TaskFolder(path.parent)
    if path.is_dir() and any((path / name).exists() for name in (SOL_DEFINITION, "definitions")):
        return Bundle(path)
    if path.is_file() and path.suffix in (".json", ".jsonl"):
        return Bundle(path)
    if path.name == "reference.py" and any(path.with_name(name).exists() for name in (MANIFEST, SOL_DEFINITION)):
        raise UsageError(f"{path}: is only a part of a problem; give its folder")
    if path.is_file() and path.suffix == ".py":
        return read(path)
    patterns = [f"*/{MANIFEST}", f"*/{SOL_DEFINITION}", "[0-9]*_*.py"] if path.is_dir() else []
    if inner := [file for pattern in patterns for file in sorted(path.glob(pattern))]:
        example = inner[0] if inner[0].suffix == ".py" else inner[0].parent
        raise UsageError(f"{path}: holds problems; give the path of one, such as {example}")
    raise UsageError(
        f"{path}: a problem is a built-in name, a .py file, a folder with {MANIFEST} or {SOL_DEFINITION}, "
        "or a definition's .json file"
    )


def files_read(path: Path) -> list[Path]:
    """Every file that loading this problem reads. Some may lie beside or above `path`."""
    opened = _open(path)
    return [path] if isinstance(opened, str) else opened.paths()


def load_path(path: Path) -> "Problem":
    opened = _open(path)
    if isinstance(opened, TaskFolder):
        from warpwright.problems.gpumode import GpuModeTask

        return GpuModeTask(opened)
    if isinstance(opened, Bundle):
        from warpwright.problems.flashinfer import DefinitionProblem

        return DefinitionProblem(opened)
    if re.search(r"^(class Model|def get_inputs)\b", opened, re.M) and not re.search(r"^SHAPES\b", opened, re.M):
        from warpwright.problems.kernelbench import KernelBenchFile

        return KernelBenchFile(path, opened)
    from warpwright.problems.python_file import PythonFile

    return PythonFile(path, opened)
