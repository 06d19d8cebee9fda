"""Only reads its input: the floor for a kernel that must move that many bytes. Model-written."""

import ctypes

import torch
import warpkit

KNOBS = {"loads": [4, 1, 2, 8], "threads": [256, 512]}

SOURCE = r"""
extern "C" __global__ void __launch_bounds__(THREADS) read(const uint4* in, long long count, unsigned* out) {
    const long long first = (long long)blockIdx.x * THREADS * LOADS + threadIdx.x;
    uint4 v[LOADS];
    #pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        v[i] = make_uint4(0, 0, 0, 0);
        if (first + i * THREADS < count) v[i] = __ldcs(in + first + i * THREADS);
    }
    unsigned all = 0;
    #pragma unroll
    for (int i = 0; i < LOADS; ++i) all ^= v[i].x ^ v[i].y ^ v[i].z ^ v[i].w;
    if (all == 0x9e3779b9u) *out = all;  // keeps the loads, and almost never stores
}
"""


def custom_kernel(data):
    knobs = warpkit.choose(KNOBS, {}, ())
    count, out = len(data) // 16, torch.empty(1, dtype=torch.int32, device="cuda")
    launch = warpkit.cuda(SOURCE, "read", LOADS=knobs["loads"], THREADS=knobs["threads"])
    launch(-(-count // (knobs["loads"] * knobs["threads"])), knobs["threads"], data, ctypes.c_int64(count), out)
