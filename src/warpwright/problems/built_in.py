"""What the built-in problems share."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpwright.problems.base import Problem
from warpwright.records import Shape


def shapes(keys: str, *rows: Sequence[int | str]) -> tuple[Shape, ...]:
    return tuple(dict(zip(keys.split(), row, strict=True)) for row in rows)


def sizes(shape: Shape, keys: str) -> list[int]:
    return [int(shape[key]) for key in keys.split()]


class Draws:
    """Random tensors made on the device, from a generator of their own."""

    def __init__(self, seed: int, device: str) -> None:
        self.device = device
        self._generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(seed)

    def bytes(self, *size: int) -> Tensor:
        """Uniform bytes, drawn eight at a time; their number must be a multiple of 8."""
        words = torch.empty(math.prod(size) // 8, dtype=torch.int64, device=self.device)
        return words.random_(-(2**63), None, generator=self._generator).view(torch.uint8).view(size)

    def integers(self, low: int, high: int, *size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, size, dtype=dtype, device=self.device, generator=self._generator)

    def normal(self, *size: int, dtype: torch.dtype) -> Tensor:
        # On the CPU, PyTorch draws only fp32 with vector instructions.
        drawn = torch.float32 if self.device == "cpu" else dtype
        return torch.randn(size, dtype=drawn, device=self.device, generator=self._generator).to(dtype)

    def uniform(self, *size: int) -> Tensor:
        return torch.rand(size, dtype=torch.float64, device=self.device, generator=self._generator)


class BuiltIn(Problem):
    """A problem with tables of shapes, and a description in descriptions/NAME.md."""

    version = "1"
    gpu_tests: tuple[Shape, ...]
    gpu_benchmarks: tuple[Shape, ...]
    cpu_tests: tuple[Shape, ...]
    cpu_benchmarks: tuple[Shape, ...]

    def __init__(self) -> None:
        self.description = (Path(__file__).parent / "descriptions" / f"{self.name}.md").read_text(encoding="utf-8")

    def tests(self, device: str) -> list[Shape]:
        return list(self.cpu_tests if device == "cpu" else self.gpu_tests)

    def benchmarks(self, device: str) -> list[Shape]:
        return list(self.cpu_benchmarks if device == "cpu" else self.gpu_benchmarks)
