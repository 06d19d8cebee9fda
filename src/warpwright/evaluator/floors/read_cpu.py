"""Only reads its input: the floor for a kernel that must move that many bytes."""

import torch


def custom_kernel(data):
    data.view(torch.int64).sum()
