"""Plain Triton: each program builds a tile of words, one byte of each at a time. Model-written."""

import torch
import triton
import triton.language as tl
import warpkit

KNOBS = {"rows": [32, 16, 64, 128], "words": [16, 4, 8], "warps": [4, 2, 8]}
TUNED = {}


@triton.jit
def pack(sf, out, mn, s, p, aligned, row_stride, column_stride, ROWS: tl.constexpr, WORDS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)[None, :]
    group = tl.program_id(2)
    packed = tl.zeros((ROWS, WORDS), tl.int32)
    for byte in tl.static_range(4):
        column = 4 * word + byte
        bits = tl.load(sf + group * mn * s + row * row_stride + column * column_stride, (row < mn) & (column < s), 0)
        packed |= bits >> 23 << 8 * byte
    tl.store(out + (group * p + word) * aligned + row, packed, (row < mn) & (word < p))


def custom_kernel(data):
    sf = data[0].view(torch.int32)
    g, mn, s = (1, *sf.shape)[-3:]
    aligned, p = (mn + 3) // 4 * 4, (s + 3) // 4
    knobs = warpkit.choose(KNOBS, TUNED, (g, mn, s))
    out = sf.new_empty_strided((*sf.shape[:-1], p), (aligned * p, 1, aligned)[-sf.dim() :])
    tile = knobs["rows"], knobs["words"]
    grid = triton.cdiv(mn, tile[0]), triton.cdiv(p, tile[1]), g
    pack[grid](sf, out, mn, s, p, aligned, *sf.stride()[-2:], *tile, num_warps=knobs["warps"])
    return out
