"""DeepGEMM's three layouts for the scales of FP8 matrix products."""

import functools
import itertools
import math
import random

import torch
from torch import Tensor

from warpwright.problems.base import Cost
from warpwright.problems.built_in import BuiltIn, Draws, shapes, sizes
from warpwright.problems.compare import Tolerance
from warpwright.problems.formats import encode_e8m0, round_up
from warpwright.records import Shape

BLOCK = 128  # elements along K that share a scale
_MANTISSA = (1 << 23) - 1


def _scales(draws: Draws, size: tuple[int, ...], data: str, powers_of_two: bool) -> Tensor:
    if data != "venue":
        bits = draws.integers(0, 255, *size) << 23 if powers_of_two else draws.integers(1 << 23, 255 << 23, *size)
        return bits.view(torch.float32)
    # The largest magnitude among a block of normal values, drawn from its own distribution.
    largest = draws.uniform(*size).pow_(1 / BLOCK).erfinv_().mul_(math.sqrt(2))
    scales = largest.bfloat16().float().clamp_(1e-4, 10) / 448
    return ((scales.view(torch.int32) + _MANTISSA) & ~_MANTISSA).view(torch.float32) if powers_of_two else scales


def _mn_major(tensor: Tensor) -> Tensor:
    """A copy of (..., mn, columns) in which each column is contiguous and starts on a multiple of 16 bytes."""
    mn, columns = tensor.shape[-2:]
    aligned = round_up(mn, 4)
    return tensor.new_empty_strided(tensor.shape, (aligned * columns, 1, aligned)[-tensor.dim() :]).copy_(tensor)


class _Layout(BuiltIn):
    tolerance = Tolerance(rule="exact", strides=True)
    data_kinds = ("full", "venue")
    baseline_name = "PyTorch operations"


class _Ungrouped(_Layout):
    powers_of_two: bool
    gpu_tests = shapes("g mn s major", *itertools.product((1, 2, 4), (4096, 4097, 8192), (1, 56, 57), ("row", "mn")))
    gpu_benchmarks = shapes("mn s", (4096, 56), (4097, 57), (8192, 56))
    cpu_tests = shapes("g mn s major", (1, 129, 1, "row"), (1, 128, 56, "mn"), (2, 129, 57, "mn"), (4, 130, 7, "row"))
    cpu_benchmarks = shapes("mn s", (4097, 57), (8192, 56))

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> tuple[Tensor]:
        g, mn, s = sizes({"g": 1} | shape, "g mn s")
        turned = shape.get("major") == "mn"
        size = (g, s, mn) if turned else (g, mn, s)
        scales = _scales(Draws(seed, device), size[g == 1 :], data, self.powers_of_two)
        return (scales.mT if turned else scales,)

    def cost(self, shape: Shape) -> Cost:
        g, mn, s = sizes({"g": 1} | shape, "g mn s")
        return Cost(g * mn * (4 * s + (round_up(s, 4) if self.powers_of_two else 4 * s)))


class ScaleAlign(_Ungrouped):
    name = "scale-align"
    powers_of_two = False

    def reference(self, inputs: tuple[Tensor]) -> Tensor:
        return _mn_major(inputs[0])


class Ue8m0Pack(_Ungrouped):
    name = "ue8m0-pack"
    powers_of_two = True

    def reference(self, inputs: tuple[Tensor]) -> Tensor:
        *rows, columns = inputs[0].shape
        padded = inputs[0].new_zeros((*rows, round_up(columns, 4)), dtype=torch.uint8)
        padded[..., :columns] = encode_e8m0(inputs[0])
        return _mn_major(padded.view(torch.int32))


def group_sizes(shape: Shape) -> list[int]:
    """Each group's K. They set the tensors' shapes, so they depend on the shape alone."""
    groups, mean = sizes(shape, "groups k")
    draws = random.Random(groups * 65536 + mean)
    return [round_up(int((0.7 + 0.6 * draws.random()) * mean), BLOCK) for _ in range(groups)]


def _scale_rows(ks: list[int]) -> tuple[int, ...]:
    return tuple(-(-k // BLOCK) for k in ks)


@functools.cache
def _padded_rows(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """Where each row of scales goes when every group is padded to a multiple of four rows."""
    starts = itertools.accumulate((round_up(count, 4) for count in counts), initial=0)
    rows = [start + row for start, count in zip(starts, counts, strict=False) for row in range(count)]
    return torch.tensor(rows, device=device)


class Ue8m0PackGrouped(_Layout):
    name = "ue8m0-pack-grouped"
    gpu_tests = shapes("mn groups k", (4, 1, 128), (260, 5, 900))
    gpu_benchmarks = shapes(
        "mn groups k", *((mn, *case) for mn in (4096, 7168) for case in ((16, 2048), (8, 4096), (72, 384), (128, 256)))
    )
    cpu_tests = gpu_tests
    cpu_benchmarks = shapes("mn groups k", (2048, 16, 2048), (2048, 128, 256))

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> tuple[Tensor, Tensor, list[int]]:
        ks = group_sizes(shape)
        scales = _scales(Draws(seed, device), (sum(_scale_rows(ks)), int(shape["mn"])), data, powers_of_two=True)
        return scales, torch.tensor(ks, dtype=torch.int32, device=device), ks

    def reference(self, inputs: tuple[Tensor, Tensor, list[int]]) -> Tensor:
        scales, _, ks = inputs
        counts, mn = _scale_rows(ks), scales.shape[1]
        padded = scales.new_zeros((sum(round_up(count, 4) for count in counts), mn), dtype=torch.uint8)
        padded.index_copy_(0, _padded_rows(counts, scales.device), encode_e8m0(scales))
        return padded.view(-1, 4, mn).mT.flatten().view(torch.int32).view(-1, mn)

    def cost(self, shape: Shape) -> Cost:
        rows = _scale_rows(group_sizes(shape))
        return Cost(int(shape["mn"]) * sum(4 * count + round_up(count, 4) for count in rows))
