"""Row sums of a matrix that fits in L2."""

import torch

SHAPES = [{"n": 2048}]
RTOL = ATOL = 1e-3


def inputs(device, n):
    return (torch.randn(n, n, device=device),)


def reference(data):
    return data[0].sum(1)
