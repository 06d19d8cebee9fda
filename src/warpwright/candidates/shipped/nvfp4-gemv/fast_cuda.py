"""NVFP4 GEMV on the integer units. Model-written, and tuned on an H100.

Twice an E2M1 value is an integer, so `prmt` looks four of them up in two registers and `dp4a` multiplies them. A thread
decodes 32 columns of b once and keeps them while its block walks down the rows. Each register that has been used is
reloaded at once from a later row, so that the same number of bytes is always in flight.
"""

import torch
import warpkit

KNOBS = {"rows": [4, 2], "threads": [512, 128, 256], "resident": [512, 768, 1024], "waves": [1, 2, 4]}
TUNED = {
    (7168, 16384, 1): {"rows": 4, "threads": 512, "resident": 512, "waves": 1},
    (4096, 7168, 8): {"rows": 4, "threads": 128, "resident": 1024, "waves": 2},
    (7168, 2048, 4): {"rows": 2, "threads": 128, "resident": 1024, "waves": 1},
}

SOURCE = r"""
constexpr int PIECES = K / 32;  // 16-byte pieces in a row
constexpr int BIAS = 0x4b400000;  // 1.5 * 2^23 as a float: adding a small integer to these bits adds it to the float

__device__ __forceinline__ int lookup(unsigned codes) {
    // A selector with its top bit set copies the sign of the chosen byte, which is 0: negative codes give 0.
    int bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(0x03020100), "r"(0x0c080604), "r"(codes));
    return bytes;
}

__device__ __forceinline__ float2 two_scales(unsigned short pair) {
#if __CUDA_ARCH__ < 890  // moved into an fp32, whose exponent bias is 120 more, a scale keeps its meaning
    return {__int_as_float((pair & 0x7f) << 20) * 0x1p120f, __int_as_float((pair & 0x7f00) << 12) * 0x1p120f};
#else
    float2 scales;
    asm("{.reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both;"
        " cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}" : "=f"(scales.x), "=f"(scales.y) : "h"(pair));
    return scales;
#endif
}

__device__ __forceinline__ uint4 load_once(const uint4* from) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    return v;
}

// 32 columns of b as signed bytes, and negated for the negative codes of a.
struct Vector {
    int plus[8], minus[8];
    float scale[2], offset[2];

    __device__ Vector(uint4 packed, unsigned short pair) {
        const unsigned words[4] = {packed.x, packed.y, packed.z, packed.w};
        #pragma unroll
        for (int i = 0; i < 8; ++i) {
            const unsigned codes = words[i / 2] >> i % 2 * 16, up = lookup(codes), down = lookup(codes ^ 0x8888);
            plus[i] = (0x80808080u + up - down) ^ 0x80808080u;  // the bias stops borrows between bytes
            minus[i] = (0x80808080u + down - up) ^ 0x80808080u;
        }
        const float2 both = two_scales(pair);
        scale[0] = 0.25f * both.x, offset[0] = -__int_as_float(BIAS) * scale[0];
        scale[1] = 0.25f * both.y, offset[1] = -__int_as_float(BIAS) * scale[1];
    }

    __device__ float dot(uint4 packed, unsigned short pair) const {
        const unsigned words[4] = {packed.x, packed.y, packed.z, packed.w};
        int sums[2] = {BIAS, BIAS};
        #pragma unroll
        for (int i = 0; i < 8; ++i) {
            const unsigned codes = words[i / 2] >> i % 2 * 16;
            sums[i / 4] = __dp4a(lookup(codes), plus[i], __dp4a(lookup(codes ^ 0x8888), minus[i], sums[i / 4]));
        }
        const float2 both = two_scales(pair);
        return fmaf(__int_as_float(sums[0]), scale[0], offset[0]) * both.x
             + fmaf(__int_as_float(sums[1]), scale[1], offset[1]) * both.y;
    }
};

// Sums each row over the warp. An exchange halves the rows that a lane holds, which saves most of the shuffles.
__device__ __forceinline__ float warp_sums(float (&sums)[ROWS]) {
    #pragma unroll
    for (int step = 16, half = ROWS / 2; step; step /= 2, half /= 2) {
        const bool upper = threadIdx.x & step;
        #pragma unroll
        for (int r = 0; r < half; ++r) {
            const float kept = upper ? sums[r + half] : sums[r], sent = upper ? sums[r] : sums[r + half];
            sums[r] = kept + __shfl_xor_sync(~0u, sent, step);
        }
        if (!half) sums[0] += __shfl_xor_sync(~0u, sums[0], step);
    }
    return sums[0];  // of row lane / (32 / ROWS)
}

// A tile is ROWS rows. The block takes every gridDim.x-th one, and deals them out to GROUPS groups of WARPS warps.
extern "C" __global__ void __launch_bounds__(32 * WARPS * GROUPS, BLOCKS)
gemv(const uint4* a, const uint4* b, const unsigned short* sfa, const unsigned short* sfb, unsigned short* c, int m) {
    __shared__ float partial[WARPS][TILES * ROWS];
    const int tiles = (m / ROWS - blockIdx.x + gridDim.x - 1) / gridDim.x;
    const size_t first = (size_t)blockIdx.y * m + blockIdx.x * ROWS, stride = (size_t)gridDim.x * ROWS * PIECES;
    const int group = threadIdx.x / (32 * WARPS), place = threadIdx.x % (32 * WARPS);

    #pragma unroll 1
    for (int start = 0; start < PIECES; start += 32 * WARPS) {  // once, unless K is over 16384
        const int piece = min(start + place, PIECES - 1);
        const size_t in_b = (size_t)blockIdx.y * 128 * PIECES + piece;
        const uint4 packed = __ldca(b + in_b);
        const unsigned short pair = start + place < PIECES ? __ldca(sfb + in_b) : 0;
        const size_t in_a = first * PIECES + group * stride + piece;
        const uint4* next_codes = a + in_a;
        const unsigned short* next_scales = sfa + in_a;
        uint4 codes[ROWS];
        unsigned short scales[ROWS];
        auto load = [&](int r) {
            codes[r] = load_once(next_codes + r * PIECES);
            scales[r] = __ldcs(next_scales + r * PIECES);
        };
        if (group < tiles) {
            #pragma unroll
            for (int r = 0; r < ROWS; ++r) load(r);
        }
        __syncwarp();  // or the compiler starts each load only just before its use
        const Vector vector(packed, pair);
        for (int tile = group; tile < tiles; tile += GROUPS) {
            next_codes += GROUPS * stride, next_scales += GROUPS * stride;
            float sums[ROWS];
            #pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                sums[r] = vector.dot(codes[r], scales[r]);
                if (tile + GROUPS < tiles) load(r);
            }
            const float sum = warp_sums(sums);
            float& total = partial[place / 32][tile * ROWS + place % 32 / (32 / ROWS)];
            if (place % (32 / ROWS) == 0) total = start ? total + sum : sum;
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tiles * ROWS; i += blockDim.x) {
        float total = 0;
        #pragma unroll
        for (int w = 0; w < WARPS; ++w) total += partial[w][i];
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(c[first + (size_t)(i / ROWS) * gridDim.x * ROWS + i % ROWS]) : "f"(total));
    }
}
"""
MULTIPROCESSORS = torch.cuda.get_device_properties(0).multi_processor_count
MOST_ROWS = 512  # to a block, whose partial sums must fit in shared memory


def custom_kernel(data):
    a, b, sfa, sfb, _, _, c = data
    m, k, l = a.shape[0], 2 * a.shape[1], a.shape[2]
    knobs = warpkit.choose(KNOBS, TUNED, (m, k, l))
    rows, warps = knobs["rows"], min(16, -(-k // 1024))
    groups = max(1, knobs["threads"] // 32 // warps)
    blocks = max(1, knobs["resident"] // (32 * warps * groups))
    grid = min(m // rows, max(MULTIPROCESSORS * blocks * knobs["waves"] // l, -(-m // MOST_ROWS)))
    sizes = {"K": k, "ROWS": rows, "WARPS": warps, "GROUPS": groups, "BLOCKS": blocks, "TILES": -(-m // rows // grid)}
    warpkit.cuda(SOURCE, "gemv", **sizes)((grid, l), 32 * warps * groups, a, b, sfa, sfb, c, m)
    return c
