"""Plain PyTorch: decode both operands to fp32 through a table, then multiply. Model-written."""

import torch

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
PAIRS = torch.tensor([(E2M1[byte & 15], E2M1[byte >> 4]) for byte in range(256)])


def decode(packed, scales):
    """(rows, K/2, L) bytes and their scales as (L, rows, K) numbers."""
    values = torch.nn.functional.embedding(packed.view(torch.uint8).permute(2, 0, 1).int(), PAIRS)
    scales = scales.permute(2, 0, 1).float()
    return values.view(*scales.shape, 16).mul_(scales[..., None]).flatten(2)


def custom_kernel(data):
    a, b, sfa, sfb, _, _, c = data
    product = decode(a, sfa) @ decode(b[:1], sfb[:1]).mT
    return c.copy_(product.permute(1, 2, 0))
