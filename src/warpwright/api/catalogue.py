"""The problems."""

import contextlib
import sys

from warpwright.api.views import ProblemDetail, ProblemSummary
from warpwright.problems import BUILT_IN, load


def problems() -> list[ProblemSummary]:
    return [ProblemSummary(name=name, summary=summary) for name, summary in BUILT_IN.items()]


def problem(name: str) -> ProblemDetail:
    """A problem's description and shapes. This imports torch, and runs the problem's file if it is a path."""
    with contextlib.redirect_stdout(sys.stderr):
        loaded = load(name)
        brief, cpu = loaded.brief("cuda"), loaded.brief("cpu")
    return ProblemDetail(**dict(brief), cpu_tests=cpu.tests, cpu_benchmarks=cpu.benchmarks)
