"""GPU MODE's TriMul in three passes over memory. Model-written, all but mul in a search, and tuned on an H100.

prep  The weights become fp16, in wgmma's swizzle.
proj  One warpgroup loads and normalises the next 128 positions while two multiply the current ones, held in registers,
      by all five projections. Left and right are stored channel first in fp16, and the output gate in 8 bits.
mul   Left times right, for each channel. cuBLAS is as fast, but takes 100 us to launch, which only a large N hides.
fin   The second norm, the gate and the output projection, while the next tile is being copied in.

Sizes that these kernels do not take go through PyTorch.
"""

import ctypes
import functools

import torch
import torch.nn.functional as F
import warpkit

KNOBS = {
    "prefetch": [2, 0, 4],  # batches of x that proj asks L2 for ahead of its loads
    "group": [4, 2, 1],  # warpgroups that share a tile in fin
    "hint": [0, 1, 3],  # what is used once leaves L2 first: 1 in proj, 2 in fin
    "pad": [640, 0],  # elements between two channels' matrices
}
TUNED = {}

COMMON = r"""
typedef unsigned int u32;
typedef unsigned long long u64;
#define DEV __device__ __forceinline__
#define TOTAL_POS (SIZE_B * SIZE_NN)

DEV u32 pack2(float lo, float hi) {
    u32 r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}
DEV void unpack2(u32 v, float& lo, float& hi) {
    asm("{\n.reg .b16 l, h;\nmov.b32 {l, h}, %2;\ncvt.f32.f16 %0, l;\ncvt.f32.f16 %1, h;\n}"
        : "=f"(lo), "=f"(hi) : "r"(v));
}
DEV float tanh_fast(float x) {
    float r;
    asm("tanh.approx.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}
DEV float rsqrt_fast(float x) {
    float r;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}
DEV u32 shared_address(const void* p) {
    u32 r;
    asm("{\n.reg .u64 t;\ncvta.to.shared.u64 t, %1;\ncvt.u32.u64 %0, t;\n}" : "=r"(r) : "l"(p));
    return r;
}
DEV void mb_init(u32 bar, u32 n) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(bar), "r"(n) : "memory");
}
DEV void mb_init_fence() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
}
DEV void mb_arrive(u32 bar) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(bar) : "memory");
}
DEV void mb_wait(u32 bar, u32 parity) {
    u32 ok;
    do {
        asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                     : "=r"(ok) : "r"(bar), "r"(parity) : "memory");
    } while (!ok);
    __syncwarp();
}
DEV void mb_expect(u32 bar, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(bytes) : "memory");
}
DEV void bulk_load(u32 dst, const void* src, u32 bytes, u32 bar) {
    mb_expect(bar, bytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(dst), "l"(src), "r"(bytes), "r"(bar) : "memory");
}
DEV void named_sync(int id, int n) {
    asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(n) : "memory");
}
DEV uint4 lds128(u32 a) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(a) : "memory");
    return v;
}
DEV float lds_float(u32 a) {
    float v;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(a) : "memory");
    return v;
}
DEV void stg128(void* p, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" :: "l"(p), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
DEV void stg128_cs(void* p, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" :: "l"(p), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
DEV void wgmma64(float (&d)[32], u32 a0, u32 a1, u32 a2, u32 a3, u64 desc) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
        "{%32,%33,%34,%35}, %36, p, 1, 1, 0;\n}"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
          "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
          "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
          "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(desc), "r"(1));
}
// d = A (64 x 16*STEPS, registers) times one 64-column weight chunk (8 KiB blocks, 128-byte swizzle)
template <int STEPS>
DEV void mma_chunk(float (&d)[32], u32 (&a)[STEPS * 4], u32 waddr) {
    const u32 lo = ((waddr & 0x3FFFFu) >> 4) | 0x10000u;
#pragma unroll
    for (int i = 0; i < 32; i++) {
        d[i] = 0.f;
        asm volatile("" : "+f"(d[i]) :: "memory");
    }
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < STEPS; k++) {
        const u64 desc = 0x4000004000000000ull | (u64)(lo + (u32)((k >> 2) * 512 + (k & 3) * 2));
        wgmma64(d, a[4 * k], a[4 * k + 1], a[4 * k + 2], a[4 * k + 3], desc);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 32; i++) asm volatile("" : "+f"(d[i]) :: "memory");
}
"""

