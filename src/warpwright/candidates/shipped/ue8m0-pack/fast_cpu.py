"""One pass: each exponent is shifted to its byte, and horizontal adds both pack and transpose 8 rows. Model-written."""

import torch
import warpkit

KNOBS = {"rows": [64, 16, 32, 128, 256, 1024], "prefetch": [1, 0]}
TUNED = {}

SOURCE = r"""
#include <algorithm>
#include <cstdint>
#ifdef __AVX2__
#include <immintrin.h>

static inline void pack_eight(const uint32_t* in, long stride, uint32_t* out) {
    __m256i rows[4];
    for (int r = 0; r < 4; r++) {
        __m256i bits = _mm256_loadu2_m128i((const __m128i*)(in + (r + 4) * stride), (const __m128i*)(in + r * stride));
        rows[r] = _mm256_srlv_epi32(_mm256_slli_epi32(bits, 1), _mm256_setr_epi32(24, 16, 8, 0, 24, 16, 8, 0));
    }
    __m256i words = _mm256_hadd_epi32(_mm256_hadd_epi32(rows[0], rows[1]), _mm256_hadd_epi32(rows[2], rows[3]));
    _mm256_storeu_si256((__m256i*)out, words);
}
#endif

extern "C" void pack(const uint32_t* sf, uint32_t* result, int g, int mn, int s, int aligned, int row_stride,
                     int column_stride) {
    long p = (s + 3) / 4;
#pragma omp parallel for schedule(static) collapse(2)
    for (long group = 0; group < g; group++)
        for (long top = 0; top < mn; top += ROWS) {
            const uint32_t* in = sf + group * mn * s;
            long bottom = std::min<long>(top + ROWS, mn);
            for (long left = 0; left < s; left += 4) {
                uint32_t* out = result + (group * p + left / 4) * aligned;
                long row = top, bytes = std::min<long>(4, s - left);
#ifdef __AVX2__
                for (; column_stride == 1 && bytes == 4 && row + 8 <= bottom; row += 8) {
                    // The next band is fetched in address order, two lines for each tile of this one.
                    const uint32_t* next = in + bottom * s + left * ROWS + 4 * (row - top);
                    if (PREFETCH) __builtin_prefetch(next), __builtin_prefetch(next + 16);
                    pack_eight(in + row * row_stride + left, row_stride, out + row);
                }
#endif
                for (; row < bottom; row++) {
                    uint32_t word = 0;
                    for (long j = 0; j < bytes; j++)
                        word |= in[row * row_stride + (left + j) * column_stride] >> 23 << 8 * j;
                    out[row] = word;
                }
            }
        }
}
"""


def custom_kernel(data):
    (sf,) = data
    g, mn, s = (1, *sf.shape)[-3:]
    aligned, p = (mn + 3) // 4 * 4, (s + 3) // 4
    knobs = warpkit.choose(KNOBS, TUNED, (g, mn, s))
    pack = warpkit.cpp(SOURCE, "pack", ROWS=knobs["rows"], PREFETCH=knobs["prefetch"])
    out = torch.empty_strided((*sf.shape[:-1], p), (aligned * p, 1, aligned)[-sf.dim() :], dtype=torch.int32)
    pack(sf, out, g, mn, s, aligned, *sf.stride()[-2:])
    return out
