"""Plain PyTorch: take the exponent bytes, pad each row to whole words, and copy to the layout. Model-written."""

import torch


def custom_kernel(data):
    (sf,) = data
    mn, s = sf.shape[-2:]
    aligned, p = (mn + 3) // 4 * 4, (s + 3) // 4
    exponents = sf.new_zeros((*sf.shape[:-1], 4 * p), dtype=torch.uint8)
    exponents[..., :s] = sf.view(torch.int32) >> 23
    words = exponents.view(torch.int32)
    return words.new_empty_strided(words.shape, (aligned * p, 1, aligned)[-sf.dim() :]).copy_(words)