PREP = r"""
// A thread converts 8 weights. Chunks 0 to 7 hold 32 channels of a projection and the same 32 of its gate, 8 and 9 the
// output gate, and the rest to_out, in an order that gives each lane 4 neighbouring outputs. Gates are halved, because
// p * sigmoid(g) = p / 2 * (1 + tanh(g / 2)). Projections are divided by 4 more, so that their products fit fp16.
extern "C" __global__ void __launch_bounds__(128) prep(
    const float* __restrict__ lp, const float* __restrict__ rp, const float* __restrict__ lg,
    const float* __restrict__ rg, const float* __restrict__ og, const float* __restrict__ wo,
    unsigned char* __restrict__ dst) {
    const int u = blockIdx.x * 128 + threadIdx.x;
    if (u >= 96 * SIZE_D) return;
    const float* src;
    float scale;
    int off, n, ku;
    if (u < 80 * SIZE_D) {
        const int row = u / (SIZE_D / 8);
        ku = u % (SIZE_D / 8);
        const int c = row >> 6;
        n = row & 63;
        int ch;
        if (c < 8) {
            ch = (c & 3) * 32 + (n & 31);
            src = n < 32 ? (c < 4 ? lp : rp) : (c < 4 ? lg : rg);
            scale = n < 32 ? 0.125f : 0.5f;
        } else {
            ch = (c - 8) * 64 + n;
            src = og;
            scale = 0.5f;
        }
        src += ch * SIZE_D + ku * 8;
        off = c * SIZE_D * 128;
    } else {
        const int v = u - 80 * SIZE_D;
        const int row = v >> 4;
        ku = v & 15;
        const int c = row >> 6;
        n = row & 63;
        const int col = c * 64 + 16 * (n >> 4) + 4 * ((n >> 1) & 3) + 2 * ((n >> 3) & 1) + (n & 1);
        src = wo + col * 128 + ku * 8;
        scale = 1.f;
        off = 1280 * SIZE_D + c * 16384;
    }
    off += (ku >> 3) * 8192 + n * 128 + (((ku & 7) ^ (n & 7)) << 4);
    const float4 p = ((const float4*)src)[0];
    const float4 q = ((const float4*)src)[1];
    uint4 o;
    o.x = pack2(p.x * scale, p.y * scale);
    o.y = pack2(p.z * scale, p.w * scale);
    o.z = pack2(q.x * scale, q.y * scale);
    o.w = pack2(q.z * scale, q.w * scale);
    *(uint4*)(dst + off) = o;
}
"""

