"""FlashInfer-Bench's gemm_n2048_k4096: an fp16 projection of Qwen3-30B-A3B, at the batch sizes seen in serving."""

import torch
from torch import Tensor

from warpwright.problems.base import Cost
from warpwright.problems.built_in import BuiltIn, Draws, shapes
from warpwright.problems.compare import Tolerance
from warpwright.records import Shape, Venue

N, K = 2048, 4096
_M = (1, 2, 4, 5, 6, 8, 15, 16, 17, 25, 32, 34, 63, 64, 93, 128, 172, 289, 492, 952, 969)
_LONG_M = (8828, 11006, 11938, 12251, 12853, 14915, 15813, 16294)

# What a solution must be written against: the venue's names, axes and argument order.
_DEFINITION = {
    "name": "gemm_n2048_k4096",
    "op_type": "gemm",
    "axes": {"M": {"type": "var"}, "N": {"type": "const", "value": N}, "K": {"type": "const", "value": K}},
    "inputs": {"A": {"shape": ["M", "K"], "dtype": "float16"}, "B": {"shape": ["N", "K"], "dtype": "float16"}},
    "outputs": {"C": {"shape": ["M", "N"], "dtype": "float16"}},
    "reference": "import torch\n\n\ndef run(A, B):\n    return A @ B.T\n",
}
_WORKLOADS = [
    {"uuid": f"m{m}", "axes": {"M": m}, "inputs": {name: {"type": "random"} for name in "AB"}} for m in _M + _LONG_M
]


class Gemm(BuiltIn):
    name = "gemm-n2048-k4096"
    venue = Venue(
        name="flashinfer", leaderboard="gemm_n2048_k4096", details={"definition": _DEFINITION, "workloads": _WORKLOADS}
    )
    tolerance = Tolerance(rtol=1e-2, atol=1e-2, rule="either")
    baseline_name = "torch.matmul"
    gpu_tests = ()
    gpu_benchmarks = shapes("m", *zip(_M + _LONG_M))
    cpu_tests = ()
    cpu_benchmarks = shapes("m", (1,), (6,))

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> tuple[Tensor, Tensor]:
        draws = Draws(seed, device)
        return draws.normal(int(shape["m"]), K, dtype=torch.float16), draws.normal(N, K, dtype=torch.float16)

    def reference(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        a, b = inputs
        output = a.new_empty(len(a), len(b))
        # Widen a piece at a time: small enough for a CPU's cache, large enough to fill a GPU.
        step = 4096 if a.is_cuda else 64
        for weights, columns in zip(b.split(step), output.split(step, 1), strict=True):
            wide = weights.double().T
            for rows, tile in zip(a.split(step), columns.split(step), strict=True):
                tile.copy_(rows.double() @ wide)
        return output

    def baseline(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        return torch.matmul(inputs[0], inputs[1].T)

    def cost(self, shape: Shape) -> Cost:
        m = int(shape["m"])
        return Cost(2 * (m * K + N * K + m * N), 2 * m * N * K, torch.float16)
