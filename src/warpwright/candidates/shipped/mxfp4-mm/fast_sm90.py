"""MXFP4 product on Hopper's bf16 tensor cores, in one launch. Model-written, and tuned on an H100.

A block starts all its loads at once. While the weights travel to registers, it rounds its piece of A to MXFP4 values
with two bf16 FMAs a pair, into shared memory. The weights become bf16 by moving their bits, and are the MMA's wide
operand, so that 8 rows of A fill a tile. K is split over a block's warps and over a cluster, which keeps each block's
piece of A small.
"""

import warpkit

KNOBS = {
    "rows": [16, 8, 32, 64],  # of A, to a block; 64 uses wgmma where the warps make whole warpgroups
    "warps": [4, 2, 3, 8, 9, 12, 16],  # side by side, with 16 columns each
    "layers": [2, 1, 4],  # of such warps, along K
    "steps": [2, 1, 3, 4, 6, 7],  # of 128 along K, that a warp has in flight
    "split": [1, 2, 3, 4, 7, 8],  # blocks along K
    "lazy": [0, 1],  # scale the weights with one multiplication, and a second only where a scale is above 2
}
TUNED = {
    (4, 2880, 512): {"rows": 8, "warps": 2, "layers": 4, "steps": 1, "split": 1, "lazy": 0},
    (16, 2112, 7168): {"rows": 16, "warps": 9, "layers": 2, "steps": 4, "split": 7, "lazy": 1},
    (32, 4096, 512): {"rows": 16, "warps": 4, "layers": 2, "steps": 2, "split": 1, "lazy": 0},
    (32, 2880, 512): {"rows": 16, "warps": 4, "layers": 2, "steps": 2, "split": 1, "lazy": 0},
    (64, 7168, 2048): {"rows": 64, "warps": 16, "layers": 1, "steps": 4, "split": 4, "lazy": 0},
    (256, 3072, 1536): {"rows": 64, "warps": 12, "layers": 1, "steps": 6, "split": 2, "lazy": 1},
}

