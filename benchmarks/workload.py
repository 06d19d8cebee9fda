"""The evaluator's workload: the fp16 product of gemm-n2048-k4096 at six values of M."""

import torch

SHAPES = [{"m": m} for m in (1, 16, 64, 128, 492, 8828)]
TESTS = SHAPES[:1]
RTOL = ATOL = 1e-2


def inputs(device, m):
    return tuple(torch.randn(rows, 4096, dtype=torch.float16, device=device) for rows in (m, 2048))


def reference(data):
    a, b = data
    return (a.float() @ b.float().T).half()