PROJ = r"""
constexpr int NV = SIZE_D / 128;
constexpr int RB = (SIZE_D == 128) ? 8 : 4;      // rows a warp loads at once
constexpr int NB = 32 / RB;                      // batches a tile
constexpr int KS = SIZE_D / 16;
constexpr bool RING = SIZE_D != 128;
constexpr int NSLOT = RING ? 2 : 10;
constexpr int CHB = SIZE_D * 128;                // bytes of a weight chunk
constexpr int XS = SIZE_D * 2 + 16;              // row pitch; the padding carries the mask
constexpr int OFF_ST = NSLOT * CHB;
constexpr int OFF_X = OFF_ST + 16384;
constexpr int OFF_BAR = OFF_X + 128 * XS;
constexpr int NTILES = TOTAL_POS / 128;

DEV const float* batch_ptr(const float* x, int s, int w) {
    const u32 us = (u32)s;
    const u32 row = (blockIdx.x + (us / NB) * gridDim.x) * 128 + (us % NB) * (4 * RB) + w * RB;
    return x + (u64)row * SIZE_D;
}
DEV void load_batch(float4 (&v)[RB * NV], const float* p, u64 pol) {
#pragma unroll
    for (int i = 0; i < RB * NV; i++) {
#if (CACHE_HINT & 1)
        asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.f32 {%0,%1,%2,%3}, [%4], %5;"
                     : "=f"(v[i].x), "=f"(v[i].y), "=f"(v[i].z), "=f"(v[i].w) : "l"(p + i * 128), "l"(pol));
#else
        asm volatile("ld.global.nc.L1::no_allocate.v4.f32 {%0,%1,%2,%3}, [%4];"
                     : "=f"(v[i].x), "=f"(v[i].y), "=f"(v[i].z), "=f"(v[i].w) : "l"(p + i * 128));
#endif
    }
}
DEV void prefetch_batch(const float* x, int s, int total, int w, int lane) {
#if PREFETCH_DIST > 0
    if (lane == 0 && s < total) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                     :: "l"(batch_ptr(x, s, w)), "r"(RB * SIZE_D * 4) : "memory");
    }
    __syncwarp();
#endif
}
// Normalises RB rows into shared memory. Half of the lanes add up the values, and the others (hi) their squares.
DEV void norm_batch(float4 (&v)[RB * NV], float4 (&ga)[NV], float4 (&be)[NV], u32 dst, bool hi) {
    float s[RB], o[RB];
#pragma unroll
    for (int r = 0; r < RB; r++) {
        float sum = 0.f, sq = 0.f;
#pragma unroll
        for (int i = 0; i < NV; i++) {
            const float4 t = v[r * NV + i];
            const float part = (t.x + t.y) + (t.z + t.w);
            sum = (i == 0) ? part : sum + part;
            sq = fmaf(t.x, t.x, sq);
            sq = fmaf(t.y, t.y, sq);
            sq = fmaf(t.z, t.z, sq);
            sq = fmaf(t.w, t.w, sq);
        }
        s[r] = hi ? sq : sum;
        o[r] = hi ? sum : sq;
    }
#pragma unroll
    for (int r = 0; r < RB; r++) s[r] += __shfl_xor_sync(0xffffffffu, o[r], 16);
#pragma unroll
    for (int m = 8; m > 0; m >>= 1) {
#pragma unroll
        for (int r = 0; r < RB; r++) s[r] += __shfl_xor_sync(0xffffffffu, s[r], m);
    }
#pragma unroll
    for (int r = 0; r < RB; r++) o[r] = __shfl_xor_sync(0xffffffffu, s[r], 16);
#pragma unroll
    for (int r = 0; r < RB; r++) {
        const float mean = (hi ? o[r] : s[r]) * (1.f / SIZE_D);
        const float ex2 = (hi ? s[r] : o[r]) * (1.f / SIZE_D);
        const float rs = rsqrt_fast(fmaxf(ex2 - mean * mean, 0.f) + 1e-5f);
        s[r] = rs;
        o[r] = -mean * rs;
    }
#pragma unroll
    for (int r = 0; r < RB; r++) {
#pragma unroll
        for (int i = 0; i < NV; i++) {
            const float4 t = v[r * NV + i];
            const u32 p0 = pack2(fmaf(fmaf(t.x, s[r], o[r]), ga[i].x, be[i].x),
                                 fmaf(fmaf(t.y, s[r], o[r]), ga[i].y, be[i].y));
            const u32 p1 = pack2(fmaf(fmaf(t.z, s[r], o[r]), ga[i].z, be[i].z),
                                 fmaf(fmaf(t.w, s[r], o[r]), ga[i].w, be[i].w));
            asm volatile("st.shared.v2.u32 [%0], {%1,%2};"
                         :: "r"(dst + r * XS + i * 256), "r"(p0), "r"(p1) : "memory");
        }
    }
}
// round(254 * sigmoid) in the low byte; g is half the logit
DEV u32 gate_byte(float g) { return __float_as_uint(fmaf(tanh_fast(g), 127.f, 8388735.f)); }

extern "C" __global__ void __launch_bounds__(384, 1) proj(
    const float* __restrict__ x, const unsigned char* __restrict__ mask,
    const float* __restrict__ gam, const float* __restrict__ bet,
    const unsigned char* __restrict__ wts, unsigned short* __restrict__ lr, uint4* __restrict__ gate) {
    extern __shared__ __align__(16) unsigned char smem_raw[];
    const u32 sb = (shared_address(smem_raw) + 1023u) & ~1023u;
    const u32 wfull = sb + OFF_BAR, xfull = wfull + 80, xempty = wfull + 88, counters = wfull + 96;
    const int tid = threadIdx.x, lane = tid & 31, tw = tid & 127, w = tw >> 5;
    const int wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
    const int ntl = (NTILES - (int)blockIdx.x + (int)gridDim.x - 1) / (int)gridDim.x;

    if (tid == 0) {
#pragma unroll
        for (int i = 0; i < NSLOT; i++) mb_init(wfull + 8 * i, 1);
        mb_init(xfull, 128);
        mb_init(xempty, 256);
        asm volatile("st.shared.v2.u32 [%0], {%1,%2};" :: "r"(counters), "r"(0), "r"(0) : "memory");
        mb_init_fence();
    }
    __syncthreads();

    if (wg == 2) {
        // ---------------- producer: load and normalise ----------------
        u64 pol = 0;
#if (CACHE_HINT & 1)
        asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(pol));
#endif
        const int total = ntl * NB;
        float4 va[RB * NV], vb[RB * NV], ga[NV], be[NV];
#pragma unroll
        for (int i = 0; i < NV; i++) {
            ga[i] = ((const float4*)gam)[i * 32 + lane];
            be[i] = ((const float4*)bet)[i * 32 + lane];
        }
        load_batch(va, batch_ptr(x, 0, w) + lane * 4, pol);
        load_batch(vb, batch_ptr(x, 1, w) + lane * 4, pol);
#if PREFETCH_DIST > 0
#pragma unroll
        for (int i = 0; i < PREFETCH_DIST; i++) prefetch_batch(x, 2 + i, total, w, lane);
#endif
        const bool hi = (lane & 16) != 0;
        const u32 xdst = sb + OFF_X + w * RB * XS + lane * 8;
#pragma unroll 1
        for (int it = 0; it < ntl; it++) {
            const u64 mrow = (u64)((blockIdx.x + it * gridDim.x) * 128 + tw);
#if MASK_IS_LONG
            long long mv;
            asm volatile("ld.global.nc.s64 %0, [%1];" : "=l"(mv) : "l"(mask + mrow * 8));
#else
            float mv;
            asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(mv) : "l"(mask + mrow * 4));
#endif
            mb_wait(xempty, (it & 1) ^ 1);
#pragma unroll 1
            for (int j = 0; j < NB; j += 2) {
                const int s = it * NB + j;
                const int s2 = s + 2 < total ? s + 2 : total - 1;
                const int s3 = s + 3 < total ? s + 3 : total - 1;
                norm_batch(va, ga, be, xdst + j * (4 * RB * XS), hi);
                load_batch(va, batch_ptr(x, s2, w) + lane * 4, pol);
                prefetch_batch(x, s + 2 + PREFETCH_DIST, total, w, lane);
                norm_batch(vb, ga, be, xdst + (j + 1) * (4 * RB * XS), hi);
                load_batch(vb, batch_ptr(x, s3, w) + lane * 4, pol);
                prefetch_batch(x, s + 3 + PREFETCH_DIST, total, w, lane);
            }
            asm volatile("st.shared.f32 [%0], %1;"
                         :: "r"(sb + OFF_X + tw * XS + SIZE_D * 2), "f"((float)mv) : "memory");
            mb_arrive(xfull);
        }
    } else {
        // ---------------- consumers: multiply, gate, transpose, store ----------------
        if (tid == 0) {
#pragma unroll
            for (int i = 0; i < NSLOT; i++) bulk_load(sb + i * CHB, wts + i * CHB, CHB, wfull + 8 * i);
        }
        __syncwarp();
        const u32 stage = sb + OFF_ST + wg * 8192;
        const u32 st_w = stage + (8 * (lane >> 4) + (lane & 7)) * 128
                       + (((2 * w + ((lane >> 3) & 1)) ^ (lane & 7)) << 4);
        const u32 st_r = stage + (tw >> 3) * 128 + (((tw & 7) ^ ((tw >> 3) & 7)) << 4);
#pragma unroll 1
        for (int it = 0; it < ntl; it++) {
            const u32 pos = (blockIdx.x + it * gridDim.x) * 128 + wg * 64;
            const u32 bi = pos / SIZE_NN, pp = pos % SIZE_NN;
            unsigned short* lrp = lr + ((u64)(bi * 128 + (tw >> 3)) * SIZE_SH + pp + (tw & 7) * 8);
            const u32 xrow = sb + OFF_X + (wg * 64 + w * 16) * XS;
            const u32 xa = xrow + (lane & 15) * XS + (lane >> 4) * 16;
            u32 a[KS * 4];
            mb_wait(xfull, it & 1);
#pragma unroll
            for (int k = 0; k < KS; k++) {
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                             : "=r"(a[4 * k]), "=r"(a[4 * k + 1]), "=r"(a[4 * k + 2]), "=r"(a[4 * k + 3])
                             : "r"(xa + k * 32) : "memory");
            }
            const float m0 = lds_float(xrow + (lane >> 2) * XS + SIZE_D * 2);
            const float m1 = lds_float(xrow + ((lane >> 2) + 8) * XS + SIZE_D * 2);
            mb_arrive(xempty);
#pragma unroll 1
            for (int c = 0; c < 10; c++) {
                const int slot = RING ? (c & 1) : c;
                if (RING) {
                    mb_wait(wfull + 8 * slot, (it + (c >> 1)) & 1);
                } else if (it == 0) {
                    mb_wait(wfull + 8 * slot, 0);
                }
                float d[32];
                mma_chunk<KS>(d, a, sb + slot * CHB);
                if (RING) {
                    // the last of the eight warps to finish with a slot refills it
                    if (lane == 0) {
                        u32 old;
                        asm volatile("atom.shared.inc.u32 %0, [%1], 7;"
                                     : "=r"(old) : "r"(counters + 4 * slot) : "memory");
                        if (old == 7 && (c < 8 || it + 1 < ntl)) {
                            const int nc = c < 8 ? c + 2 : c - 8;
                            bulk_load(sb + slot * CHB, wts + nc * CHB, CHB, wfull + 8 * slot);
                        }
                    }
                    __syncwarp();
                }
                if (c < 8) {
                    const u32 buf = (c & 1) * 4096;
                    u32 r[8];
#pragma unroll
                    for (int i = 0; i < 8; i++) {
                        const float m = (i & 1) ? m1 : m0;
                        const float p0 = d[2 * i] * m, p1 = d[2 * i + 1] * m;
                        r[i] = pack2(fmaf(p0, tanh_fast(d[16 + 2 * i]), p0),
                                     fmaf(p1, tanh_fast(d[17 + 2 * i]), p1));
                    }
#pragma unroll
                    for (int q = 0; q < 2; q++) {
                        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                                     :: "r"(st_w + buf + q * 2048), "r"(r[4 * q]), "r"(r[4 * q + 1]),
                                        "r"(r[4 * q + 2]), "r"(r[4 * q + 3]) : "memory");
                    }
                    named_sync(1 + wg, 128);
                    const uint4 v0 = lds128(st_r + buf);
                    const uint4 v1 = lds128(st_r + buf + 2048);
                    unsigned short* p = lrp + (u64)((c >> 2) * (SIZE_B * 128) + (c & 3) * 32) * SIZE_SH;
                    stg128(p, v0.x, v0.y, v0.z, v0.w);
                    stg128(p + (u64)16 * SIZE_SH, v1.x, v1.y, v1.z, v1.w);
                } else {
                    u32 r[8];
#pragma unroll
                    for (int j = 0; j < 8; j++) {
                        const u32 b01 = __byte_perm(gate_byte(d[4 * j]), gate_byte(d[4 * j + 1]), 0x0040);
                        const u32 b23 = __byte_perm(gate_byte(d[4 * j + 2]), gate_byte(d[4 * j + 3]), 0x0040);
                        r[j] = __byte_perm(b01, b23, 0x5410);
                    }
                    uint4* p = gate + ((u64)pos * 8 + (c - 8) * 256 + tw);
#if (CACHE_HINT & 1)
                    stg128_cs(p, r[0], r[1], r[2], r[3]);
                    stg128_cs(p + 128, r[4], r[5], r[6], r[7]);
#else
                    stg128(p, r[0], r[1], r[2], r[3]);
                    stg128(p + 128, r[4], r[5], r[6], r[7]);
#endif
                }
            }
        }
    }
}
"""

