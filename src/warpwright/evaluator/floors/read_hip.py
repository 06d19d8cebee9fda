"""Only reads its input, as read_cuda.py does, but in Triton, which needs no ROCm compiler. Model-written."""

import torch
import triton
import triton.language as tl
import warpkit

KNOBS = {"loads": [4, 1, 2, 8], "threads": [256, 512]}


@triton.jit
def read(words, count, out, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    found = tl.xor_sum(tl.load(words + at, at // 4 < count, 0), 0)
    tl.store(out, found, found == 0x1E3779B9)  # keeps the loads, and almost never stores


def custom_kernel(data):
    knobs = warpkit.choose(KNOBS, {}, ())
    words, block = data.view(torch.int32), 4 * knobs["loads"] * knobs["threads"]
    out = torch.empty(1, dtype=torch.int32, device="cuda")
    read[triton.cdiv(len(words), block),](words, len(words) // 4, out, block, num_warps=knobs["threads"] // 64)
