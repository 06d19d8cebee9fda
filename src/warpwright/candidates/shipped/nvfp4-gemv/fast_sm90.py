"""NVFP4 GEMV with register reuse of b. Model-written in a search from the plain starter, and tuned on an H100.

A warp takes NUM_ROWS rows and 512-byte runs of K; a block's warps split K. Each lane decodes its
32 elements of b to int8 once for all its rows. A is looked up by prmt (positive and negative parts
apart) and summed exactly by dp4a on top of a float bias, so one subtraction yields the fp32 group
sum. Rows are reduced by a transposing shuffle. Two rows and one step a warp leave the least work
after the last byte arrives; with more steps, loads are double buffered in registers.
"""

import torch
import warpkit

KNOBS = {
    "rows": [2, 4, 8],  # to a warp
    "steps": [1, 2, 4],  # of 512 bytes, that a warp takes at most from each row
    "warps": [4, 2, 8],  # wanted in a block
    "wide": [1, 0],  # L2 fetches 256 bytes at a time
    "slack": [16, 0],  # registers beyond the budget
}
TUNED = {
    (7168, 16384, 1): {"rows": 2, "steps": 1, "warps": 4, "wide": 1, "slack": 0},
}

SOURCE = r"""
#include <cuda_fp16.h>

constexpr int UNITS = SIZE_K / 32;              // 16-byte units in a row
constexpr int BLOCK_ROWS = NUM_ROWS * ROW_WARPS;
constexpr bool RAGGED = (UNITS % 32) != 0;

#if WIDE_FETCH
#define FETCH ".L2::256B"
#else
#define FETCH ""
#endif

__device__ __forceinline__ uint4 load_a(const uint4* p) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate" FETCH ".v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
    return v;
}

__device__ __forceinline__ unsigned short load_sa(const unsigned short* p) {
    unsigned short v;
    asm volatile("ld.global.nc" FETCH ".u16 %0, [%1];" : "=h"(v) : "l"(p));
    return v;
}

__device__ __forceinline__ uint4 load_b(const uint4* p) {
    uint4 v;
    asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
    return v;
}

__device__ __forceinline__ unsigned short load_sb(const unsigned short* p) {
    unsigned short v;
    asm volatile("ld.global.nc.u16 %0, [%1];" : "=h"(v) : "l"(p));
    return v;
}

// Twice the value of each of the four low nibbles, or 0 where the nibble is negative.
__device__ __forceinline__ int look(unsigned s) {
    unsigned d;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(0x03020100u), "r"(0x0C080604u), "r"(s));
    return (int)d;
}

// w >> 16 without the logic pipe, which is the busiest: the low half times 0 plus the high half times 1.
__device__ __forceinline__ unsigned upper(unsigned w) {
    asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(w) : "r"(w), "r"(0x100u), "r"(0u));
    return w;
}

__device__ __forceinline__ void decode_b(unsigned w, int& lo, int& hi) {
    const unsigned x = w ^ 0x88888888u;
    lo = (int)(((unsigned)look(w) + 0x80808080u - (unsigned)look(x)) ^ 0x80808080u);
    hi = (int)(((unsigned)look(upper(w)) + 0x80808080u - (unsigned)look(upper(x))) ^ 0x80808080u);
}

// Four times the dot product of 16 elements.
__device__ __forceinline__ float dot16(unsigned w0, unsigned w1, int b0, int b1, int b2, int b3) {
    const unsigned x0 = w0 ^ 0x88888888u, x1 = w1 ^ 0x88888888u;
    int p = 0x4B400000, n = 0x4B400000;
    p = __dp4a(look(w0), b0, p);
    n = __dp4a(look(x0), b0, n);
    p = __dp4a(look(upper(w0)), b1, p);
    n = __dp4a(look(upper(x0)), b1, n);
    p = __dp4a(look(w1), b2, p);
    n = __dp4a(look(x1), b2, n);
    p = __dp4a(look(w1 >> 16), b3, p);
    n = __dp4a(look(upper(x1)), b3, n);
    return __int_as_float(p) - __int_as_float(n);
}

__device__ __forceinline__ __half2 two_scales(unsigned short s) {
    unsigned d;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(d) : "h"(s));
    return *reinterpret_cast<__half2*>(&d);
}

struct Tile {
    uint4 a[NUM_ROWS];
    uint4 b;
    unsigned short sa[NUM_ROWS];
    unsigned short sb;
};

__device__ __forceinline__ void fetch(Tile& t, const uint4* pa, const unsigned short* psa,
                                      const uint4* pb, const unsigned short* psb,
                                      int first, int step) {
    int off = step * K_WARPS * 32;
    bool inside = true;
    if (RAGGED) {
        inside = first + off < UNITS;
        if (!inside) off = UNITS - 1 - first;
    }
    t.b = load_b(pb + off);
    t.sb = load_sb(psb + off);
#pragma unroll
    for (int r = 0; r < NUM_ROWS; ++r) {
        t.a[r] = load_a(pa + off + r * UNITS);
        t.sa[r] = load_sa(psa + off + r * UNITS);
    }
    if (RAGGED && !inside) t.sb = 0;
}

__device__ __forceinline__ void consume(const Tile& t, float (&acc)[NUM_ROWS]) {
    int b0, b1, b2, b3, b4, b5, b6, b7;
    decode_b(t.b.x, b0, b1);
    decode_b(t.b.y, b2, b3);
    decode_b(t.b.z, b4, b5);
    decode_b(t.b.w, b6, b7);
    const __half2 sb = two_scales(t.sb);
#pragma unroll
    for (int r = 0; r < NUM_ROWS; ++r) {
        const float d0 = dot16(t.a[r].x, t.a[r].y, b0, b1, b2, b3);
        const float d1 = dot16(t.a[r].z, t.a[r].w, b4, b5, b6, b7);
        const float2 s = __half22float2(__hmul2(two_scales(t.sa[r]), sb));   // exact
        acc[r] = fmaf(d1, s.y, fmaf(d0, s.x, acc[r]));
    }
}

extern "C" __global__ void __launch_bounds__(K_WARPS * ROW_WARPS * 32, MIN_BLOCKS)
gemv(const uint4* __restrict__ a, const uint4* __restrict__ b,
     const unsigned short* __restrict__ sfa, const unsigned short* __restrict__ sfb,
     __half* __restrict__ c) {
    const unsigned lane = threadIdx.x & 31u;
    const unsigned warp = threadIdx.x >> 5;
    const unsigned kw = ROW_WARPS == 1 ? warp : warp % K_WARPS;
    const unsigned rw = ROW_WARPS == 1 ? 0u : warp / K_WARPS;
    const unsigned block_row = blockIdx.x * BLOCK_ROWS;
    const unsigned row = block_row + rw * NUM_ROWS;
    const unsigned batch = SIZE_L == 1 ? 0u : blockIdx.x / (SIZE_M / BLOCK_ROWS);
    const unsigned first = kw * 32 + lane;
    const unsigned ia = row * UNITS + first;
    const unsigned ib = batch * (128 * UNITS) + first;
    const uint4* pa = a + ia;
    const unsigned short* psa = sfa + ia;
    const uint4* pb = b + ib;
    const unsigned short* psb = sfb + ib;

    Tile tiles[2];
    fetch(tiles[0], pa, psa, pb, psb, (int)first, 0);

    float acc[NUM_ROWS];
#pragma unroll
    for (int r = 0; r < NUM_ROWS; ++r) acc[r] = 0.0f;

#pragma unroll
    for (int step = 0; step < NUM_STEPS; ++step) {
        if (step + 1 < NUM_STEPS)
            fetch(tiles[(step + 1) & 1], pa, psa, pb, psb, (int)first, step + 1);
        consume(tiles[step & 1], acc);
    }

    // Transposing reduction: each lane ends with the sum of row lane / (32 / NUM_ROWS).
#pragma unroll
    for (int s = 0; s < 5; ++s) {
        const int off = 16 >> s;
        const int h = NUM_ROWS >> (s + 1);
        if (h >= 1) {
            const bool up = (lane & off) != 0;
#pragma unroll
            for (int i = 0; i < NUM_ROWS / 2; ++i) {
                if (i < h) {
                    const float low = acc[i], high = acc[i + h];
                    const float send = up ? low : high;
                    const float keep = up ? high : low;
                    acc[i] = keep + __shfl_xor_sync(0xffffffffu, send, off);
                }
            }
        } else {
            acc[0] += __shfl_xor_sync(0xffffffffu, acc[0], off);
        }
    }
    constexpr unsigned GROUP = 32 / NUM_ROWS;
    const unsigned mine = lane / GROUP;
    const bool leader = lane % GROUP == 0;

#if K_WARPS == 1
    if (leader) c[row + mine] = __float2half_rn(acc[0] * 0.25f);
#else
    __shared__ float part[K_WARPS][BLOCK_ROWS];
    if (leader) part[kw][rw * NUM_ROWS + mine] = acc[0];
    __syncthreads();
    if (threadIdx.x < BLOCK_ROWS) {
        float sum = part[0][threadIdx.x];
#pragma unroll
        for (int w = 1; w < K_WARPS; ++w) sum += part[w][threadIdx.x];
        c[block_row + threadIdx.x] = __float2half_rn(sum * 0.25f);
    }
#endif
}
"""

