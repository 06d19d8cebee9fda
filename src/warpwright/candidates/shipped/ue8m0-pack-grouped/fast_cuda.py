"""Grouped scale packing with one trip to memory. Model-written, and tuned on an H100.

Where each group starts is summed on the host and passed among the kernel's parameters, so no load waits for another.
A thread loads 16 bytes from each of four rows and stores 16 bytes.
"""

import ctypes
import functools
import itertools

import torch
import warpkit

KNOBS = {"threads": [256, 128, 512, 1024]}
TUNED = {}

SOURCE = r"""
struct Starts { int2 of[GROUPS + 1]; };  // each group's first row in sf and in out

extern "C" __global__ void __launch_bounds__(THREADS)
pack(const uint4* __restrict__ sf, uint4* __restrict__ out, int width, const __grid_constant__ Starts starts) {
    const int2 start = starts.of[blockIdx.z];
    const int row = start.x + 4 * blockIdx.y, end = starts.of[blockIdx.z + 1].x;
    const int column = blockIdx.x * THREADS + threadIdx.x;
    if (row >= end || column >= width) return;
    uint4 bits[4] = {};
    #pragma unroll
    for (int j = 0; j < 4; ++j)
        if (row + j < end) bits[j] = __ldcs(sf + (size_t)(row + j) * width + column);
    // Signs and mantissas are 0, so nothing needs a mask.
    #define WORD(x) (bits[0].x >> 23 | bits[1].x >> 15 | bits[2].x >> 7 | bits[3].x << 1)
    out[(size_t)(start.y + blockIdx.y) * width + column] = make_uint4(WORD(x), WORD(y), WORD(z), WORD(w));
}
"""


@functools.lru_cache(64)
def layout(ks):
    """The kernel's `Starts`, and the most rows that a group has in the output."""
    rows, words = ([-(-k // size) for k in ks] for size in (128, 512))
    starts = zip(itertools.accumulate(rows, initial=0), itertools.accumulate(words, initial=0), strict=True)
    return (ctypes.c_int * (2 * len(ks) + 2))(*itertools.chain(*starts)), max(words)


def custom_kernel(data):
    sf, _, ks = data
    rows, mn = sf.shape
    threads = warpkit.choose(KNOBS, TUNED, (mn, len(ks), rows))["threads"]
    starts, longest = layout(tuple(ks))
    out = sf.new_empty((starts[-1], mn), dtype=torch.int32)
    launch = warpkit.cuda(SOURCE, "pack", GROUPS=len(ks), THREADS=threads)
    launch((-(-mn // (4 * threads)), longest, len(ks)), threads, sf, out, mn // 4, starts)
    return out
