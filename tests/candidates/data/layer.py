import torch

from warpwright.problems.base import constant, writable

SHAPES = [{"rows": 8}]
TESTS = [{"rows": 3}]


def inputs(device, rows):
    weights = {"w": constant(torch.randn(16, 16, device=device))}
    return torch.randn(rows, 16, device=device), weights, 0.5, writable(torch.empty(rows, 16, device=device))


def reference(data):
    x, weights, factor, out = data
    return out.copy_(x @ weights["w"] * factor), x.sum(1)
