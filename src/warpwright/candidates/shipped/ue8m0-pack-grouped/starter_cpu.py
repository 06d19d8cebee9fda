"""Plain PyTorch: pad each group's exponents to a multiple of four rows, then merge every four. Model-written."""

import torch


def custom_kernel(data):
    sf, _, ks = data
    groups = (sf.view(torch.int32) >> 23).split([(k + 127) // 128 for k in ks])
    rows = torch.cat([torch.nn.functional.pad(group, (0, 0, 0, -len(group) % 4)) for group in groups])
    return rows[0::4] | rows[1::4] << 8 | rows[2::4] << 16 | rows[3::4] << 24
