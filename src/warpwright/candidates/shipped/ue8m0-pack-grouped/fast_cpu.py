"""One pass, with a loop for each number of rows that a word merges, which the compiler vectorises. Model-written."""

import torch
import warpkit

KNOBS = {"columns": [4096, 256, 1024], "lanes": [8, 4, 16]}
TUNED = {}

SOURCE = r"""
#include <algorithm>
#include <cstdint>
#include <vector>

template <int BYTES> static void merge(const uint32_t* in, uint32_t* out, long mn, long count) {
#pragma omp simd simdlen(LANES)
    for (long i = 0; i < count; i++) {
        uint32_t word = in[i] >> 23;
        if (BYTES > 1) word |= in[mn + i] >> 15;
        if (BYTES > 2) word |= in[2 * mn + i] >> 7;
        if (BYTES > 3) word |= in[3 * mn + i] << 1;
        out[i] = word;
    }
}

extern "C" void pack(const uint32_t* sf, const int* ks, uint32_t* out, int mn, int groups) {
    std::vector<long> starts{0};  // output row r merges the input rows from starts[r] up to starts[r + 1]
    for (int group = 0; group < groups; group++)
        for (int left = (ks[group] + 127) / 128; left > 0; left -= 4)
            starts.push_back(starts.back() + std::min(left, 4));
    long rows = starts.size() - 1;
    const decltype(&merge<1>) merges[] = {merge<1>, merge<2>, merge<3>, merge<4>};
#pragma omp parallel for schedule(static) collapse(2)
    for (long row = 0; row < rows; row++)
        for (long left = 0; left < mn; left += COLUMNS) {
            long count = std::min<long>(COLUMNS, mn - left);
            merges[starts[row + 1] - starts[row] - 1](sf + starts[row] * mn + left, out + row * mn + left, mn, count);
        }
}
"""


def custom_kernel(data):
    sf, ks_tensor, ks = data
    rows, mn = sf.shape
    knobs = warpkit.choose(KNOBS, TUNED, (mn, len(ks), rows))
    out = torch.empty(sum((k + 511) // 512 for k in ks), mn, dtype=torch.int32)
    warpkit.cpp(SOURCE, "pack", COLUMNS=knobs["columns"], LANES=knobs["lanes"])(sf, ks_tensor, out, mn, len(ks))
    return out
