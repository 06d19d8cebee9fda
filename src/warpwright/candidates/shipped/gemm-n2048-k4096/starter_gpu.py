"""Plain Triton: one program for each tile of C, summing in fp32. Model-written."""

import triton
import triton.language as tl
import warpkit

KNOBS = {
    "rows": [64, 16, 32, 128],
    "columns": [64, 16, 32, 128, 256],
    "depth": [128, 64, 256],
    "warps": [4, 8],
    "stages": [3, 2, 4],
}
TUNED = {}


@triton.jit(do_not_specialize=["m"])
def gemm(a, b, c, m, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        sums = tl.dot(tl.load(a + row * K + k[None, :], row < m, 0.0), tl.load(b + column * K + k[:, None]), sums)
    tl.store(c + row * N + column, sums.to(tl.float16), row < m)


def custom_kernel(data):
    a, b = data
    m, (n, k) = len(a), b.shape
    knobs = warpkit.choose(KNOBS, TUNED, (m,))
    c = a.new_empty(m, n)
    tile = knobs["rows"], knobs["columns"], knobs["depth"]
    grid = n // tile[1], triton.cdiv(m, tile[0])
    gemm[grid](a, b, c, m, n, k, *tile, num_warps=knobs["warps"], num_stages=knobs["stages"])
    return c
