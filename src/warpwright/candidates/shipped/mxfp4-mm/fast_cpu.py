"""Integer dot products: twice an E2M1 value is a small integer. A block of eight rows of B is decoded into registers,
one row to a lane, and every row of A passes over it, so no sum crosses lanes. Model-written.
"""

import torch
import warpkit

KNOBS = {"rows": [64, 16, 256], "prefetch": [1024, 0, 4096]}
TUNED = {}

SOURCE = r"""
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define VECTORS
#endif

alignas(16) static const int8_t TWICE[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

template <class To, class From> static inline To cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// 32 quantised elements of A, doubled: the even ones, then the odd ones.
struct Block {
    int8_t values[32];
    uint32_t excess;  // its low 16 bits undo adding 12 to each of B's elements
    float scale;      // over 4, which undoes the doubling
};

// Scale code 0 is read as 0 and not as 2^-127: only all-zero blocks have it, and subnormals are slow.
static inline float e8m0(uint32_t code) { return cast<float>(code << 23); }

static inline void quantise(const uint32_t* __restrict pairs, Block& __restrict block) {
    int32_t bits[32], largest = 0, sum = 0;
    for (int j = 0; j < 16; j++) bits[j] = pairs[j] << 16, bits[16 + j] = pairs[j] & 0xFFFF0000;
#pragma omp simd reduction(max : largest)
    for (int j = 0; j < 32; j++) largest = std::max(largest, bits[j] & 0x7FFFFFFF);
    int e = std::max(((largest + 0x200000) >> 23) - 2, 0);
    float inverse = e8m0(254 - e);
#pragma omp simd reduction(+ : sum)
    for (int j = 0; j < 32; j++) {
        // Adding a number whose last place is the gap between E2M1 values here rounds to nearest, ties to even.
        float y = cast<float>(bits[j] & 0x7FFFFFFF) * inverse * 2;
        float big = cast<float>(std::max(cast<int32_t>(y) & 0x7F800000, 128 << 23) + (22 << 23));
        int size = std::min((int)(y + big - big), 12), value = bits[j] < 0 ? -size : size;
        block.values[j] = value, sum += value;
    }
    block.excess = (uint16_t)(-12 * sum);
    block.scale = e8m0(e) / 4;
}

// Add one block of 8 rows of B (16 bytes each, their scales 4 bytes apart) times that block of `count` rows of A.
static inline void multiply(const Block* a, int count, const uint8_t* b, const uint8_t* scales, int byte,
                            float (*sums)[8]) {
#ifdef VECTORS
    const __m256i signs = _mm256_broadcastsi128_si256(*(const __m128i*)TWICE);
    const __m256i table = _mm256_add_epi8(signs, _mm256_set1_epi8(12)), nibble = _mm256_set1_epi8(15);
    __m256i rows[4], even[4], odd[4];
    for (int r = 0; r < 4; r++) rows[r] = _mm256_loadu2_m128i((const __m128i*)b + r + 4, (const __m128i*)b + r);
    __m256i t0 = _mm256_unpacklo_epi32(rows[0], rows[1]), t1 = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i t2 = _mm256_unpackhi_epi32(rows[0], rows[1]), t3 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    __m256i words[4] = {_mm256_unpacklo_epi64(t0, t1), _mm256_unpackhi_epi64(t0, t1),
                        _mm256_unpacklo_epi64(t2, t3), _mm256_unpackhi_epi64(t2, t3)};
    for (int j = 0; j < 4; j++) {
        even[j] = _mm256_shuffle_epi8(table, words[j] & nibble);
        odd[j] = _mm256_shuffle_epi8(table, _mm256_srli_epi16(words[j], 4) & nibble);
    }
    __m256i codes = _mm256_srli_epi32(_mm256_loadu_si256((const __m256i*)scales), 8 * byte) & _mm256_set1_epi32(255);
    __m256 scale = _mm256_castsi256_ps(_mm256_slli_epi32(codes, 23));
    for (int i = 0; i < count; i++) {
        auto four = [&](int at) { return (__m256i)_mm256_broadcast_ss((const float*)(a[i].values + at)); };
        __m256i dots = _mm256_set1_epi32(a[i].excess);
        for (int j = 0; j < 4; j++)
            dots = _mm256_add_epi16(dots, _mm256_add_epi16(_mm256_maddubs_epi16(even[j], four(4 * j)),
                                                           _mm256_maddubs_epi16(odd[j], four(16 + 4 * j))));
        __m256 exact = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots, _mm256_set1_epi16(1)));
        _mm256_store_ps(sums[i], _mm256_fmadd_ps(exact, scale * a[i].scale, _mm256_load_ps(sums[i])));
    }
#else
    for (int r = 0; r < 8; r++) {
        int8_t values[32];
        for (int j = 0; j < 16; j++) values[j] = TWICE[b[16 * r + j] & 15], values[16 + j] = TWICE[b[16 * r + j] >> 4];
        for (int i = 0; i < count; i++) {
            int dot = 0;
            for (int j = 0; j < 32; j++) dot += values[j] * a[i].values[j];
            sums[i][r] += dot * (e8m0(scales[4 * r + byte]) * a[i].scale);
        }
    }
#endif
}

extern "C" void product(const uint32_t* a, const uint8_t* b_shuffle, const uint8_t* scales, uint16_t* c,
                        int m, int n, int s, int padded_s) {
    std::unique_ptr<Block[]> blocks(new Block[(long)s * m]);  // [s][m]
#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (long at = 0; at < (long)m * s; at++) quantise(a + 16 * at, blocks[at % s * m + at / s]);
#pragma omp for schedule(static) collapse(2)
        for (long top = 0; top < m; top += ROWS)
            for (long left = 0; left < n; left += 16) {
                int count = std::min<long>(ROWS, m - top);
                alignas(32) float sums[2][ROWS][8];
                for (auto& half : sums) memset(half, 0, count * sizeof half[0]);
                for (long j = 0; j < s; j++) {
                    const uint8_t* tile = b_shuffle + left * 16 * s + 256 * j;
                    const uint8_t* codes = scales + left / 32 * 32 * padded_s + j / 8 * 256 + j % 4 * 64;
                    for (int line = 0; PREFETCH && line < 4; line++) __builtin_prefetch(tile + PREFETCH + 64 * line);
                    for (int half = 0; half < 2; half++)
                        multiply(&blocks[j * m + top], count, tile + 128 * half, codes + 32 * half,
                                 j % 8 / 4 * 2 + left % 32 / 16, sums[half]);
                }
                for (int i = 0; i < count; i++)
                    for (int half = 0; half < 2; half++)
#pragma omp simd
                        for (int r = 0; r < 8; r++) {
                            uint32_t bits = cast<uint32_t>(sums[half][i][r]);
                            c[(top + i) * n + left + 8 * half + r] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
                        }
            }
    }
}
"""


def custom_kernel(data):
    a, _, _, b_shuffle, b_scale_sh = data
    (m, k), n = a.shape, b_shuffle.shape[0]
    knobs = warpkit.choose(KNOBS, TUNED, (m, n, k))
    product = warpkit.cpp(SOURCE, "product", ROWS=knobs["rows"], PREFETCH=knobs["prefetch"])
    c = torch.empty(m, n, dtype=torch.bfloat16)
    product(a, b_shuffle, b_scale_sh, c, m, n, k // 32, b_scale_sh.shape[1])
    return c
