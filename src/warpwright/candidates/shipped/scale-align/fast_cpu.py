"""A band of rows stays in the cache while it is transposed in registers, 8 rows by 4 columns at once. Model-written."""

import warpkit

KNOBS = {"rows": [64, 16, 32, 128, 256, 1024], "prefetch": [1, 0]}
TUNED = {}

SOURCE = r"""
#include <algorithm>
#ifdef __AVX__
#include <immintrin.h>

static inline void transpose(const float* in, long in_stride, float* out, long out_stride) {
    __m256 rows[4];
    for (int r = 0; r < 4; r++) rows[r] = _mm256_loadu2_m128(in + (r + 4) * in_stride, in + r * in_stride);
    __m256 t0 = _mm256_unpacklo_ps(rows[0], rows[1]), t1 = _mm256_unpacklo_ps(rows[2], rows[3]);
    __m256 t2 = _mm256_unpackhi_ps(rows[0], rows[1]), t3 = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(out, _mm256_shuffle_ps(t0, t1, 0x44));
    _mm256_storeu_ps(out + out_stride, _mm256_shuffle_ps(t0, t1, 0xEE));
    _mm256_storeu_ps(out + 2 * out_stride, _mm256_shuffle_ps(t2, t3, 0x44));
    _mm256_storeu_ps(out + 3 * out_stride, _mm256_shuffle_ps(t2, t3, 0xEE));
}
#endif

extern "C" void align(const float* sf, float* result, int g, int mn, int s, int aligned, int row_stride,
                      int column_stride) {
#pragma omp parallel for schedule(static) collapse(2)
    for (long group = 0; group < g; group++)
        for (long top = 0; top < mn; top += ROWS) {
            const float* in = sf + group * mn * s;
            float* out = result + group * aligned * s;
            long bottom = std::min<long>(top + ROWS, mn);
            for (long left = 0; left < s; left += 4) {
                long row = top, right = std::min<long>(left + 4, s);
#ifdef __AVX__
                for (; column_stride == 1 && right == left + 4 && row + 8 <= bottom; row += 8) {
                    // The next band is fetched in address order, two lines for each tile of this one.
                    const float* next = in + bottom * s + left * ROWS + 4 * (row - top);
                    if (PREFETCH) __builtin_prefetch(next), __builtin_prefetch(next + 16);
                    transpose(in + row * row_stride + left, row_stride, out + left * aligned + row, aligned);
                }
#endif
                for (long j = left; j < right; j++)
                    for (long i = row; i < bottom; i++) out[j * aligned + i] = in[i * row_stride + j * column_stride];
            }
        }
}
"""


def custom_kernel(data):
    (sf,) = data
    g, mn, s = (1, *sf.shape)[-3:]
    aligned = (mn + 3) // 4 * 4
    knobs = warpkit.choose(KNOBS, TUNED, (g, mn, s))
    align = warpkit.cpp(SOURCE, "align", ROWS=knobs["rows"], PREFETCH=knobs["prefetch"])
    out = sf.new_empty_strided(sf.shape, (aligned * s, 1, aligned)[-sf.dim() :])
    align(sf, out, g, mn, s, aligned, *sf.stride()[-2:])
    return out
