"""GPU MODE's amd-mxfp4-mm: quantise A to MXFP4, then multiply by MXFP4 weights."""

import torch
from torch import Tensor

from warpwright.problems.base import Cost
from warpwright.problems.built_in import BuiltIn, Draws, shapes, sizes
from warpwright.problems.compare import Tolerance
from warpwright.problems.formats import (
    MX_BLOCK,
    decode_e8m0,
    dequantise,
    quantise_mxfp4,
    shuffle_mx_scales,
    shuffle_mx_weights,
    unshuffle_mx_scales,
)
from warpwright.records import Shape, Venue


def _spread(draws: Draws, a: Tensor, b: Tensor) -> None:
    """Give each block its own magnitude. Where a column of A's blocks is huge, B's is as tiny, so sums stay tame."""
    columns = a.shape[1] // MX_BLOCK
    shift = draws.integers(-60, 61, columns) * (draws.integers(0, 8, columns) == 0)
    for matrix, exponent in (a, 127 + shift), (b, 127 - shift):
        blocks = (len(matrix), columns)
        factors = decode_e8m0(draws.integers(-3, 2, *blocks) + exponent) * (draws.integers(0, 32, *blocks) > 0)
        matrix.view(*blocks, MX_BLOCK).mul_(factors.to(matrix.dtype)[..., None])


class Mxfp4Mm(BuiltIn):
    name = "mxfp4-mm"
    venue = Venue(name="gpumode", leaderboard="amd-mxfp4-mm", gpu="MI355X")
    tolerance = Tolerance(rtol=1e-2, atol=1e-2)
    data_kinds = ("full", "venue")
    baseline_name = "torch.matmul on the unquantised bf16 operands"
    gpu_tests = shapes("m n k", (8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512))
    gpu_benchmarks = shapes(
        "m n k", (4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)
    )
    cpu_tests = shapes("m n k", (4, 64, 512), (8, 320, 1536))
    cpu_benchmarks = shapes("m n k", (32, 576, 1536), (128, 512, 512))

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> tuple[Tensor, ...]:
        m, n, k = sizes(shape, "m n k")
        draws = Draws(seed, device)
        a, b = (draws.normal(rows, k, dtype=torch.bfloat16) for rows in (m, n))
        if data != "venue":
            _spread(draws, a, b)
        packed, scales = quantise_mxfp4(b)
        weights = (tensor.view(torch.float4_e2m1fn_x2) for tensor in (packed, shuffle_mx_weights(packed)))
        return a, b, *weights, shuffle_mx_scales(scales).view(torch.float8_e8m0fnu)

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        a, b, b_packed, _, shuffled = inputs
        a_packed, a_scales = quantise_mxfp4(a)
        b_scales = unshuffle_mx_scales(shuffled.view(torch.uint8), len(b), b.shape[1] // MX_BLOCK)
        left = dequantise(a_packed, decode_e8m0(a_scales))
        right = dequantise(b_packed.view(torch.uint8), decode_e8m0(b_scales))
        return (left.double() @ right.double().T).to(torch.bfloat16)

    def baseline(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0] @ inputs[1].T

    def cost(self, shape: Shape) -> Cost:
        m, n, k = sizes(shape, "m n k")
        return Cost(2 * m * k + n * k // 2 + n * k // MX_BLOCK + 2 * m * n, 2 * m * n * k, torch.float4_e2m1fn_x2)
