"""|x| @ weight + bias, in fp32. `out` may be used for the result."""

import torch

from warpwright.problems.base import constant, writable

SHAPES = [{"m": 96}, {"m": 257}]
TESTS = [{"m": 8}]
RTOL = ATOL = 1e-3


def inputs(device, m):
    x, weight, bias, out = (torch.randn(*size, device=device) for size in [(m, 128), (128, 64), (64,), (m, 64)])
    return x, {"weight": constant(weight), "bias": bias}, writable(out)


def reference(data):
    x, parameters, _ = data
    return x.abs() @ parameters["weight"] + parameters["bias"]
