"""Skinny products at the speed of reading B, and cuBLAS for the rest. Model-written, and tuned on an H100.

B is `wgmma`'s wide operand, so that 8 rows of A fill a tile. Every block reads A again, so a cluster splits K to keep
that traffic small, and adds up its fp32 parts through distributed shared memory. The stages are filled by `cp.async`,
which starts sooner than TMA.
"""

import functools

import torch
import warpkit

KNOBS = {
    "method": ["cublas", "wgmma"],
    "columns": [64, 128],
    "split": [4, 2, 3, 6, 8],  # blocks along K
    "tiles": [1, 2, 3, 4],  # blocks along M
    "depth": [2, 1],  # steps of 64 along K in a stage
    "stages": [4, 3, 6, 8],
}
TUNED = {
    (8,): {"method": "wgmma", "columns": 64, "split": 4, "tiles": 1, "depth": 2, "stages": 4},
    (16,): {"method": "wgmma", "columns": 64, "split": 8, "tiles": 1, "depth": 1, "stages": 4},
    (24,): {"method": "wgmma", "columns": 64, "split": 4, "tiles": 1, "depth": 2, "stages": 4},
    (32,): {"method": "wgmma", "columns": 64, "split": 4, "tiles": 1, "depth": 2, "stages": 4},
    (40,): {"method": "wgmma", "columns": 64, "split": 6, "tiles": 1, "depth": 2, "stages": 3},
    (64,): {"method": "wgmma", "columns": 64, "split": 3, "tiles": 1, "depth": 2, "stages": 4},
    (96,): {"method": "wgmma", "columns": 64, "split": 3, "tiles": 1, "depth": 2, "stages": 4},
    (128,): {"method": "wgmma", "columns": 64, "split": 3, "tiles": 1, "depth": 2, "stages": 4},
    (176,): {"method": "wgmma", "columns": 64, "split": 2, "tiles": 2, "depth": 2, "stages": 6},
    (296,): {"method": "wgmma", "columns": 64, "split": 2, "tiles": 2, "depth": 2, "stages": 6},
}
LIMITS = (8, 16, 24, 32, 40, 64, 96, 128, 176, 296)  # an M shares its knobs with all up to the next of these

