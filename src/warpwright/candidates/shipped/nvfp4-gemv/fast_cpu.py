"""Integer dot products: twice an E2M1 value is a small integer, so a byte shuffle decodes 32 of them at once and a
multiply-add sums each block exactly. Only the block sums become floats. Model-written.
"""

import warpkit

KNOBS = {"rows": [2, 1, 4], "prefetch": [2048, 0, 512, 8192]}
TUNED = {}

SOURCE = r"""
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define VECTORS
#endif

alignas(16) static const int8_t TWICE[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

template <class To, class From> static inline To cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static inline float e4m3(uint8_t code) { return code < 8 ? code / 512.f : cast<float>((code << 20) + (120 << 23)); }

static inline uint16_t fp16(float x) {
    // Adding a number whose last place is the gap between fp16 values here rounds to nearest, ties to even.
    uint32_t bits = cast<uint32_t>(x);
    float big = cast<float>(std::max(bits & 0x7F800000, 113u << 23) + (13 << 23));
    float rounded = cast<float>(bits & 0x7FFFFFFF) + big - big;
    return bits >> 16 & 0x8000 | std::min(cast<uint32_t>(rounded * 0x1p-112f) >> 13, 0x7C00u);
}

// One batch's b, decoded once by each thread that needs it. A block is 16 elements: 8 bytes and one scale.
struct Vector {
    std::vector<int8_t> even, odd;
    std::vector<int32_t> excess;  // what adding 12 to each of a's elements adds to a block's sum
    std::vector<float> scale;

    void decode(const uint8_t* b, const uint8_t* sfb, int s) {
        even.resize(8 * s), odd.resize(8 * s), excess.resize(s), scale.resize(s);
        int8_t *low = even.data(), *high = odd.data();
        for (int block = 0; block < s; block++) {
            int sum = 0;
            for (int j = 8 * block; j < 8 * block + 8; j++) {
                int8_t first = TWICE[b[j] & 15], second = TWICE[b[j] >> 4];
                low[j] = first, high[j] = second, sum += first + second;
            }
            excess[block] = 12 * sum;
            scale[block] = e4m3(sfb[block]) / 4;
        }
    }
};

#ifdef VECTORS
static inline __m256i load(const void* address) { return _mm256_loadu_si256((const __m256i*)address); }

// Four blocks, each left as two partial sums. The multiply-add needs one operand unsigned, hence the 12.
static inline __m256i half_sums(__m256i bytes, __m256i even, __m256i odd) {
    const __m256i signs = _mm256_broadcastsi128_si256(*(const __m128i*)TWICE);
    const __m256i table = _mm256_add_epi8(signs, _mm256_set1_epi8(12)), nibble = _mm256_set1_epi8(15);
    __m256i low = _mm256_shuffle_epi8(table, bytes & nibble);
    __m256i high = _mm256_shuffle_epi8(table, _mm256_srli_epi16(bytes, 4) & nibble);
    __m256i sums = _mm256_add_epi16(_mm256_maddubs_epi16(low, even), _mm256_maddubs_epi16(high, odd));
    return _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
}
#endif

static void dot_rows(const uint8_t* a, const uint8_t* sfa, const Vector& b, uint16_t* out, long s) {
    float totals[ROWS] = {};
    long done = 0;
#ifdef VECTORS
    __m256 sums[ROWS] = {};
    for (; done + 8 <= s; done += 8) {
        const int8_t *even = &b.even[8 * done], *odd = &b.odd[8 * done];
        for (int row = 0; row < ROWS; row++) {
            const uint8_t* bytes = a + 8 * (row * s + done);
            if (PREFETCH) __builtin_prefetch(bytes + ROWS * PREFETCH);
            __m256i halves = _mm256_packs_epi32(half_sums(load(bytes), load(even), load(odd)),
                                                half_sums(load(bytes + 32), load(even + 32), load(odd + 32)));
            __m256i dots = _mm256_permute4x64_epi64(_mm256_madd_epi16(halves, _mm256_set1_epi16(1)), 0xD8);
            dots = _mm256_sub_epi32(dots, load(&b.excess[done]));
            // Shifted into an fp16, an E4M3 code means its value over 256, subnormals included.
            __m128i codes = _mm_cvtepu8_epi16(_mm_loadl_epi64((const __m128i*)(sfa + row * s + done)));
            __m256 scales = _mm256_cvtph_ps(_mm_slli_epi16(codes, 7)) * _mm256_loadu_ps(&b.scale[done]);
            sums[row] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scales, sums[row]);
        }
    }
    for (int row = 0; row < ROWS; row++)
        for (int lane = 0; lane < 8; lane++) totals[row] += 256 * sums[row][lane];
#endif
    for (int row = 0; row < ROWS; row++) {
        for (long block = done; block < s; block++) {
            int dot = 0;
            for (long j = 8 * block; j < 8 * block + 8; j++) {
                uint8_t byte = a[8 * row * s + j];
                dot += TWICE[byte & 15] * b.even[j] + TWICE[byte >> 4] * b.odd[j];
            }
            totals[row] += dot * e4m3(sfa[row * s + block]) * b.scale[block];
        }
        out[row] = fp16(totals[row]);
    }
}

extern "C" void gemv(const uint8_t* a, const uint8_t* b, const uint8_t* sfa, const uint8_t* sfb, uint16_t* out,
                     int m, int s, int l) {
#pragma omp parallel
    {
        Vector vector;
        long decoded = -1;
#pragma omp for schedule(static)
        for (long row = 0; row < (long)l * m; row += ROWS) {
            long batch = row / m;
            if (batch != decoded) vector.decode(b + batch * 128 * 8 * s, sfb + batch * 128 * s, s);
            decoded = batch;
            dot_rows(a + row * 8 * s, sfa + row * s, vector, out + row, s);
        }
    }
}
"""


def custom_kernel(data):
    a, b, sfa, sfb, _, _, c = data
    m, s, l = sfa.shape
    knobs = warpkit.choose(KNOBS, TUNED, (m, 16 * s, l))
    warpkit.cpp(SOURCE, "gemv", ROWS=knobs["rows"], PREFETCH=knobs["prefetch"])(a, b, sfa, sfb, c, m, s, l)
    return c