MUL = r"""
constexpr int STAGES = 3, BOX = 8192, STAGE = 6 * BOX;  // 64 by 64 elements: two boxes of left, and four of right
constexpr int OFF_OUT = STAGES * STAGE, OFF_BAR = OFF_OUT + 8 * BOX;
constexpr u32 CHANNELS = SIZE_B * 128, ACROSS = SIZE_N / 256, TILES = ACROSS * (SIZE_N / 128);
struct alignas(64) TensorMap { char opaque[128]; };

DEV u64 descriptor(u32 address) { return 0x4000004000010000ull | (address & 0x3ffff) >> 4; }

// The last warp keeps the stages full. Each warpgroup makes 64 rows by 256 columns, which TMA stores meanwhile.
extern "C" __global__ void __launch_bounds__(288, 1) mul(const __grid_constant__ TensorMap map) {
    extern __shared__ __align__(16) unsigned char smem_raw[];
    const u32 sb = (shared_address(smem_raw) + 1023u) & ~1023u, full = sb + OFF_BAR, empty = full + 8 * STAGES;
    const u32 tid = threadIdx.x, lane = tid & 31, wg = __shfl_sync(0xffffffffu, tid >> 7, 0);
    if (tid == 0) {
#pragma unroll
        for (int i = 0; i < 2 * STAGES; i++) mb_init(full + 8 * i, i < STAGES ? 1 : 8);
        mb_init_fence();
    }
    __syncthreads();

    u32 step = 0;
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < CHANNELS * TILES; tile += gridDim.x) {
        const u32 channel = tile / TILES, top = tile % TILES / ACROSS * 128, left = tile % ACROSS * 256;
        if (wg == 2) {
#pragma unroll 1
            for (u32 k = 0; k < SIZE_N; k += 64, step++) {
                const u32 s = step % STAGES;
                mb_wait(empty + 8 * s, ~(step / STAGES) & 1);
                if (lane == 0) {
                    mb_expect(full + 8 * s, STAGE);
#pragma unroll
                    for (int i = 0; i < 6; i++) asm volatile(
                        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                        " [%0], [%1, {%2, %3, %4}], [%5];"
                        :: "r"(sb + s * STAGE + i * BOX), "l"(&map), "r"(k), "r"((i < 2 ? top : left - 128) + 64 * i),
                           "r"(channel + (i < 2 ? 0 : CHANNELS)), "r"(full + 8 * s) : "memory");
                }
            }
            continue;
        }
        float d[128] = {};
#pragma unroll 1
        for (u32 k = 0; k < SIZE_N; k += 64, step++) {
            const u32 s = step % STAGES;
            const u64 a = descriptor(sb + s * STAGE + wg * BOX), b = descriptor(sb + s * STAGE + 2 * BOX);
            mb_wait(full + 8 * s, step / STAGES & 1);
            asm volatile("wgmma.fence.sync.aligned;" : ACCUMULATORS :: "memory");
#pragma unroll
            for (int i = 0; i < 8; i += 2) asm volatile(WGMMA : ACCUMULATORS : "l"(a + i), "l"(b + i) : "memory");
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                         : ACCUMULATORS :: "memory");
            if (lane == 0) mb_arrive(empty + 8 * s);
        }
        const u32 out = sb + OFF_OUT + wg * 4 * BOX, row = out + ((tid & 96) / 2 + (lane & 15)) * 128;
        asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
        named_sync(1 + wg, 128);
#pragma unroll
        for (int j = 0; j < 16; j++) {
            const float* e = d + 8 * j;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                         :: "r"(row + j / 4 * BOX + ((j % 4 * 2 + (lane >> 4)) ^ (lane & 7)) * 16),
                            "r"(pack2(e[0], e[1])), "r"(pack2(e[2], e[3])), "r"(pack2(e[4], e[5])),
                            "r"(pack2(e[6], e[7])) : "memory");
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        named_sync(1 + wg, 128);
        if (tid % 128 == 0) {
#pragma unroll
            for (int i = 0; i < 4; i++) asm volatile(
                "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                :: "l"(&map), "r"(left + 64 * i), "r"(top + 64 * wg), "r"(channel + 2 * CHANNELS), "r"(out + i * BOX)
                : "memory");
            asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        }
    }
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
"""

