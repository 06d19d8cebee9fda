"""Inputs with odd strides, an offset, an alias, integers and flags; outputs with -inf and NaN."""

from dataclasses import dataclass

import torch

SHAPES = [{"n": 33}]


@dataclass
class Settings:
    power: int
    name: str


def inputs(device, n):
    whole = torch.randn(n + 1, 2 * n, device=device)
    index = torch.randint(n, (n,), dtype=torch.int32, device=device)
    keep = torch.rand(n, n, device=device) < 0.7
    return {"x": whole[1:, 1::2].T, "whole": whole, "more": [index, (keep, Settings(2, "odd"), 0.5)]}


def reference(data):
    index, (keep, settings, shift) = data["more"]
    x = data["x"][index.long()] ** settings.power + shift
    return x.masked_fill(~keep, float("-inf")), data["x"].sqrt(), index + 1
