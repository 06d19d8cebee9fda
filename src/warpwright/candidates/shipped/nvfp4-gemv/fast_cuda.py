"""NVFP4 GEMV on integer units. Model-written, tuned on an H100.

Twice an E2M1 value is an integer, so `prmt` looks four of them up in two registers and `dp4a` multiplies them. A thread
owns 32 columns of several rows: it starts all their loads, then decodes its piece of b once for all of them.
"""

import warpkit

KNOBS = {"rows": [4, 2, 8, 16], "threads": [128, 64, 256, 512], "groups": [1, 2, 4], "hint": [0, 1, 2]}
TUNED = {}

SOURCE = r"""
constexpr int PIECES = K / 32;  // 16-byte pieces in a row
constexpr int WARPS = THREADS / 32;

__device__ __forceinline__ unsigned lookup(unsigned codes) {
    // A selector with its top bit set copies the sign of the chosen byte, which is 0: negative codes give 0.
    unsigned bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(0x03020100), "r"(0x0c080604), "r"(codes));
    return bytes;
}

__device__ __forceinline__ int signed_bytes(unsigned codes) {
    return (0x80808080u + lookup(codes) - lookup(codes ^ 0x8888)) ^ 0x80808080u;  // the bias stops borrows
}

__device__ __forceinline__ float2 two_scales(unsigned short pair) {
    float2 scales;
    asm("{.reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both;"
        " cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}" : "=f"(scales.x), "=f"(scales.y) : "h"(pair));
    return scales;
}

__device__ __forceinline__ uint4 load_once(const uint4* from) {
    uint4 v;
#if HINT == 0
    v = __ldcs(from);
#elif HINT == 1
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
#else
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
#endif
    return v;
}

// Sixteen codes against sixteen signed bytes: the positive codes' sum less the negative codes'.
__device__ __forceinline__ float block_sum(unsigned first, unsigned second, const int* b) {
    int plus = 0, minus = 0;
    #pragma unroll
    for (int i = 0; i < 2; ++i) {
        const unsigned word = i ? second : first, flipped = word ^ 0x88888888u;
        plus = __dp4a((int)lookup(word), b[2 * i], __dp4a((int)lookup(word >> 16), b[2 * i + 1], plus));
        minus = __dp4a((int)lookup(flipped), b[2 * i], __dp4a((int)lookup(flipped >> 16), b[2 * i + 1], minus));
    }
    return plus - minus;
}

extern "C" __global__ void __launch_bounds__(THREADS * GROUPS)
gemv(const uint4* a, const uint4* b, const unsigned short* sfa, const unsigned short* sfb, unsigned short* c, int m) {
    const size_t row = (size_t)blockIdx.y * m + (blockIdx.x * GROUPS + threadIdx.y) * ROWS;
    a += row * PIECES, sfa += row * PIECES;
    b += (size_t)blockIdx.y * 128 * PIECES, sfb += (size_t)blockIdx.y * 128 * PIECES;

    float sums[ROWS] = {};
    for (int piece = threadIdx.x; piece < PIECES; piece += THREADS) {
        uint4 codes[ROWS];
        unsigned short scales[ROWS];
        #pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            codes[r] = load_once(a + r * PIECES + piece);
            scales[r] = __ldcs(sfa + r * PIECES + piece);
        }
        const uint4 packed = __ldg(b + piece);
        const float2 b_scales = two_scales(__ldg(sfb + piece));
        const unsigned words[4] = {packed.x, packed.y, packed.z, packed.w};
        int vector[8];
        #pragma unroll
        for (int i = 0; i < 8; ++i) vector[i] = signed_bytes(words[i / 2] >> i % 2 * 16);
        #pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const float2 a_scales = two_scales(scales[r]);
            sums[r] += block_sum(codes[r].x, codes[r].y, vector) * (a_scales.x * b_scales.x);
            sums[r] += block_sum(codes[r].z, codes[r].w, vector + 4) * (a_scales.y * b_scales.y);
        }
    }

    // Each exchange halves the rows that a lane holds, so a warp needs about ROWS shuffles, not 5 * ROWS.
    const int lane = threadIdx.x % 32;
    #pragma unroll
    for (int step = 16, half = ROWS / 2; step; step /= 2, half /= 2) {
        const bool upper = lane & step;
        #pragma unroll
        for (int r = 0; r < half; ++r) {
            const float kept = upper ? sums[r + half] : sums[r], sent = upper ? sums[r] : sums[r + half];
            sums[r] = kept + __shfl_xor_sync(~0u, sent, step);
        }
        if (!half) sums[0] += __shfl_xor_sync(~0u, sums[0], step);
    }
    __shared__ float partial[GROUPS][WARPS][ROWS];
    if (lane % (32 / ROWS) == 0) partial[threadIdx.y][threadIdx.x / 32][lane / (32 / ROWS)] = sums[0];
    __syncthreads();
    if (threadIdx.x < ROWS) {
        float total = 0;
        #pragma unroll
        for (int w = 0; w < WARPS; ++w) total += partial[threadIdx.y][w][threadIdx.x];
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(c[row + threadIdx.x]) : "f"(0.25f * total));
    }
}
"""


def custom_kernel(data):
    a, b, sfa, sfb, _, _, c = data
    m, k, l = a.shape[0], 2 * a.shape[1], a.shape[2]
    knobs = warpkit.choose(KNOBS, TUNED, (m, k, l))
    # Whole warps, as few as cover a row in the same number of steps.
    warps = -(-k // 1024)
    steps = -(-warps * 32 // knobs["threads"])
    threads = 32 * -(-warps // steps)
    rows, groups = knobs["rows"], min(knobs["groups"], 512 // knobs["threads"])
    launch = warpkit.cuda(SOURCE, "gemv", K=k, ROWS=rows, THREADS=threads, GROUPS=groups, HINT=knobs["hint"])
    launch((m // (rows * groups), l), (threads, groups), a, b, sfa, sfb, c, m)
    return c
