"""A 64x64x128-tile GEMM, which Triton specialises three ways on the workload. Model-written."""

import torch
import triton
import triton.language as tl


@triton.jit
def gemm(a, b, c, m, N: tl.constexpr, K: tl.constexpr, SALT: tl.constexpr):
    rows = tl.program_id(1) * 64 + tl.arange(0, 64)
    columns = tl.program_id(0) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 128):
        ks = start + tl.arange(0, 128)
        left = tl.load(a + rows[:, None] * K + ks[None, :], rows[:, None] < m, 0.0)
        total = tl.dot(left, tl.load(b + columns[None, :] * K + ks[:, None]), total)
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16), rows[:, None] < m)


def custom_kernel(data):
    a, b = data
    c = torch.empty(len(a), len(b), dtype=a.dtype, device=a.device)
    gemm[len(b) // 64, triton.cdiv(len(a), 64)](a, b, c, len(a), len(b), a.shape[1], SALT=0)
    return c
