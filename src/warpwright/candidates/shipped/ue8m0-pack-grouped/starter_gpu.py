"""Plain Triton: each program finds its output row's group by a prefix sum, and merges four rows. Model-written."""

import torch
import triton
import triton.language as tl
import warpkit

KNOBS = {"columns": [1024, 256, 512, 2048, 4096], "warps": [4, 1, 2, 8]}
TUNED = {}


@triton.jit
def pack(sf, ks, out, mn, groups, COLUMNS: tl.constexpr):
    out_row = tl.program_id(1)
    group = tl.arange(0, 128)
    rows = (tl.load(ks + group, group < groups, 0) + 127) // 128
    words = (rows + 3) // 4
    ends = tl.cumsum(words, 0)
    earlier = ends <= out_row
    row = tl.sum(tl.where(earlier, rows - 4 * words, 0)) + 4 * out_row
    end = tl.sum(tl.where(ends - words <= out_row, rows, 0))
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    packed = tl.zeros((COLUMNS,), tl.int32)
    for byte in tl.static_range(4):
        width = tl.where(row + byte < end, mn, 0)
        packed |= tl.load(sf + (row + byte) * mn + column, column < width, 0) >> 23 << 8 * byte
    tl.store(out + out_row * mn + column, packed, column < mn)


def custom_kernel(data):
    sf, ks_tensor, ks = data
    rows, mn = sf.shape
    knobs = warpkit.choose(KNOBS, TUNED, (mn, len(ks), rows))
    out = sf.new_empty((sum((k + 511) // 512 for k in ks), mn), dtype=torch.int32)
    grid = triton.cdiv(mn, knobs["columns"]), len(out)
    pack[grid](sf.view(torch.int32), ks_tensor, out, mn, len(ks), knobs["columns"], num_warps=knobs["warps"])
    return out
