"""GPU MODE's nvfp4_gemv: a batched matrix-vector product in NVFP4."""

import math
from typing import Any

import torch
from torch import Tensor

from warpwright.problems.base import Cost, writable
from warpwright.problems.built_in import BuiltIn, Draws, shapes, sizes
from warpwright.problems.compare import Tolerance, mismatch
from warpwright.problems.formats import NV_BLOCK, block_nv_scales, decode_e2m1, decode_e4m3, dequantise
from warpwright.records import Shape, Venue

B_ROWS = 128  # the venue pads the vector to a whole tile; only row 0 counts
_BYTES_AT_ONCE = 1 << 24

# The E4M3 codes that one column of scales may hold, as (lowest, mask of the random bits added to it).
_USUAL = (0x20, 31)  # 0.125 to 1.875
_SMALL, _LARGE = (0x00, 31), (0x40, 31)  # 0 to 0.117, against 2 to 30
_TINY, _HUGE = (0x00, 7), (0x5F, 31)  # 0 and the subnormals, against 30 to 448
_COLUMN_KINDS = 12 * [(_USUAL, _USUAL)] + [(_SMALL, _LARGE), (_LARGE, _SMALL), (_TINY, _HUGE), (_HUGE, _TINY)]


def _full_scales(draws: Draws, m: int, columns: int, l: int) -> list[Tensor]:
    """Scales for a and b that use every non-negative code, while each product of two stays below 7."""
    kinds = torch.tensor(_COLUMN_KINDS, dtype=torch.uint8, device=draws.device)
    kinds = kinds[draws.integers(0, len(kinds), l, 1, columns)]
    return [
        draws.bytes(l, rows, columns).bitwise_and_(kinds[..., side, 1]).add_(kinds[..., side, 0])
        for side, rows in enumerate((m, B_ROWS))
    ]


def _venue_scales(draws: Draws, m: int, columns: int, l: int) -> list[Tensor]:
    values = [draws.integers(0, 3, l, rows, columns, dtype=torch.uint8) for rows in (m, B_ROWS)]
    return [value * 8 + value.clamp_max(1) * 0x30 for value in values]  # the codes of 0, 1 and 2


def _operands(inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """a, b, sfa and sfb as bytes, batch first, without b's unused rows."""
    a, b, sfa, sfb = (tensor.view(torch.uint8).permute(2, 0, 1) for tensor in inputs[:4])
    return a, b[:, :1], sfa, sfb[:, :1]


def _product(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor) -> Tensor:
    """The (M, 1, L) sums in fp64. They are exact: a block's sum fits fp32, and the scales have few bits."""
    vector, vector_scales = decode_e2m1(b), decode_e4m3(sfb)
    step = max(1, _BYTES_AT_ONCE // b.numel())
    sums = []
    for rows, scales in zip(a.split(step, 1), sfa.split(step, 1), strict=True):
        blocks = decode_e2m1(rows).mul_(vector).unflatten(-1, (-1, NV_BLOCK)).sum(-1)
        sums.append(blocks.mul_(decode_e4m3(scales)).mul_(vector_scales).sum(-1, keepdim=True, dtype=torch.float64))
    return torch.cat(sums, 1).permute(1, 2, 0)


class Nvfp4Gemv(BuiltIn):
    name = "nvfp4-gemv"
    venue = Venue(name="gpumode", leaderboard="nvfp4_gemv", gpu="NVIDIA")
    tolerance = Tolerance(rtol=1e-3, atol=1e-3)
    data_kinds = ("full", "venue")
    baseline_name = "PyTorch, dequantising and then multiplying"
    gpu_tests = shapes(
        "m k l",
        *[(128, 256, 1), (128, 1536, 1), (128, 3072, 1), (256, 7168, 1), (2432, 4608, 2)],
        *[(384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2)],
    )
    gpu_benchmarks = shapes("m k l", (7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))
    cpu_tests = shapes("m k l", (128, 256, 1), (256, 1536, 2))
    cpu_benchmarks = shapes("m k l", (1024, 4096, 1), (896, 1024, 4))

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> tuple[Tensor, ...]:
        m, k, l = sizes(shape, "m k l")
        draws = Draws(seed, device)
        packed = [draws.bytes(l, rows, k // 2) for rows in (m, B_ROWS)]
        if data == "venue":
            packed = [tensor.bitwise_and_(3) for tensor in packed]
        scales = (_venue_scales if data == "venue" else _full_scales)(draws, m, k // NV_BLOCK, l)
        return (
            *(tensor.permute(1, 2, 0).view(torch.float4_e2m1fn_x2) for tensor in packed),
            *(tensor.permute(1, 2, 0).view(torch.float8_e4m3fn) for tensor in scales),
            *(block_nv_scales(tensor).view(torch.float8_e4m3fn) for tensor in scales),
            writable(draws.normal(l, m, 1, dtype=torch.float16).permute(1, 2, 0)),
        )

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return torch.empty_like(inputs[6]).copy_(_product(*_operands(inputs)))

    def baseline(self, inputs: tuple[Tensor, ...]) -> Tensor:
        a, b, sfa, sfb = _operands(inputs)
        dtype = torch.float16 if a.is_cuda else torch.float32
        product = dequantise(a, decode_e4m3(sfa, dtype)) @ dequantise(b, decode_e4m3(sfb, dtype)).mT
        return inputs[6].copy_(product.permute(1, 2, 0))

    def cost(self, shape: Shape) -> Cost:
        m, k, l = sizes(shape, "m k l")
        return Cost(l * ((m + 1) * 9 * k // 16 + 2 * m), 2 * m * k * l, torch.float4_e2m1fn_x2)

    def bound(self, inputs: tuple[Tensor, ...], expected: Tensor, data: str) -> Tensor | None:
        """What an fp32 sum can lose where signed terms cancel. The venue's terms are never negative."""
        if data == "venue":
            return None
        a, b, sfa, sfb = _operands(inputs)
        return (_product(a & 0x77, b & 0x77, sfa, sfb) * math.sqrt(2 * a.shape[-1]) * 2.0**-24).float()

    def check(self, inputs: Any, output: Any, expected: Tensor, bound: Tensor | None) -> str | None:
        return mismatch(output, expected, self.tolerance, bound)
