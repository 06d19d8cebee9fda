"""A transpose with one trip to memory. Model-written, and tuned on an H100.

The matrix is so small that only latency counts. Each thread moves four columns of a row, with no shared memory or
barrier. A warp covers a few rows by a few columns, so that its loads and its stores both fill whole 32-byte sectors.
"""

import warpkit

KNOBS = {"rows": [8, 16, 32], "threads": [128, 256, 512, 1024]}
TUNED = {}

SOURCE = r"""
constexpr unsigned P = (S + 3) / 4, ALIGNED = (MN + 3) / 4 * 4;

extern "C" __global__ void __launch_bounds__(THREADS) align(const float* __restrict__ sf, float* __restrict__ out) {
    const unsigned item = blockIdx.x * THREADS + threadIdx.x;
    const unsigned row = item / (ROWS * P) * ROWS + item % ROWS, column = item / ROWS % P * 4;
    if (row >= MN) return;
    sf += (size_t)blockIdx.y * MN * S + (size_t)row * ROW_STRIDE + (size_t)column * COLUMN_STRIDE;
    out += ((size_t)blockIdx.y * S + column) * ALIGNED + row;
    auto at = [&](int j) { return column + j < S ? __ldg(sf + (size_t)j * COLUMN_STRIDE) : 0; };
    const float4 four = VECTORS ? __ldg((const float4*)sf) : make_float4(at(0), at(1), at(2), at(3));
    const float values[4] = {four.x, four.y, four.z, four.w};
    #pragma unroll
    for (int j = 0; j < 4; ++j)
        if (column + j < S) out[(size_t)j * ALIGNED] = values[j];
}
"""


def custom_kernel(data):
    (sf,) = data
    g, mn, s = (1, *sf.shape)[-3:]
    row_stride, column_stride = sf.stride()[-2:]
    aligned = (mn + 3) // 4 * 4
    strides = (aligned * s, 1, aligned)[-sf.dim() :]
    knobs = warpkit.choose(KNOBS, TUNED, (g, mn, s))
    if sf.stride() == strides:
        return sf
    out = sf.new_empty_strided(sf.shape, strides)
    rows, threads = 32 if row_stride == 1 else knobs["rows"], knobs["threads"]
    layout = {"MN": mn, "S": s, "ROW_STRIDE": row_stride, "COLUMN_STRIDE": column_stride}
    vectors = column_stride == 1 and s % 4 == 0 and sf.storage_offset() % 4 == 0
    launch = warpkit.cuda(SOURCE, "align", **layout, VECTORS=vectors, ROWS=rows, THREADS=threads)
    items = -(-mn // rows) * rows * -(-s // 4)
    launch((-(-items // threads), g), threads, sf, out)
    return out