FIN = r"""
constexpr int GT = 128 * GROUP_WGS;              // threads that share a tile
constexpr int TP = 64 * GROUP_WGS;               // positions in that tile
constexpr int NGRP = 4 / GROUP_WGS;
constexpr int UPR = TP / 8;
constexpr int PITCH = TP * 2 + 16;
constexpr int OFF_O = SIZE_D * 256;
constexpr int OFF_G = OFF_O + NGRP * 128 * PITCH;
constexpr int OFF_GB = OFF_G + 32768;
constexpr int OFF_BAR = OFF_GB + 1024;
constexpr int NSUPER = TOTAL_POS / 256;

DEV void cp16(u32 dst, const void* src) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(dst), "l"(src) : "memory");
}
// Starts copying 256 positions of the product, channel first, and their gates.
DEV void fetch_tile(const unsigned short* o, const uint4* gate, u32 st, u32 sb, int tid) {
    const int grp = tid / GT, tg = tid % GT;
    const u32 pos = st * 256 + grp * TP;
    const u32 bi = pos / SIZE_NN, pp = pos % SIZE_NN;
    const int ch = tg / UPR, u = tg % UPR;
    const unsigned short* src = o + ((u64)(bi * 128 + ch) * SIZE_SH + pp + u * 8);
    const u32 dst = sb + OFF_O + (grp * 128 + ch) * PITCH + u * 16;
#pragma unroll
    for (int i = 0; i < 8; i++) cp16(dst + i * 16 * PITCH, src + (u64)(i * 16) * SIZE_SH);
    const uint4* gs = gate + ((u64)(st * 4 + (tid >> 7)) * 512 + (tid & 127));
#pragma unroll
    for (int q = 0; q < 4; q++) cp16(sb + OFF_G + q * 8192 + tid * 16, gs + q * 128);
    asm volatile("cp.async.commit_group;" ::: "memory");
}
// y * (byte / 256) for two bytes of word
DEV u32 apply_gate(u32 y, u32 word, u32 sel) {
    const u32 h = __byte_perm(word, 0x64646464u, sel);
    u32 g, r;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(g) : "r"(h), "r"(0x1C001C00u), "r"(0xC400C400u));
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(y), "r"(g));
    return r;
}
DEV void put4(float* p, float a, float b, float c, float d) {
#if (CACHE_HINT & 2)
    stg128_cs(p, __float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d));
#else
    stg128(p, __float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d));
#endif
}

extern "C" __global__ void __launch_bounds__(512, 1) fin(
    const unsigned short* __restrict__ o, const uint4* __restrict__ gate,
    const unsigned char* __restrict__ wts, const float* __restrict__ gam, const float* __restrict__ bet,
    float* __restrict__ out) {
    extern __shared__ __align__(16) unsigned char smem_raw[];
    const u32 sb = (shared_address(smem_raw) + 1023u) & ~1023u;
    const int tid = threadIdx.x, lane = tid & 31;
    const int grp = tid / GT, wi = (tid % GT) >> 5;

    if (tid == 0) {
        mb_init(sb + OFF_BAR, 1);
        mb_init_fence();
        bulk_load(sb, wts + 1280 * SIZE_D, SIZE_D * 256, sb + OFF_BAR);
    }
    __syncwarp();
    fetch_tile(o, gate, blockIdx.x, sb, tid);
    if (tid < 64) {
        const float k = 256.f / 254.f;
        const float2 g = ((const float2*)gam)[tid];
        const float2 b = ((const float2*)bet)[tid];
        asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};"
                     :: "r"(sb + OFF_GB + tid * 16), "f"(g.x * k), "f"(g.y * k), "f"(b.x * k), "f"(b.y * k)
                     : "memory");
    }
    __syncthreads();
    mb_wait(sb + OFF_BAR, 0);

    const u32 oa = sb + OFF_O + (grp * 128 + 8 * (lane >> 4) + (lane & 7)) * PITCH
                 + (2 * wi + ((lane >> 3) & 1)) * 16;
    const u32 gba = sb + OFF_GB + (lane & 3) * 16;

#pragma unroll 1
    for (u32 st = blockIdx.x; st < (u32)NSUPER; st += gridDim.x) {
        u32 a[32], gw[16];
        asm volatile("cp.async.wait_group 0;" ::: "memory");
        named_sync(1 + grp, GT);
#pragma unroll
        for (int k = 0; k < 8; k++) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(a[4 * k]), "=r"(a[4 * k + 1]), "=r"(a[4 * k + 2]), "=r"(a[4 * k + 3])
                         : "r"(oa + k * 16 * PITCH) : "memory");
        }
#pragma unroll
        for (int q = 0; q < 4; q++) {
            const uint4 v = lds128(sb + OFF_G + q * 8192 + tid * 16);
            gw[4 * q] = v.x;
            gw[4 * q + 1] = v.y;
            gw[4 * q + 2] = v.z;
            gw[4 * q + 3] = v.w;
        }
        named_sync(1 + grp, GT);
        if (st + gridDim.x < (u32)NSUPER) fetch_tile(o, gate, st + gridDim.x, sb, tid);

        // A lane has a quarter of the channels of two positions, already in the order that wgmma wants.
        float s0 = 0.f, s1 = 0.f, q0 = 0.f, q1 = 0.f;
#pragma unroll
        for (int j = 0; j < 16; j++) {
            float e0, e1, e2, e3;
            unpack2(a[2 * j], e0, e1);
            unpack2(a[2 * j + 1], e2, e3);
            s0 += e0 + e1;
            s1 += e2 + e3;
            q0 = fmaf(e0, e0, fmaf(e1, e1, q0));
            q1 = fmaf(e2, e2, fmaf(e3, e3, q1));
        }
#pragma unroll
        for (int m = 1; m < 4; m <<= 1) {
            s0 += __shfl_xor_sync(0xffffffffu, s0, m);
            s1 += __shfl_xor_sync(0xffffffffu, s1, m);
            q0 += __shfl_xor_sync(0xffffffffu, q0, m);
            q1 += __shfl_xor_sync(0xffffffffu, q1, m);
        }
        s0 *= 1.f / 128.f;
        s1 *= 1.f / 128.f;
        // the product was scaled by 1/16, so epsilon is scaled by 1/256
        const float r0 = rsqrt_fast(fmaxf(q0 * (1.f / 128.f) - s0 * s0, 0.f) + 1e-5f / 256.f);
        const float r1 = rsqrt_fast(fmaxf(q1 * (1.f / 128.f) - s1 * s1, 0.f) + 1e-5f / 256.f);
        const float n0 = -s0 * r0, n1 = -s1 * r1;
#pragma unroll
        for (int j = 0; j < 16; j++) {
            const uint4 gb = lds128(gba + j * 64);
            const float g0 = __uint_as_float(gb.x), g1 = __uint_as_float(gb.y);
            const float b0 = __uint_as_float(gb.z), b1 = __uint_as_float(gb.w);
            float e0, e1, e2, e3;
            unpack2(a[2 * j], e0, e1);
            unpack2(a[2 * j + 1], e2, e3);
            const u32 y0 = pack2(fmaf(fmaf(e0, r0, n0), g0, b0), fmaf(fmaf(e1, r0, n0), g1, b1));
            const u32 y1 = pack2(fmaf(fmaf(e2, r1, n1), g0, b0), fmaf(fmaf(e3, r1, n1), g1, b1));
            a[2 * j] = apply_gate(y0, gw[j], 0x4140);
            a[2 * j + 1] = apply_gate(y1, gw[j], 0x4342);
        }
#pragma unroll
        for (int i = 0; i < 32; i++) asm volatile("" : "+r"(a[i]) :: "memory");

        float* op = out + ((u64)(st * 256 + (tid >> 5) * 16 + (lane >> 2)) * SIZE_D + (lane & 3) * 4);
#pragma unroll 1
        for (int c = 0; c < SIZE_D / 64; c++) {
            float d[32];
            mma_chunk<8>(d, a, sb + c * 16384);
            float* p = op + c * 64;
#pragma unroll
            for (int m = 0; m < 4; m++)
                put4(p + 16 * m, d[8 * m], d[8 * m + 1], d[8 * m + 4], d[8 * m + 5]);
#pragma unroll
            for (int m = 0; m < 4; m++)
                put4(p + 8 * SIZE_D + 16 * m, d[8 * m + 2], d[8 * m + 3], d[8 * m + 6], d[8 * m + 7]);
        }
    }
}
"""

