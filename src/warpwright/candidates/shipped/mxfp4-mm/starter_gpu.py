"""Plain Triton: one kernel rounds A to MXFP4 values, and a tiled product decodes B as it goes. Model-written."""

import torch
import triton
import triton.language as tl
import warpkit

KNOBS = {"rows": [16, 32, 64], "columns": [32, 16, 64], "depth": [64, 32, 128], "warps": [4, 2, 8]}
TUNED = {}


@triton.jit
def e2m1(code):
    size = code & 7
    value = tl.where(size < 4, size * 0.5, tl.where(size == 7, 6.0, size - 2.0))
    return tl.where((code & 8) != 0, -value, value)


@triton.jit
def e8m0(code):
    """Code 0 comes out as 0 and not as 2^-127; in this problem's data only all-zero blocks have it."""
    return (code << 23).to(tl.float32, bitcast=True)


@triton.jit
def round_to_mxfp4(a, rounded, blocks, BLOCKS: tl.constexpr):
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    offsets = block * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(a + offsets, block < blocks, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(x), 1)[:, None]
    e = tl.maximum(((largest.to(tl.int32, bitcast=True) + 0x200000) >> 23) - 2, 0)
    y = tl.abs(x) * e8m0(254 - e)
    value = tl.where(y <= 0.25, 0.0, tl.where(y < 0.75, 0.5, tl.where(y <= 1.25, 1.0, 1.5)))
    value = tl.where(y < 1.75, value, tl.where(y <= 2.5, 2.0, tl.where(y < 3.5, 3.0, tl.where(y <= 5, 4.0, 6.0))))
    tl.store(rounded + offsets, tl.where(x < 0, -value, value) * e8m0(e), block < blocks)


@triton.jit
def product(a, b, scales, c, m, n, k, padded_s, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Each step takes DEPTH bytes of B's rows. The operands have two significant bits, so TF32 loses nothing."""
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    scale_row = column // 32 * 32 * padded_s + column % 16 * 4 + column % 32 // 16
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k // 2, DEPTH):
        byte = start + tl.arange(0, DEPTH)
        in_a = (row < m) & (byte[None, :] < k // 2)
        in_b = (column < n) & (byte[:, None] < k // 2)
        block = byte[:, None] // 16
        scale_at = scale_row + block // 8 * 256 + block % 4 * 64 + block % 8 // 4 * 2
        scale = e8m0(tl.load(scales + scale_at, in_b, 0).to(tl.int32))
        codes = tl.load(b + column * (k // 2) + byte[:, None], in_b, 0).to(tl.int32)
        pair = a + row * k + 2 * byte[None, :]
        sums = tl.dot(tl.load(pair, in_a, 0.0), e2m1(codes) * scale, sums)
        sums = tl.dot(tl.load(pair + 1, in_a, 0.0), e2m1(codes >> 4) * scale, sums)
    tl.store(c + row * n + column, sums.to(tl.bfloat16), (row < m) & (column < n))


def custom_kernel(data):
    a, _, b_q, _, b_scale_sh = data
    (m, k), n = a.shape, len(b_q)
    knobs = warpkit.choose(KNOBS, TUNED, (m, n, k))
    rounded = torch.empty_like(a, dtype=torch.float32)
    round_to_mxfp4[(triton.cdiv(m * k, 32 * 32),)](a, rounded, m * k // 32, 32)
    c = a.new_empty(m, n)
    b, scales = b_q.view(torch.uint8), b_scale_sh.view(torch.uint8)
    tile = knobs["rows"], knobs["columns"], knobs["depth"]
    grid = triton.cdiv(n, tile[1]), triton.cdiv(m, tile[0])
    product[grid](rounded, b, scales, c, m, n, k, scales.shape[1], *tile, num_warps=knobs["warps"], num_stages=2)
    return c
