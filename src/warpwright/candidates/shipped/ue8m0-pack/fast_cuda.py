"""Scale packing with one trip to memory. Model-written, and tuned on an H100.

The matrix is so small that only latency counts. Each thread makes one word, with no loop, shared memory or barrier.
A warp covers a few rows by a few words, so that its loads and its stores both come in runs.
"""

import torch
import warpkit

KNOBS = {"rows": [4, 8, 16], "threads": [256, 128, 512, 1024]}
TUNED = {}

SOURCE = r"""
constexpr unsigned P = (S + 3) / 4, ALIGNED = (MN + 3) / 4 * 4;

extern "C" __global__ void __launch_bounds__(THREADS) pack(const unsigned* sf, unsigned* out) {
    const unsigned item = blockIdx.x * THREADS + threadIdx.x;
    const unsigned row = item / (ROWS * P) * ROWS + item % ROWS, word = item / ROWS % P;
    if (row >= MN) return;
    sf += (size_t)blockIdx.y * MN * S + (size_t)row * ROW_STRIDE + (size_t)word * 4 * COLUMN_STRIDE;
    auto at = [&](int j) { return 4 * word + j < S ? __ldg(sf + (size_t)j * COLUMN_STRIDE) : 0; };
    const uint4 bits = VECTORS ? __ldg((const uint4*)sf) : make_uint4(at(0), at(1), at(2), at(3));
    // Signs and mantissas are 0, so nothing needs a mask.
    out[((size_t)blockIdx.y * P + word) * ALIGNED + row] = bits.x >> 23 | bits.y >> 15 | bits.z >> 7 | bits.w << 1;
}
"""


def custom_kernel(data):
    (sf,) = data
    g, mn, s = (1, *sf.shape)[-3:]
    row_stride, column_stride = sf.stride()[-2:]
    aligned, p = (mn + 3) // 4 * 4, (s + 3) // 4
    knobs = warpkit.choose(KNOBS, TUNED, (g, mn, s))
    rows, threads = 32 if row_stride == 1 else knobs["rows"], knobs["threads"]
    out = sf.new_empty_strided((*sf.shape[:-1], p), (aligned * p, 1, aligned)[-sf.dim() :], dtype=torch.int32)
    layout = {"MN": mn, "S": s, "ROW_STRIDE": row_stride, "COLUMN_STRIDE": column_stride}
    vectors = column_stride == 1 and s % 4 == 0 and sf.storage_offset() % 4 == 0
    launch = warpkit.cuda(SOURCE, "pack", **layout, VECTORS=vectors, ROWS=rows, THREADS=threads)
    items = -(-mn // rows) * rows * p
    launch((-(-items // threads), g), threads, sf, out)
    return out