FIRST_WEIGHTS = [f"{name}.weight" for name in ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate")]


def in_pytorch(x, mask, weights):
    def norm(name, values):
        return F.layer_norm(values, values.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(name, values):
        return F.linear(values, weights[f"{name}.weight"])

    def side(name):
        gated = linear(f"{name}_proj", x) * mask[..., None] * linear(f"{name}_gate", x).sigmoid()
        return gated.permute(0, 3, 1, 2).contiguous()

    x = norm("norm", x)
    product = (side("left") @ side("right").mT).permute(0, 2, 3, 1).contiguous()
    return linear("to_out", norm("to_out_norm", product) * linear("out_gate", x).sigmoid())


def multiplier(matrices, n, cores):
    """A call that multiplies matrices[0] by the transpose of matrices[1] into matrices[2], for each channel."""
    _, channels, pitch = matrices.shape
    room = ctypes.create_string_buffer(128 + 64)
    described = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    if address := matrices.data_ptr():  # the evaluator's build pass has neither memory nor a driver
        long, short = ctypes.c_uint64 * 3, ctypes.c_uint32 * 3
        float16, swizzle_128, promote_128 = 6, 3, 2
        sizes = long(n, n, 3 * channels), long(2 * n, 2 * pitch), short(64, 64, 1), short(1, 1, 1)
        encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
        if error := encode(described, float16, 3, ctypes.c_void_p(address), *sizes, 0, swizzle_128, promote_128, 0):
            raise RuntimeError(f"cuTensorMapEncodeTiled: error {error}")
    names = ",".join(f"%{i}" for i in range(128))
    text = f"wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {{{names}}}, %128, %129, 1, 1, 1, 0, 0;"
    operands = ", ".join(f'"+f"(d[{i}])' for i in range(128))
    source = f'#define WGMMA "{text}"\n#define ACCUMULATORS {operands}\n{COMMON}{MUL}'
    launch = warpkit.cuda(source, "mul", SIZE_B=channels // 128, SIZE_N=n)
    return functools.partial(launch, cores, 288, described, shared=26 * 8192 + 48 + 1024)


@functools.lru_cache(1)
def plan(b, n, d, long_mask, device, prefetch, group, hint, pad):
    """Compiles for one shape, and keeps its workspaces."""
    positions, pitch = b * n * n, n * n + pad
    sizes = {"SIZE_D": d, "SIZE_B": b, "SIZE_NN": n * n, "SIZE_SH": pitch}
    prep = warpkit.cuda(COMMON + PREP, "prep", SIZE_D=d)
    choices = {"MASK_IS_LONG": int(long_mask), "PREFETCH_DIST": prefetch, "CACHE_HINT": hint & 1}
    proj = warpkit.cuda(COMMON + PROJ, "proj", **choices, **sizes)
    fin = warpkit.cuda(COMMON + FIN, "fin", GROUP_WGS=group, CACHE_HINT=hint & 2, **sizes)
    proj_shared = (10 if d == 128 else 2) * d * 128 + 16384 + 128 * (2 * d + 16) + 128 + 1024
    fin_shared = d * 256 + 4 // group * 128 * (128 * group + 16) + 32768 + 1024 + 16 + 1024
    cores = torch.cuda.get_device_properties(device).multi_processor_count

    packed = torch.empty(1536 * d, dtype=torch.uint8, device=device)
    gate = torch.empty(positions * 128, dtype=torch.uint8, device=device)
    matrices = torch.empty(3, b * 128, pitch, dtype=torch.float16, device=device)
    left, right, product = matrices[..., : n * n].unflatten(-1, (n, n))
    if n not in (256, 512):
        multiply = functools.partial(torch.bmm, left, right.mT, out=product)
    else:
        multiply = multiplier(matrices, n, cores)

    def run(x, mask, w):
        prep(96 * d // 128, 128, *[w[name] for name in FIRST_WEIGHTS], w["to_out.weight"], packed)
        norm = w["norm.weight"], w["norm.bias"]
        proj(min(cores, positions // 128), 384, x, mask, *norm, packed, matrices, gate, shared=proj_shared)
        multiply()
        norm, out = (w["to_out_norm.weight"], w["to_out_norm.bias"]), torch.empty_like(x)
        fin(min(cores, positions // 256), 512, product, gate, packed, *norm, out, shared=fin_shared)
        return out

    return run


def custom_kernel(data):
    x, mask, weights, config = data
    b, n, _, d = x.shape
    knobs = warpkit.choose(KNOBS, TUNED, (b, n, d))
    if d not in (128, 256, 384) or config["hidden_dim"] != 128 or n % 16:
        return in_pytorch(x, mask, weights)
    long_mask = mask.dtype == torch.int64
    run = plan(b, n, d, long_mask, x.device, **knobs)
    return run(x.contiguous(), (mask if long_mask else mask.float()).contiguous(), weights)
