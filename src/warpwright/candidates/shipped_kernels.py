"""The kernels that come with the built-in problems, and with some of the venues'."""

import ast
import os
import re
from pathlib import Path

from warpwright.candidates.files import read_source
from warpwright.problems import BUILT_IN
from warpwright.records import ENTRY, Brief, Source

FOLDER = Path(__file__).with_name("shipped")
_SUFFIXES = {"cpu": ("cpu",), "cuda": ("gpu", "cuda"), "hip": ("gpu", "hip")}
_TUNED = re.compile(r"^TUNED\b[^=\n]*= (\{.*\}|\{\n(?: .*\n)*\})", re.M)


def shelf(brief: Brief) -> str:
    """The name under which a problem's kernels are shipped. A file of the user's may share a venue's name for one."""
    return brief.name if brief.name in BUILT_IN or not brief.venue else f"{brief.venue.name}-{brief.name}"


def shipped(problem: str, kind: str, arch: str = "") -> dict[str, Source]:
    """A problem's kernels for one kind of hardware, by names such as `starter_gpu`. The starter comes first.

    A name that ends in an architecture, such as `fast_sm90`, is offered only to that `arch`.
    """
    if problem not in os.listdir(FOLDER):
        return {}
    suffixes = (*_SUFFIXES[kind], arch.replace("_", ""))
    paths = [path for path in (FOLDER / problem).glob("*.py") if path.stem.rpartition("_")[2] in suffixes]
    paths.sort(key=lambda path: (not path.stem.startswith("starter"), path.stem))
    return {path.stem: read_source(path) for path in paths}


def is_shipped(source: Source) -> bool:
    """Whether this is a kernel of ours, perhaps with other numbers or words in its `TUNED`."""
    ours = (_untuned(read_source(path)) for path in FOLDER.glob("*/*.py"))
    return _untuned(source) in ours


def _untuned(source: Source) -> dict[str, str]:
    text = source.files[ENTRY]
    found = _TUNED.search(text)
    if found and _is_harmless(found[1]):
        text = text[: found.start(1)] + "{}" + text[found.end(1) :]
    return source.files | {ENTRY: text}


def _is_harmless(table: str) -> bool:
    """Knob values become macros, so a string that is more than one word could be code."""
    try:
        values = [value for row in ast.literal_eval(table).values() for value in row.values()]
    except (ValueError, TypeError, SyntaxError, AttributeError, MemoryError, RecursionError):
        return False
    return all(isinstance(value, int | float) or re.fullmatch(r"\w+", str(value)) for value in values)
