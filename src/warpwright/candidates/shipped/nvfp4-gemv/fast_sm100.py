"""NVFP4 GEMV with Blackwell's FP4 conversion. Model-written; not tuned, and it has not run on a Blackwell card.

`cvt` turns a byte into two fp16 values, and a block of 16 is summed in fp16, which is exact: each half holds a multiple
of 1/4 up to 288. A mixed-precision FMA scales it into fp32. A thread decodes 32 columns of b once for several rows.
On other GPUs those two instructions are replaced by equivalents, so that the rest can be checked there.
"""

import warpkit

KNOBS = {"rows": [4, 2, 8], "warps": [4, 1, 2, 8], "depth": [2, 1, 4]}
TUNED = {}

SOURCE = r"""
constexpr int PIECES = SIZE_K / 32, THREADS = 32 * WARPS;  // 16-byte pieces in a row

__device__ __forceinline__ unsigned times_plus(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
}

__device__ __forceinline__ unsigned two_scales(unsigned short pair) {
    unsigned both;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(pair));
    return both;
}

// Eight codes as four pairs of fp16.
__device__ __forceinline__ void decode(unsigned word, unsigned* pairs) {
#if __CUDA_ARCH__ >= 1000
    asm("{.reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4; cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b;"
        " cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d;}"
        : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(word));
#else
    #pragma unroll
    for (int i = 0; i < 4; ++i) {  // with its sign at bit 15 and the rest at bit 9, a code is 2^-14 of its value
        const unsigned codes = (word >> 8 * i & 0xff) * 0x1001;
        pairs[i] = times_plus((codes & 0x80008) << 12 | (codes & 0x70007) << 9, 0x74007400, 0);
    }
#endif
}

// Adds both fp16 halves of `pair`, times the fp16 `scale`.
__device__ __forceinline__ void add_scaled(float& sum, unsigned pair, unsigned short scale) {
#if __CUDA_ARCH__ >= 1000
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; fma.rn.f32.f16 %0, a, %2, %0; fma.rn.f32.f16 %0, b, %2, %0;}"
        : "+f"(sum) : "r"(pair), "h"(scale));
#else
    asm("{.reg .b16 a, b; .reg .f32 x, y, s; mov.b32 {a, b}, %1; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
        " cvt.f32.f16 s, %2; fma.rn.f32 %0, x, s, %0; fma.rn.f32 %0, y, s, %0;}" : "+f"(sum) : "r"(pair), "h"(scale));
#endif
}

struct Piece {
    uint4 codes;
    unsigned short scales;

    __device__ void unpack(unsigned (&pairs)[16]) const {
        decode(codes.x, pairs), decode(codes.y, pairs + 4), decode(codes.z, pairs + 8), decode(codes.w, pairs + 12);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
gemv(const uint4* a, const uint4* b, const unsigned short* sfa, const unsigned short* sfb, unsigned short* c) {
    __shared__ float partial[WARPS][ROWS];
    const size_t top = ((size_t)blockIdx.y * gridDim.x + blockIdx.x) * ROWS, in_b = (size_t)blockIdx.y * 128 * PIECES;
    a += top * PIECES, sfa += top * PIECES, b += in_b, sfb += in_b;

    float sums[ROWS] = {};
    #pragma unroll 1
    for (int start = 0; start < PIECES; start += DEPTH * THREADS) {
        Piece vector[DEPTH] = {}, matrix[DEPTH][ROWS] = {};
        #pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const int at = start + i * THREADS + threadIdx.x;
            if (PIECES % (DEPTH * THREADS) && at >= PIECES) continue;
            vector[i] = {__ldca(b + at), __ldca(sfb + at)};
            #pragma unroll
            for (int r = 0; r < ROWS; ++r) matrix[i][r] = {__ldcs(a + at + r * PIECES), __ldcs(sfa + at + r * PIECES)};
        }
        __syncthreads();  // or the compiler starts each load only just before its use
        #pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            unsigned x[16], w[16];
            vector[i].unpack(x);
            #pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                matrix[i][r].unpack(w);
                unsigned blocks[2] = {};
                #pragma unroll
                for (int j = 0; j < 16; ++j) blocks[j / 8] = times_plus(w[j], x[j], blocks[j / 8]);
                // Exact too: the problem keeps this product below 7, and it is a multiple of 2^-18 with 8 bits.
                const unsigned scales = times_plus(two_scales(matrix[i][r].scales), two_scales(vector[i].scales), 0);
                add_scaled(sums[r], blocks[0], scales), add_scaled(sums[r], blocks[1], scales >> 16);
            }
        }
    }
    #pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        #pragma unroll
        for (int step = 16; step; step /= 2) sums[r] += __shfl_xor_sync(~0u, sums[r], step);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][r] = sums[r];
    }
    __syncthreads();
    if (threadIdx.x < ROWS) {
        float total = 0;
        #pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) total += partial[warp][threadIdx.x];
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(c[top + threadIdx.x]) : "f"(total));
    }
}
"""


def custom_kernel(data):
    a, b, sfa, sfb, _, _, c = data
    m, k, l = a.shape[0], 2 * a.shape[1], a.shape[2]
    knobs = warpkit.choose(KNOBS, TUNED, (m, k, l))
    rows, depth = knobs["rows"], knobs["depth"]
    warps = min(knobs["warps"], -(-k // (1024 * depth)))
    launch = warpkit.cuda(SOURCE, "gemv", SIZE_K=k, ROWS=rows, WARPS=warps, DEPTH=depth)
    launch((m // rows, l), 32 * warps, a, b, sfa, sfb, c)
    return c
