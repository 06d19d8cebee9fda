"""A problem whose baseline takes over a second a call."""

import os
import time

import torch

SHAPES = [{"n": 256}]


def inputs(device, n):
    return (torch.randn(n, device=device),)


def reference(data):
    time.sleep(1.1 * ("WARPKIT_CACHE" in os.environ))  # only in a runner, so that the audit stays quick
    return data[0] * 2
