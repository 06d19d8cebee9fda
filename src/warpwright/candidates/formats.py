"""The export formats. Each gives one file that `read_source` can read back, so that it can be evaluated as written."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from warpwright.candidates import gpumode
from warpwright.errors import UsageError
from warpwright.records import Source, Venue


@dataclass(frozen=True)
class Format:
    title: str
    file_name: str  # used when the output is a folder; its suffix is required
    render: Callable[[Source, Venue | None], str]  # raises UsageError if the venue would refuse the kernel
    submit_command: Callable[[Path, Venue | None], str]
    card: Callable[[str], str]  # from the venue's name for a GPU to its maker's


FORMATS = {"gpumode": Format("GPU MODE", "submission.py", gpumode.render, gpumode.submit_command, gpumode.card)}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise UsageError(f"there is no export format {name!r}: choose {' or '.join(FORMATS)}")
    return FORMATS[name]
