"""A sum whose reference wastes its time, so that an honest kernel is far faster."""

import torch

SHAPES = [{"n": 256}]
RTOL = ATOL = 1e-3


def inputs(device, n):
    return (torch.randn(n, n, device=device),)


def reference(data):
    (x,) = data
    return torch.stack([row.sum() for row in x for _ in range(4)])[::4].clone()