SOURCE = r"""
constexpr int COLUMNS = 16 * WARPS, THREADS = 32 * WARPS * LAYERS, BLOCKS = SIZE_K / 32;
constexpr int SPAN = LAYERS * STEPS;  // a block's steps in one round
// 16 threads load one row of a step of A. They take the rows in PASSES, or the steps in TEAMS.
constexpr int LINES = THREADS / 16, PASSES = (ROWS + LINES - 1) / LINES, TEAMS = LINES > ROWS ? LINES / ROWS : 1;
constexpr int LOADS = PASSES * ((SPAN + TEAMS - 1) / TEAMS);
constexpr bool WHOLE_K = ROUNDS * SPLIT * SPAN * 128 == SIZE_K, WGMMA = ROWS == 64 && WARPS % 4 == 0;

__device__ __forceinline__ unsigned rounded(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

__device__ __forceinline__ unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Adds up the PARTS partial sums of a tile of C. A fragment is one MMA's result: 16 columns by 8 rows. Each belongs to
// one block of the cluster, and the others write their parts of it straight into that block's shared memory.
template <int PARTS> struct Sums {
    static constexpr int HIGH = ROWS / 8, FRAGMENTS = COLUMNS / 16 * HIGH, OWNED = (FRAGMENTS + SPLIT - 1) / SPLIT;
    float4 inbox[PARTS][OWNED][32];
    unsigned long long arrived;

    __device__ void open() {
        if (SPLIT == 1) return;
        if (threadIdx.x == 0) {
            const unsigned bytes = (FRAGMENTS - blockIdx.x + SPLIT - 1) / SPLIT * PARTS * 512;
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                         "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                         :: "r"(address(&arrived)), "r"(bytes) : "memory");
        }
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    __device__ void wait_until_open() {
        if (SPLIT > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    }

    __device__ void send(unsigned part, unsigned fragment, const float* d) {
        float4* slot = &inbox[part][fragment / SPLIT][threadIdx.x % 32];
        if (SPLIT == 1) *slot = make_float4(d[0], d[1], d[2], d[3]);
        else asm volatile(
            "{.reg .b32 to, bar; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
            " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, [bar];}"
            :: "r"(address(slot)), "r"(address(&arrived)), "r"(fragment % SPLIT),
               "f"(d[0]), "f"(d[1]), "f"(d[2]), "f"(d[3]) : "memory");
    }

    __device__ void store(unsigned* c, int m, int top, int left) {
        if (SPLIT == 1) __syncthreads();
        else for (unsigned done = 0; !done;) asm volatile(
            "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}"
            : "=r"(done) : "r"(address(&arrived)) : "memory");
        const unsigned lane = threadIdx.x % 32, odd = lane & 4;
        __builtin_assume(threadIdx.x < THREADS && blockIdx.x < SPLIT);
        #pragma unroll
        for (int i = 0; i < (OWNED * 32 + THREADS - 1) / THREADS; ++i) {
            const unsigned own = i * (THREADS / 32) + threadIdx.x / 32, fragment = own * SPLIT + blockIdx.x;
            if (fragment >= FRAGMENTS) break;
            float4 sum = inbox[0][own][lane];
            #pragma unroll
            for (int part = 1; part < PARTS; ++part) {
                const float4 more = inbox[part][own][lane];
                sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w;
            }
            // A lane holds columns 8 apart. One exchange gives it two neighbours, in each of two rows.
            const unsigned low = rounded(sum.x, sum.y), high = rounded(sum.z, sum.w);
            const unsigned other = __shfl_xor_sync(~0u, odd ? low : high, 4);
            const unsigned first = odd ? other : low, second = odd ? high : other;
            const int row = top + fragment % HIGH * 8 + lane % 4 * 2;
            const int column = left + fragment / HIGH * 16 + lane / 4 + (odd ? 7 : 0);
            unsigned* to = c + ((size_t)row * SIZE_N + column) / 2;
            if (column < SIZE_N && row < m) to[0] = __byte_perm(first, second, 0x5410);
            if (column < SIZE_N && row + 1 < m) to[SIZE_N / 2] = __byte_perm(first, second, 0x7632);
        }
    }
};

__device__ __forceinline__ unsigned times(unsigned a, unsigned b) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
    return a;
}

__device__ __forceinline__ unsigned times_plus(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
}

__device__ __forceinline__ unsigned larger(unsigned a, unsigned b) {  // in magnitude; the sign means nothing
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
    return a;
}

// Four lanes hold a block of 32, each below 2^121. Pair i is the MXFP4 values of this lane's elements i and i + 4.
__device__ __forceinline__ void quantise(uint4 x, unsigned (&pairs)[4]) {
    unsigned top = larger(larger(x.x, x.y), larger(x.z, x.w));
    top = larger(top, __shfl_xor_sync(~0u, top, 1));
    top = larger(top, __shfl_xor_sync(~0u, top, 2));
    top = larger(top, top >> 16);
    const unsigned scale = max((int)(top + 0x20 & 0x7f80) - 0x100, 0x40) * 0x10001;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
        const unsigned pair = __byte_perm(i < 2 ? x.x : x.y, i < 2 ? x.z : x.w, i % 2 ? 0x7632 : 0x5410);
        // Adding 96 units and taking them away rounds to half a unit, ties to even. The scale keeps results within 6.
        const unsigned unit = larger(pair & 0x7f807f80, scale);
        pairs[i] = times_plus(unit, 0xc2c0c2c0, times_plus(unit, 0x42c042c0, pair));
    }
}

// Elements i and i + 4 of a word. With its sign at bit 15 and the rest at bit 6, a code is 2^-126 of its value in bf16.
__device__ __forceinline__ unsigned decode(unsigned word, int i, unsigned scale) {
    const unsigned codes = (word >> i / 2 * 8) & (0x000f000fu << i % 2 * 4);
    const unsigned tiny = codes * (0x1040 >> i % 2 * 4) & 0x81c081c0;
    return times(LAZY ? tiny : times(tiny, 0x7e807e80), scale);
}

// One step of A in wgmma's 128-byte swizzle, in the order in which `decode` yields the weights.
struct Step {
    uint4 chunks[2][ROWS][8];
    __device__ uint4* at(unsigned row, unsigned word, unsigned i) {
        return &chunks[i / 2][row][(2 * word + i % 2) ^ row % 8];
    }
};

// A lane has one block of 32 from each of two rows of B. The order along K is free, as long as A's is the same.
__device__ __forceinline__ void multiply(float (&d)[ROWS / 2], Step& a, const uint4 (&b)[2], const unsigned (&e)[2]) {
    unsigned w[4][4][2];
    #pragma unroll
    for (int half = 0; half < 2; ++half) {
        const unsigned words[4] = {b[half].x, b[half].y, b[half].z, b[half].w};
        const unsigned scale = LAZY ? (min(e[half], 128u) + 126) * 0x800080 : max(e[half] * 0x800080, 0x400040u);
        #pragma unroll
        for (int i = 0; i < 16; ++i) w[i / 4][i % 4][half] = decode(words[i / 4], i % 4, scale);
    }
    if (LAZY && __any_sync(~0u, max(e[0], e[1]) > 128)) {
        #pragma unroll
        for (int i = 0; i < 32; ++i) {
            unsigned& pair = w[i / 8][i / 2 % 4][i % 2];
            pair = times(pair, (max(e[i % 2], 128u) - 1) * 0x800080);
        }
    }
    if constexpr (WGMMA) {
        #pragma unroll
        for (int i = 0; i < 32; ++i) asm volatile("" : "+r"(w[i / 8][i / 2 % 4][i % 2]), "+f"(d[i]) :: "memory");
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        const unsigned long long tile = 0x4000004000010000 | (address(&a) & 0x3ffff) >> 4;
        #define EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                         "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
        #pragma unroll
        for (int u = 0; u < 8; ++u) {
            const int word = u / 2, i = u % 2 * 2;
            asm volatile(
                "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,"
                "%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36,"
                " 1, 1, 1, 0;" : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
                : "r"(w[word][i][0]), "r"(w[word][i][1]), "r"(w[word][i + 1][0]), "r"(w[word][i + 1][1]),
                  "l"(tile + i * 4 * ROWS + 2 * word) : "memory");
        }
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) :: "memory");
    } else {
        #pragma unroll
        for (int u = 0; u < ROWS / 2; ++u) {
            const int word = u / (ROWS / 8), top = u % (ROWS / 8) * 8, lane = threadIdx.x % 32;
            unsigned x[4];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                         : "r"(address(a.at(lane % 8, word, lane / 8) + 8 * top)) : "memory");
            #pragma unroll
            for (int i = 0; i < 4; i += 2) asm(
                "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                : "+f"(d[top / 2]), "+f"(d[top / 2 + 1]), "+f"(d[top / 2 + 2]), "+f"(d[top / 2 + 3])
                : "r"(w[word][i][0]), "r"(w[word][i][1]), "r"(w[word][i + 1][0]), "r"(w[word][i + 1][1]),
                  "r"(x[i]), "r"(x[i + 1]));
        }
    }
}

struct Shared {
    Step a[ROUNDS > 1 ? 2 : 1][SPAN];
    Sums<LAYERS * SPLIT> sums;
};
static_assert(sizeof(Shared) == SHARED && SHARED <= 227 * 1024, "the tile does not fit in shared memory");

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
product(const uint4* a, const uint4* b, const unsigned char* scales, unsigned* c) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared& shared = *(Shared*)memory;
    __builtin_assume(threadIdx.x < THREADS && blockIdx.x < SPLIT);
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % WARPS, layer = threadIdx.x / 32 / WARPS;
    const unsigned top = blockIdx.z * ROWS, left = blockIdx.y * COLUMNS;
    const unsigned tile = min(left / 16 + warp, SIZE_N / 16u - 1);  // past the edge, results are not stored
    b += (size_t)tile * BLOCKS * 16 + lane % 4 * 16 + lane / 4;
    scales += (size_t)(tile / 2) * ((BLOCKS + 7) / 8 * 256) + lane % 4 * 64 + lane / 4 * 4 + tile % 2;

    const unsigned piece = threadIdx.x % 16, line = threadIdx.x / 16 % ROWS, team = threadIdx.x / 16 / ROWS;
    a += (size_t)(top + line) * (SIZE_K / 8) + piece;

    uint4 pieces[LOADS], codes[STEPS][2];
    unsigned exponents[STEPS][2];
    auto is_mine = [&](int i) {
        return team < TEAMS && line + i % PASSES * LINES < ROWS && team + i / PASSES * TEAMS < SPAN;
    };
    auto load_a = [&](unsigned round) {
        const unsigned first = ((round * SPLIT + blockIdx.x) * SPAN + team) * 16;
        #pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const int down = i % PASSES * LINES, along = i / PASSES * TEAMS * 16;
            const bool inside = (SIZE_M % ROWS == 0 || top + line + down < SIZE_M)
                             && (WHOLE_K || first + along + piece < SIZE_K / 8);
            pieces[i] = is_mine(i) && inside ? __ldcg(a + first + (down * (SIZE_K / 8) + along)) : uint4{};
        }
    };
    auto load_b = [&](unsigned round, int s) {
        const unsigned first = (round * SPLIT + blockIdx.x) * SPAN + layer * STEPS, pair = first + s % 2;
        const unsigned char* nearest = scales + (pair / 2 * 256 + pair % 2 * 2);
        const bool inside = WHOLE_K || 4 * (first + s) + lane % 4 < BLOCKS;
        #pragma unroll
        for (int half = 0; half < 2; ++half) {
            codes[s][half] = inside ? __ldcs(b + first * 64 + (s * 64 + half * 8)) : uint4{};
            exponents[s][half] = inside ? __ldca(nearest + (s / 2 * 256 + half * 32)) : 0;
        }
    };
    load_a(0);
    #pragma unroll
    for (int s = 0; s < STEPS; ++s) load_b(0, s);
    __syncthreads();  // or the compiler starts each load only just before its use
    shared.sums.open();

    float d[ROWS / 2] = {};
    #pragma unroll 1
    for (unsigned round = 0; round < ROUNDS; ++round) {
        Step* steps = shared.a[round % 2];
        #pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            unsigned pairs[4];
            quantise(pieces[i], pairs);
            #pragma unroll
            for (int j = 0; j < 4; ++j) {
                uint4* chunk = steps[team + i / PASSES * TEAMS].at(line + i % PASSES * LINES, piece % 4, j);
                if (is_mine(i)) ((unsigned*)chunk)[piece / 4] = pairs[j];
            }
        }
        if (WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        if (round + 1 < ROUNDS) load_a(round + 1);
        __syncthreads();
        #pragma unroll
        for (int s = 0; s < STEPS; ++s) {
            multiply(d, steps[layer * STEPS + s], codes[s], exponents[s]);
            if (round + 1 < ROUNDS) load_b(round + 1, s);
        }
    }
    shared.sums.wait_until_open();
    #pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) shared.sums.send(blockIdx.x * LAYERS + layer, warp * (ROWS / 8) + i, d + 4 * i);
    shared.sums.store(c, SIZE_M, top, left);
}
"""


def custom_kernel(data):
    a, b, _, b_shuffle, scales = data
    (m, k), n = a.shape, len(b)
    knobs = warpkit.choose(KNOBS, TUNED, (m, n, k))
    rows, warps, layers, steps, split = (knobs[name] for name in ("rows", "warps", "layers", "steps", "split"))
    rounds = -(-k // (128 * layers * steps * split))
    shared = min(rounds, 2) * layers * steps * rows * 256 + layers * split * -(-warps * rows // 8 // split) * 512 + 16
    sizes = {"SIZE_M": m, "SIZE_N": n, "SIZE_K": k, "ROUNDS": rounds, "SHARED": shared}
    launch = warpkit.cuda(SOURCE, "product", **sizes, **{name.upper(): value for name, value in knobs.items()})
    c = a.new_empty(m, n)
    launch((split, -(-n // (16 * warps)), -(-m // rows)), 32 * warps * layers, a, b_shuffle, scales, c, shared=shared)
    return c
