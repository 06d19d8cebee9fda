"""The kernels that come with the built-in problems."""

from pathlib import Path

from warpwright.candidates.files import read_source
from warpwright.problems import BUILT_IN
from warpwright.records import Source

FOLDER = Path(__file__).with_name("shipped")
_SUFFIXES = {"cpu": ("cpu",), "cuda": ("gpu", "cuda"), "hip": ("gpu", "hip")}


def shipped(problem: str, kind: str) -> dict[str, Source]:
    """A problem's kernels for one kind of hardware, by names such as `starter_gpu`. The starter comes first."""
    if problem not in BUILT_IN:
        return {}
    paths = [path for suffix in _SUFFIXES[kind] for path in (FOLDER / problem).glob(f"*_{suffix}.py")]
    paths.sort(key=lambda path: (not path.stem.startswith("starter"), path.stem))
    return {path.stem: read_source(path) for path in paths}