# Register budget by (rows, double buffered).
BUDGET = {
    (2, False): 40,
    (2, True): 56,
    (4, False): 48,
    (4, True): 72,
    (8, False): 64,
    (8, True): 128,
}


def custom_kernel(data):
    a, b, sfa, sfb = (tensor.view(torch.uint8) for tensor in data[:4])
    c = data[6]
    m, s, l = sfa.shape
    k = 16 * s
    knobs = warpkit.choose(KNOBS, TUNED, (m, k, l))
    rows = knobs["rows"]

    chunks = -(-k // 1024)
    steps = max(d for d in range(1, knobs["steps"] + 1) if chunks % d == 0)
    while chunks % steps or chunks // steps > 16:
        steps += 1
    k_warps = chunks // steps
    row_warps = 1
    while 2 * row_warps * k_warps <= knobs["warps"]:
        row_warps *= 2
    threads = 32 * k_warps * row_warps

    regs = BUDGET[(rows, steps > 1)] + knobs["slack"]
    warps_per_sm = min(64, 4 * (16384 // (32 * regs)))
    min_blocks = max(1, min(32, warps_per_sm // (k_warps * row_warps)))

    launch = warpkit.cuda(
        SOURCE,
        "gemv",
        SIZE_M=m,
        SIZE_K=k,
        SIZE_L=l,
        NUM_ROWS=rows,
        NUM_STEPS=steps,
        K_WARPS=k_warps,
        ROW_WARPS=row_warps,
        MIN_BLOCKS=min_blocks,
        WIDE_FETCH=knobs["wide"],
    )
    launch(m * l // (rows * row_warps), threads, a, b, sfa, sfb, c)
    return c
