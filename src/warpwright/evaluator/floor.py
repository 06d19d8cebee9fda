"""Reading N bytes as a problem, so that the floor is timed exactly as a candidate is."""

from importlib.resources import files
from typing import Any

import torch

from warpwright.problems.base import Problem
from warpwright.records import ENTRY, Knobs, Shape, Source

_SETTINGS: list[Knobs] = [{"loads": n, "threads": threads} for n, threads in ((1, 512), (2, 256), (4, 256), (8, 256))]


class Read(Problem):
    name = version = description = "read"

    def __init__(self, sizes: list[int]) -> None:
        self._shapes: list[Shape] = [{"bytes": size} for size in sizes]

    def tests(self, device: str) -> list[Shape]:
        return []

    def benchmarks(self, device: str) -> list[Shape]:
        return self._shapes

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> Any:
        return torch.randint(256, (-(-int(shape["bytes"]) // 16) * 16,), dtype=torch.uint8, device=device)

    def reference(self, inputs: Any) -> None:
        return None


def readers(kind: str) -> tuple[Source, list[Knobs]]:
    """A kernel that only reads, and the settings of which the fastest on each size is the floor."""
    text = files("warpwright.evaluator").joinpath(f"floors/read_{kind}.py").read_text()
    return Source(files={ENTRY: text}), [{}] if kind == "cpu" else _SETTINGS
