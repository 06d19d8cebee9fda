"""Integer dot products: twice an E2M1 value is a small integer. B is decoded to one row a lane, so no sum crosses
lanes. VNNI multiplies the bytes as they are; with AVX2 alone, Winograd's inner product trades half the multiplies for
additions. Threads take shrinking shares of the work as they wake, so none waits for a late one. Model-written.
"""

import torch
import warpkit

KNOBS = {"rows": [128, 32, 16], "depth": [8, 4, 16]}
TUNED = {}

SOURCE = r"""
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <omp.h>
#include <sched.h>
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

template <class To> static inline To load(const void* from) {
    To to;
    return memcpy(&to, from, sizeof to), to;
}

static const int8_t TWICE[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
// An E2M1 code counts how many of these a size exceeds, in bf16 bits above the scale. It is exact from scale code 3 up.
constexpr int LIMITS[7] = {-256, -65, 32, 95, 160, 223, 288};
static inline int scale_code(int largest) { return std::max(((largest + 0x20) >> 7) - 2, 0); }
// Scale code 0 is read as 0 and not as 2^-127: only all-zero blocks have it, and subnormals are slow.
static inline float e8m0(uint32_t code) { return code <<= 23, load<float>(&code); }

#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define Y(name) _mm256_##name
// `spaced` fills a vector with every fourth row of B.
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define V(name) _mm512_##name
#define DPBUSD V(dpbusd_epi32)
static inline auto spaced(const __m128i* b) {
    return V(inserti64x4)(V(castsi256_si512)(Y(loadu2_m128i)(b + 4, b)), Y(loadu2_m128i)(b + 12, b + 8), 1);
}
#else
#define V Y
#ifdef __AVXVNNI__
#define DPBUSD V(dpbusd_avx_epi32)
#endif
static inline auto spaced(const __m128i* b) { return Y(loadu2_m128i)(b + 4, b); }
#endif
#ifdef DPBUSD  // lanes of 32 bits; the biases make B's even and odd elements unsigned
#define ZIP(half) V(unpack##half##_epi32)
constexpr int PARTS = 1, HEIGHT = 4, WIDTH = 2, BIAS[2] = {12, 12};
constexpr float UNIT = 0.25;
#else  // lanes of 16 bits: a0 b0 + a1 b1 = (a1 + b0 + 24)(a0 + b1) - a0 (a1 + 24) - b1 (b0 + 24)
#define ZIP(half) V(unpack##half##_epi16)
constexpr int PARTS = 2, HEIGHT = 1, WIDTH = 4, BIAS[2] = {24, 0};
constexpr float UNIT = 0.25 * (1 << 23);
#endif
using Ints = decltype(spaced(nullptr));
typedef uint32_t Words __attribute__((vector_size(sizeof(Ints))));
typedef float Floats __attribute__((vector_size(sizeof(Ints))));
constexpr int FLOATS = sizeof(Floats) / 4, LANES = PARTS * FLOATS, STEPS = 4 * PARTS, COLUMNS = WIDTH * LANES;
static inline Ints splat(uint32_t word) { return V(set1_epi32)(word); }
// Keeps the instructions in the order written. The compiler's own order runs out of registers.
template <class T> static inline T pinned(T x) { asm volatile("" : "+v"(x)); return x; }

// Each step has a lane's worth of even elements and of odd ones. `start` and `zero` undo the unwanted terms.
struct BlockA { uint32_t values[STEPS][2], start; float scale; };
struct BlockB { Ints values[STEPS][2], scale; Floats zero[PARTS]; };

static inline void quantise(const uint16_t* a, BlockA& block) {
    __m256i x[2] = {load<__m256i>(a), load<__m256i>(a + 16)}, size[2], code = {};
    EACH(h, 2) size[h] = x[h] & Y(set1_epi16)(0x7FFF);
    __m256i top = ~Y(max_epi16)(size[0], size[1]);
    __m128i least = _mm_minpos_epu16(_mm_min_epu16(Y(castsi256_si128)(top), Y(extracti128_si256)(top, 1)));
    int e = scale_code(~_mm_cvtsi128_si32(least) & 0xFFFF);
    EACH(h, 2) {  // divide by 16 and round to odd, so that a byte still tells a tie
        __m256i y = Y(sub_epi16)(size[h], Y(set1_epi16)(e << 7));
        size[h] = Y(add_epi16)(Y(srai_epi16)(y, 5), Y(srai_epi16)(Y(add_epi16)(y, Y(set1_epi16)(31)), 5));
    }
    __m256i y = Y(packs_epi16)(size[0], size[1]), table = Y(broadcastsi128_si256)(load<__m128i>(TWICE));
    EACH(i, 7) code = Y(sub_epi8)(code, Y(cmpgt_epi8)(y, Y(set1_epi8)(LIMITS[i] >> 4)));
    __m256i values = Y(sign_epi8)(Y(shuffle_epi8)(table, code), Y(packs_epi16)(x[0], x[1]));
#ifdef DPBUSD
    __m256i weights = Y(set1_epi8)(12);
    __m256i order = Y(broadcastsi128_si256)(_mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
    Y(storeu_si256)((__m256i*)block.values, Y(permute4x64_epi64)(Y(shuffle_epi8)(values, order), 0xD8));
#else
    __m256i weights = Y(add_epi8)(Y(srli_epi16)(values, 8), Y(set1_epi16)(24));
    __m256i order = Y(broadcastsi128_si256)(_mm_setr_epi8(0, 2, 0, 2, 1, 3, 1, 3, 4, 6, 4, 6, 5, 7, 5, 7));
    EACH(h, 2) Y(storeu_si256)((__m256i*)block.values + h, Y(shuffle_epi8)(values, order | Y(set1_epi8)(8 * h)));
#endif
    __m256i terms = Y(maddubs_epi16)(weights, values);
    __m128i sum = _mm_add_epi16(Y(castsi256_si128)(terms), Y(extracti128_si256)(terms, 1));
    sum = _mm_add_epi16(sum, _mm_srli_si128(sum, 8)), sum = _mm_add_epi16(sum, _mm_srli_si128(sum, 4));
    int excess = (int16_t)_mm_cvtsi128_si32(_mm_add_epi16(sum, _mm_srli_si128(sum, 2)));
    block.start = PARTS == 1 ? -excess : (0x8000u - excess) * 0x10001, block.scale = e8m0(e);
}

// LANES rows of 16 bytes, whose scales are that byte of each word of `codes`.
static inline void decode(const uint8_t* b, const uint8_t* codes, int byte, BlockB& block) {
    Ints rows[STEPS], old[STEPS], table, zero = splat(0x80008000);
    EACH(i, sizeof table / 16) memcpy((char*)&table + 16 * i, TWICE, 16);
    EACH(r, STEPS) rows[r] = spaced((const __m128i*)b + r / 4 * FLOATS + r % 4);
    EACH(round, PARTS + 1) {  // transpose
        EACH(r, STEPS) old[r] = rows[r];
        EACH(r, STEPS / 2) rows[2 * r] = ZIP(lo)(old[r], old[r + STEPS / 2]);
        EACH(r, STEPS / 2) rows[2 * r + 1] = ZIP(hi)(old[r], old[r + STEPS / 2]);
    }
    EACH(r, STEPS) EACH(h, 2) block.values[r][h] = V(shuffle_epi8)(
        V(add_epi8)(table, V(set1_epi8)(BIAS[h])), Ints(Words(rows[r]) >> 4 * h & 0x0F0F0F0F));
    auto scales = [&](int part) { return load<Words>(codes + part * sizeof(Words)) >> 8 * byte & 255; };
#ifdef DPBUSD
    block.scale = Ints(scales(0) << 23);
#else
    EACH(r, STEPS) zero = V(add_epi16)(zero, V(maddubs_epi16)(block.values[r][0], block.values[r][1]));
    block.scale = V(packus_epi32)(Ints(scales(0) << 7), Ints(scales(1) << 7));
    block.zero[0] = Floats(ZIP(lo)(zero, block.scale)), block.zero[1] = Floats(ZIP(hi)(zero, block.scale));
#endif
}

// Add HEIGHT rows of A, `s` blocks apart, times COLUMNS rows of B. Each block's dot products are scaled a few at a time
// during the next block, which keeps the integer and the float units busy together.
static inline void multiply(const BlockA* a, long s, const BlockB (*b)[WIDTH], int depth, float* out) {
    Floats sums[8];  // HEIGHT by WIDTH by PARTS
    Ints dots[HEIGHT][WIDTH], last[HEIGHT][WIDTH];
    auto step = [&](int j, int r) __attribute__((always_inline)) {
        EACH(i, HEIGHT) EACH(v, WIDTH) {
            Ints a0 = splat(a[i * s + j].values[r][0]), a1 = splat(a[i * s + j].values[r][1]);
            Ints b0 = b[j][v].values[r][0], b1 = b[j][v].values[r][1], dot = r ? dots[i][v] : splat(a[i * s + j].start);
#ifdef DPBUSD
            dot = DPBUSD(DPBUSD(dot, b0, a0), b1, a1);
#else
            dot = V(add_epi16)(dot, V(maddubs_epi16)(V(add_epi8)(a1, b0), V(add_epi8)(a0, b1)));
#endif
            dots[i][v] = pinned(dot);
        }
        if (r == STEPS - 1) EACH(i, HEIGHT) EACH(v, WIDTH) last[i][v] = dots[i][v];
    };
    auto scale = [&](int j, int x) __attribute__((always_inline)) {
        int i = x / PARTS / WIDTH, v = x / PARTS % WIDTH;
#ifdef DPBUSD
        Floats dot = V(cvtepi32_ps)(last[i][v]) * Floats(b[j][v].scale);
#else  // under B's scale code, a dot product is a float that needs no conversion and is already scaled
        Floats dot = Floats(x % 2 ? ZIP(hi)(last[i][v], b[j][v].scale) : ZIP(lo)(last[i][v], b[j][v].scale));
        dot -= b[j][v].zero[x % 2];
#endif
        sums[x] = pinned(sums[x] + dot * a[i * s + j].scale);
    };
    EACH(x, 8) sums[x] = ((Floats*)out)[x];
    EACH(r, STEPS) step(0, r);
    for (int j = 1; j < depth; j++) EACH(r, STEPS) {
        EACH(x, 8 / STEPS) scale(j - 1, 8 / STEPS * r + x);
        step(j, r);
    }
    EACH(x, 8) scale(depth - 1, x), ((Floats*)out)[x] = sums[x];
}
#else  // the same three steps in plain C++
constexpr int HEIGHT = 1, WIDTH = 16, LANES = 1, COLUMNS = 16;
constexpr float UNIT = 0.25;
typedef struct { int16_t values[32]; float scale; } BlockA, BlockB;

static inline void quantise(const uint16_t* a, BlockA& block) {
    int largest = 0;
    for (int j = 0; j < 32; j++) largest = std::max(largest, a[j] & 0x7FFF);
    int e = scale_code(largest);
    for (int j = 0; j < 32; j++) {
        int code = a[j] >> 15 << 3;
        for (int limit : LIMITS) code += (a[j] & 0x7FFF) - (e << 7) > limit;
        block.values[j] = TWICE[code];
    }
    block.scale = e8m0(e);
}

static inline void decode(const uint8_t* b, const uint8_t* codes, int byte, BlockB& block) {
    EACH(j, 16) block.values[2 * j] = TWICE[b[j] & 15], block.values[2 * j + 1] = TWICE[b[j] >> 4];
    block.scale = e8m0(codes[byte]);
}

static inline void multiply(const BlockA* a, long, const BlockB (*b)[WIDTH], int depth, float* out) {
    for (int j = 0; j < depth; j++)
        for (int v = 0; v < WIDTH; v++) {
            int dot = 0;
#pragma omp simd reduction(+ : dot)
            for (int x = 0; x < 32; x++) dot += a[j].values[x] * b[j][v].values[x];
            out[v] += dot * (a[j].scale * b[j][v].scale);
        }
}
#endif

// `count` rows of A times the COLUMNS rows of B from `left`. Past B's end, its last rows are repeated.
static void tile(const BlockA* a, int count, const uint8_t* b, const uint8_t* scales, long left, uint16_t* c,
                 long n, long s) {
    BlockB panel[DEPTH][WIDTH];
    alignas(64) float sums[ROWS][COLUMNS];
    memset(sums, 0, (count + HEIGHT - 1) / HEIGHT * HEIGHT * sizeof sums[0]);
    for (long from = 0; from < s; from += DEPTH) {
        int depth = std::min<long>(DEPTH, s - from);
        for (int v = 0; v < WIDTH; v++)
            for (size_t j = from, row = std::min(left + v * LANES, n - LANES); j < from + depth; j++) {
                const uint8_t* bytes = b + (row / 16 * s + j) * 256 + row % 16 * 16;
                const uint8_t* codes = scales + (row / 32 * ((s + 7) / 8) + j / 8) * 256 + j % 4 * 64 + row % 16 * 4;
                EACH(line, LANES / 4) __builtin_prefetch(bytes + 256 * DEPTH + 64 * line, 0, 2);
                decode(bytes, codes, j % 8 / 4 * 2 + row % 32 / 16, panel[j - from][v]);
            }
        for (int i = 0; i < count; i += HEIGHT) multiply(a + i * s + from, s, panel, depth, sums[i]);
    }
    for (int i = 0; i < count; i++)
        for (int at = 0; at < std::min<long>(COLUMNS, n - left); at += 16)
#pragma omp simd
            for (int x = 0; x < 16; x++) {
                union { float sum; uint32_t bits; } u = {sums[i][at + x] * UNIT};
                c[i * n + left + at + x] = (u.bits + 0x7FFF + (u.bits >> 16 & 1)) >> 16;
            }
}

// OpenMP's own waits soon go to sleep, and waking takes as long as a small product.
static void await(std::atomic<long>& count, long goal) {
    for (long spins = 0; count < goal; spins++)
        if (spins > 20000) sched_yield();
}

extern "C" void product(const uint16_t* a, const uint8_t* b, const uint8_t* scales, uint16_t* c, int m, int n, int s) {
    const long size = (long)m * s, total = (long)(n + COLUMNS - 1) / COLUMNS * m, grain = HEIGHT > 1 ? 16 : 8;
    std::unique_ptr<BlockA[]> blocks(new BlockA[size + (HEIGHT - 1) * s]);
    std::fill_n(blocks.get() + size, -m % HEIGHT ? (HEIGHT - 1) * s : 0, BlockA{});
    alignas(64) std::atomic<long> claimed{0}, quantised{0}, taken{0}, done{0};
#pragma omp parallel
    {
        for (long at; (at = claimed.fetch_add(128)) < size; quantised += std::min(size - at, 128L))
            for (long i = at; i < std::min(at + 128, size); i++) quantise(a + 32 * i, blocks[i]);
        await(quantised, size);
        for (long at = taken; at < total;) {
            long top = at % m, share = (total - at) / (2 * grain * omp_get_num_threads()) * grain + grain;
            long count = std::min({share, m - top, (long)ROWS});
            if (!taken.compare_exchange_weak(at, at + count)) continue;
            tile(&blocks[top * s], count, b, scales, at / m * COLUMNS, c + top * n, n, s);
            done += count, at = taken;
        }
        if (omp_get_thread_num() == 0) await(done, total);
    }
}
"""


def custom_kernel(data):
    a, _, _, b_shuffle, b_scale_sh = data
    (m, k), n = a.shape, b_shuffle.shape[0]
    knobs = warpkit.choose(KNOBS, TUNED, (m, n, k))
    product = warpkit.cpp(SOURCE, "product", ROWS=knobs["rows"], DEPTH=knobs["depth"])
    c = torch.empty(m, n, dtype=torch.bfloat16)
    product(a, b_shuffle, b_scale_sh, c, m, n, k // 32)
    return c