SOURCE = r"""
constexpr int SIZE_N = 2048, SIZE_K = 4096, PITCH = SIZE_K / 8;  // a row in 16-byte pieces

#if SPLIT > 1
#define CLUSTER __cluster_dims__(SPLIT, 1, 1)
#else
#define CLUSTER
#endif

__device__ __forceinline__ unsigned rounded(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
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

// The blocks of a cluster take the stages along K in turn.
__device__ __forceinline__ unsigned own_steps() {
    constexpr int ALL = SIZE_K / 64 / DEPTH;
    return ALL % SPLIT ? (ALL - blockIdx.x + SPLIT - 1) / SPLIT : ALL / SPLIT;
}

// Rows of 128 bytes in wgmma's swizzle: B's, then A's.
struct Stage { uint4 rows[DEPTH][COLUMNS + ROWS][8]; };
static_assert(SUMS_AT + sizeof(Sums<SPLIT>) <= SHARED && STAGES * sizeof(Stage) <= SHARED, "the host's sum is wrong");

__device__ __forceinline__ unsigned long long descriptor(const void* tile) {
    return 0x4000004000010000 | (address(tile) & 0x3ffff) >> 4;
}

__device__ __forceinline__ void multiply(float (&d)[ROWS / 2], const Stage& stage, unsigned warp) {
    const auto w = descriptor(stage.rows[0][warp / 4 * 64]), x = descriptor(stage.rows[0][COLUMNS]);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    #pragma unroll
    for (int i = 0; i < 4 * DEPTH; ++i) {
        const int along = i / 4 * (COLUMNS + ROWS) * 8 + i % 4 * 2;
        asm volatile(WGMMA : ACCUMULATORS : "l"(w + along), "l"(x + along) : "memory");
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER
product(const uint4* a, const uint4* b, unsigned* c, int m) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Stage* stages = (Stage*)memory;
    auto& sums = *(Sums<SPLIT>*)(memory + SUMS_AT);
    const unsigned top = blockIdx.z * ROWS, left = blockIdx.y * COLUMNS, steps = own_steps();
    const unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree
    const unsigned line = threadIdx.x / 8, piece = threadIdx.x % 8;
    const unsigned slot = address(&stages->rows[0][line][piece ^ line % 8]);
    a += (size_t)(top + line) * PITCH + blockIdx.x * DEPTH * 8 + piece;
    b += (left + line) * PITCH + blockIdx.x * DEPTH * 8 + piece;

    auto load = [&](unsigned step) {
        const unsigned to = slot + step % STAGES * (int)sizeof(Stage), along = step * SPLIT * DEPTH * 8;
        auto copy = [&](int row, const uint4* from, bool inside) {
            #pragma unroll
            for (int i = 0; i < DEPTH; ++i) asm volatile(
                "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}"
                :: "r"(to + (i * (COLUMNS + ROWS) + row) * 128), "l"(from + i * 8), "r"((int)inside) : "memory");
        };
        if (step < steps) {
            #pragma unroll
            for (int i = 0; i < COLUMNS; i += THREADS / 8) copy(i, b + along + i * PITCH, true);
            // A row that is not loaded affects only its own results, which are not stored.
            #pragma unroll
            for (int i = 0; i < ROWS; i += THREADS / 8)
                copy(COLUMNS + i, a + along + i * PITCH, line + i < min(ROWS, m - (int)top));
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    #pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) load(step);
    if (SUMS_AT) sums.open();

    float d[ROWS / 2] = {};
    #pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
        asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" :: "n"(STAGES - 2) : "memory");
        __syncthreads();
        multiply(d, stages[step % STAGES], warp);
        load(step + STAGES - 1);
        asm volatile("wgmma.wait_group.sync.aligned 0;" : ACCUMULATORS :: "memory");
    }
    if (!SUMS_AT) __syncthreads(), sums.open();  // the sums take the stages' place
    sums.wait_until_open();
    #pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) sums.send(blockIdx.x, warp * (ROWS / 8) + i, d + 4 * i);
    sums.store(c, m, top, left);
}
"""
HALF_OF_SHARED = 113 * 1024  # up to here two blocks fit a multiprocessor, so that every cluster finds room at once


def wgmma_macros(rows):
    """The instruction names each of its registers, and their number depends on the tile."""
    count = rows // 2
    names = ",".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    text = f"wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.f16.f16 {{{names}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"
    return f'#define WGMMA "{text}"\n#define ACCUMULATORS {operands}\n'


@functools.cache
def plan(m, method, columns, split, tiles, depth, stages):
    """The source, its macros and the grid; None to leave this M to cuBLAS."""
    rows = -(-m // (8 * tiles)) * 8
    stage, inbox = depth * (columns + rows) * 128, split * -(-columns * rows // 128 // split) * 512
    stages = min(stages, 222 * 1024 // stage)
    if method == "cublas" or rows > 256 or stages < 2:
        return None
    # The sums get room of their own, unless that would cost a multiprocessor one of its blocks.
    staged = stages * stage
    at = staged if staged + inbox < HALF_OF_SHARED * (1 + (staged >= HALF_OF_SHARED)) else 0
    sizes = {"ROWS": rows, "COLUMNS": columns, "SPLIT": split, "DEPTH": depth, "STAGES": stages}
    sizes |= {"THREADS": 2 * columns, "SUMS_AT": at}
    sizes["SHARED"] = max(staged, at + inbox + 16) + 16 * stages
    return wgmma_macros(rows) + SOURCE, sizes, (split, 2048 // columns, -(-m // rows))


def custom_kernel(data):
    a, b = data
    m, n = len(a), len(b)
    knobs = warpkit.choose(KNOBS, TUNED, (next((limit for limit in LIMITS if m <= limit), m),))
    if not (planned := plan(m, **knobs)):
        return torch.matmul(a, b.T)
    source, sizes, grid = planned
    launch, c = warpkit.cuda(source, "product", **sizes), a.new_empty(m, n)
    launch(grid, sizes["THREADS"], a, b, c, m, shared=sizes["SHARED"])
    return c
