"""Plain Triton: each program takes a few rows, decodes them to fp32 and sums along K. Model-written."""

import torch
import triton
import triton.language as tl
import warpkit

KNOBS = {"rows": [8, 2, 4, 16], "blocks": [64, 32, 128], "warps": [4, 2, 8]}
TUNED = {}


@triton.jit
def e2m1(code):
    size = code & 7
    value = tl.where(size < 4, size * 0.5, tl.where(size == 7, 6.0, size - 2.0))
    return tl.where((code & 8) != 0, -value, value)


@triton.jit
def e4m3(code):
    # Moved into an fp16, whose exponent bias is 8 more, the bits keep their meaning even when subnormal.
    return (code.to(tl.int16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def gemv(a, b, sfa, sfb, c, m, s, ROWS: tl.constexpr, BLOCKS: tl.constexpr):
    """A block is 16 elements: 8 bytes and one scale. A row has `s` blocks."""
    batch = tl.program_id(1).to(tl.int64)
    rows = batch * m + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    byte = tl.arange(0, 8)
    sums = tl.zeros((ROWS, BLOCKS), tl.float32)
    for start in range(0, s, BLOCKS):
        block = start + tl.arange(0, BLOCKS)
        inside = (block < s)[None, :]
        a_block = rows[:, None] * s + block[None, :]
        b_block = batch * 128 * s + block[None, :]
        x = tl.load(a + a_block[:, :, None] * 8 + byte[None, None, :], inside[:, :, None], 0).to(tl.int32)
        y = tl.load(b + b_block[:, :, None] * 8 + byte[None, None, :], inside[:, :, None], 0).to(tl.int32)
        dots = tl.sum(e2m1(x) * e2m1(y) + e2m1(x >> 4) * e2m1(y >> 4), 2)
        sums += dots * e4m3(tl.load(sfa + a_block, inside, 0)) * e4m3(tl.load(sfb + b_block, inside, 0))
    tl.store(c + rows, tl.sum(sums, 1).to(tl.float16))


def custom_kernel(data):
    a, b, sfa, sfb = (tensor.view(torch.uint8) for tensor in data[:4])
    c = data[6]
    m, s, l = sfa.shape
    knobs = warpkit.choose(KNOBS, TUNED, (m, 16 * s, l))
    gemv[m // knobs["rows"], l](a, b, sfa, sfb, c, m, s, knobs["rows"], knobs["blocks"], num_warps=knobs["warps"])
    return c
