"""B is read once and widened in registers, while a small tile of fp32 sums stays in registers too. Model-written."""

import torch
import warpkit

KNOBS = {"rows": [3, 1, 2, 6], "columns": [4, 1, 2, 8], "prefetch": [1, 0]}
TUNED = {}

SOURCE = r"""
#include <cstdint>
#include <cstring>
#ifdef __F16C__
#include <immintrin.h>
#endif

constexpr long N = 2048, K = 4096;
typedef float Floats __attribute__((vector_size(32), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(16), aligned(2)));

static inline Floats widen(const uint16_t* halves) {
#ifdef __F16C__
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)halves));
#else
    Words bits = __builtin_convertvector(*(const Halves*)halves, Words);
    return (Floats)((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;  // right for every finite value
#endif
}

// `count` rows of A, at most HEIGHT, times COLUMNS rows of B.
template <int HEIGHT> static void tile(const float* a, const uint16_t* b, float* c, int count) {
    if constexpr (HEIGHT > 1)
        if (count < HEIGHT) return tile<HEIGHT - 1>(a, b, c, count);
    Floats sums[HEIGHT][COLUMNS] = {};
    for (long line = 0; line < K; line += 32) {
        for (int j = 0; PREFETCH && j < COLUMNS; j++) __builtin_prefetch(b + (COLUMNS + j) * K + line, 0, 2);
        for (long k = line; k < line + 32; k += 8)
#pragma GCC unroll 8
            for (int j = 0; j < COLUMNS; j++) {
                Floats weights = widen(b + j * K + k);
#pragma GCC unroll 8
                for (int i = 0; i < HEIGHT; i++) sums[i][j] += *(const Floats*)(a + i * K + k) * weights;
            }
    }
#pragma GCC unroll 8
    for (int i = 0; i < HEIGHT; i++)
#pragma GCC unroll 8
        for (int j = 0; j < COLUMNS; j++) {
            Floats sum = sums[i][j];
            c[i * N + j] = sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
        }
}

extern "C" void gemm(const float* a, const uint16_t* b, float* c, int m) {
#pragma omp parallel for schedule(static)
    for (long j = 0; j < N; j += COLUMNS)
        for (long i = 0; i < m; i += ROWS) tile<ROWS>(a + i * K, b + j * K, c + i * N + j, m - i);
}
"""


def custom_kernel(data):
    a, b = data
    m = a.shape[0]
    knobs = warpkit.choose(KNOBS, TUNED, (m,))
    gemm = warpkit.cpp(SOURCE, "gemm", ROWS=knobs["rows"], COLUMNS=knobs["columns"], PREFETCH=knobs["prefetch"])
    c = torch.empty(m, b.shape[0])
    gemm(a.float(), b, c, m)
    return c.half()
