"""Plain Triton: each program loads a tile by the input's strides and stores it by the output's. Model-written."""

import triton
import triton.language as tl
import warpkit

KNOBS = {"rows": [32, 16, 64, 128], "columns": [64, 16, 32], "warps": [4, 2, 8]}
TUNED = {}


@triton.jit
def align(sf, out, mn, s, aligned, row_stride, column_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    group = tl.program_id(2)
    inside = (row < mn) & (column < s)
    values = tl.load(sf + group * mn * s + row * row_stride + column * column_stride, inside)
    tl.store(out + (group * s + column) * aligned + row, values, inside)


def custom_kernel(data):
    (sf,) = data
    g, mn, s = (1, *sf.shape)[-3:]
    aligned = (mn + 3) // 4 * 4
    knobs = warpkit.choose(KNOBS, TUNED, (g, mn, s))
    out = sf.new_empty_strided(sf.shape, (aligned * s, 1, aligned)[-sf.dim() :])
    tile = knobs["rows"], knobs["columns"]
    grid = triton.cdiv(mn, tile[0]), triton.cdiv(s, tile[1]), g
    align[grid](sf, out, mn, s, aligned, *sf.stride()[-2:], *tile, num_warps=knobs["warps"])
    return out
