"""MXFP4 product on CDNA4's scaled MFMA. Model-written; not tuned, and it has not run on an AMD card.

Each program quantises its tile of A in registers and hands the codes and scales to `tl.dot_scaled`. The weights and
their scales are read in their tiled orders, which are the MFMA's own. Where a long K has too few tiles to fill the
card, it is split, and a second launch adds the fp32 parts.
"""

import torch
import triton
import triton.language as tl
import warpkit

KNOBS = {
    "rows": [16, 32, 64],
    "columns": [64, 32, 128],
    "depth": [512, 256],
    "split": [8, 1, 4, 16],
    "warps": [4, 2, 8],
    "stages": [2, 1],
}
TUNED = {}
COMPUTE_UNITS = 256


@triton.jit
def quantise(x, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """bf16 values to E2M1 codes, two to a byte, and an E8M0 scale for each 32."""
    bits = x.to(tl.int16, bitcast=True).to(tl.int32).reshape(ROWS, DEPTH // 32, 32)
    size = (bits & 0x7FFF) << 16
    e = tl.maximum(((tl.max(size, 2) + 0x200000) >> 23) - 2, 0)
    y = size.to(tl.float32, bitcast=True) * ((254 - e) << 23).to(tl.float32, bitcast=True)[:, :, None]
    # Codes are 0.5 apart up to 2, then 1, then 2: the lowest of three lines. Adding 2^23 rounds it, ties to even.
    code = tl.minimum(tl.minimum(2 * y, y + 2), 0.5 * y + 4) + 8388608.0
    code = (code.to(tl.int32, bitcast=True) & 7) | (bits >> 12 & 8)
    low, high = code.reshape(ROWS, DEPTH // 2, 2).split()
    return (low | high << 4).to(tl.uint8), e.to(tl.uint8)


@triton.jit
def weights(b, scales, left, start, N: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """The codes and scales of a tile of B. Each load is a few long runs of memory."""
    group, byte = left // 16 + tl.arange(0, COLUMNS // 16)[:, None], start * 8 + tl.arange(0, DEPTH * 8)[None, :]
    codes = tl.load(b + group * 8 * K + byte, (group < N // 16) & (byte < 8 * K), 0)
    codes = codes.reshape(COLUMNS // 16, DEPTH // 32, 16, 16).permute(1, 3, 0, 2).reshape(DEPTH // 2, COLUMNS)
    PADDED: tl.constexpr = (K + 255) // 256 * 256
    band, at = left // 32 + tl.arange(0, COLUMNS // 32)[:, None], start + tl.arange(0, DEPTH)[None, :]
    e = tl.load(scales + band * PADDED + at, at < PADDED, 0)
    e = e.reshape(COLUMNS // 32, DEPTH // 256, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2).reshape(COLUMNS, DEPTH // 32)
    if K != PADDED:  # the padding is NaN
        e = tl.where(start + 32 * tl.arange(0, DEPTH // 32)[None, :] < K, e, 0).to(tl.uint8)
    return codes, e


@triton.jit
def product(
    a,
    b,
    scales,
    c,
    m,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
):
    left, part = tl.program_id(0) * COLUMNS, tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        start = (part * STEPS + step) * DEPTH
        k = start + tl.arange(0, DEPTH)[None, :]
        a_codes, a_scales = quantise(tl.load(a + row * K + k, (row < m) & (k < K), 0.0), ROWS, DEPTH)
        b_codes, b_scales = weights(b, scales, left, start, N, K, COLUMNS, DEPTH)
        sums = tl.dot_scaled(a_codes, a_scales, "e2m1", b_codes, b_scales, "e2m1", sums)
    column = left + tl.arange(0, COLUMNS)[None, :]
    tl.store(c + (part * m + row) * N + column, sums.to(c.dtype.element_ty), (row < m) & (column < N))


@triton.jit
def add_parts(parts, c, count, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        sums += tl.load(parts + part * count + at, at < count, 0.0)
    tl.store(c + at, sums.to(tl.bfloat16), at < count)


def custom_kernel(data):
    a, _, _, b_shuffle, b_scale_sh = data
    (m, k), n = a.shape, len(b_shuffle)
    knobs = warpkit.choose(KNOBS, TUNED, (m, n, k))
    tile = rows, columns, depth = knobs["rows"], knobs["columns"], knobs["depth"]
    tiles = triton.cdiv(n, columns), triton.cdiv(m, rows)
    most = max(1, min(knobs["split"], k // 1024, COMPUTE_UNITS // (tiles[0] * tiles[1])))
    steps = triton.cdiv(k, depth * most)
    split = triton.cdiv(k, depth * steps)
    c = a.new_empty(m, n)
    parts = a.new_empty(split, m, n, dtype=torch.float32) if split > 1 else c
    b, scales = b_shuffle.view(torch.uint8), b_scale_sh.view(torch.uint8)
    options = {"num_warps": knobs["warps"], "num_stages": knobs["stages"], "matrix_instr_nonkdim": 16}
    product[(*tiles, split)](a, b, scales, parts, m, n, k, *tile, steps, **options)
    if split > 1:
        add_parts[(triton.cdiv(m * n, 256),)](parts, c, m * n, split, 256)
    return c
