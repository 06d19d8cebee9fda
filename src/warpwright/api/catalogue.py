"""The problems."""

import contextlib
import sys
from importlib.resources import files
from pathlib import Path

from warpwright.api.views import ProblemDetail, ProblemSummary
from warpwright.errors import UsageError
from warpwright.problems import BUILT_IN, load


def problems() -> list[ProblemSummary]:
    return [ProblemSummary(name=name, summary=summary) for name, summary in BUILT_IN.items()]


def problem(name: str) -> ProblemDetail:
    """A problem's description and shapes. This imports torch, and runs the problem's file if it is a path."""
    with contextlib.redirect_stdout(sys.stderr):
        loaded = load(name)
        brief, cpu = loaded.brief("cuda"), loaded.brief("cpu")
    return ProblemDetail(**dict(brief), cpu_tests=cpu.tests, cpu_benchmarks=cpu.benchmarks)


def write_example(path: Path | str) -> Path:
    """Write a commented problem file to start from. An existing file is never replaced."""
    path = Path(path)
    if path.suffix != ".py":
        raise UsageError(f"{path}: a problem file's name must end in .py")
    text = files("warpwright.problems").joinpath("descriptions/example.py.txt").read_text(encoding="utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists: give another name") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return path
