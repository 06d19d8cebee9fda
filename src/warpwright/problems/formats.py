"""FP4 (E2M1), E4M3 and E8M0 numbers, and the orders that hardware wants them in.

Everything here takes and gives uint8, since PyTorch has few operations on its FP4 and FP8 types.
"""

import functools

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
E8M0_NAN = 255
MX_BLOCK = 32
NV_BLOCK = 16


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@functools.cache
def _byte_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each byte's two values as one integer, so that decoding is a single one-dimensional lookup."""
    pairs = torch.tensor([(E2M1[byte & 15], E2M1[byte >> 4]) for byte in range(256)], dtype=dtype)
    return pairs.view(torch.int64 if dtype.itemsize == 4 else torch.int32).flatten().to(device)


def decode_e2m1(packed: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """(..., n) bytes to (..., 2n) values of 16 or 32 bits, the low nibble first."""
    pairs = _byte_table(dtype, packed.device).index_select(0, packed.flatten().int())
    return pairs.view(dtype).view(*packed.shape[:-1], -1)


def encode_e2m1(values: Tensor) -> Tensor:
    """(..., 2n) values to (..., n) bytes: to nearest, ties to the even code, saturating at 6."""
    size = values.abs()
    # Codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart: the lowest of three lines.
    codes = (size * 2).clamp_max_(size + 2).clamp_max_(size.mul_(0.5).add_(4)).clamp_max_(7).round_().to(torch.uint8)
    codes.add_(values.signbit().view(torch.uint8), alpha=8)
    return codes[..., 0::2].add(codes[..., 1::2], alpha=16)


def decode_e4m3(codes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return codes.view(torch.float8_e4m3fn).to(dtype)


def decode_e8m0(codes: Tensor) -> Tensor:
    """Byte e as the fp32 number 2^(e - 127). For e = 0 that is a subnormal."""
    values = (codes.int() << 23).clamp_min_(1 << 22).view(torch.float32)
    return values.masked_fill_(codes == E8M0_NAN, torch.nan)


def encode_e8m0(powers_of_two: Tensor) -> Tensor:
    """The exponent field of non-negative fp32 numbers."""
    return (powers_of_two.view(torch.int32) >> 23).to(torch.uint8)


def quantise_mxfp4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """(R, K) bf16 to (R, K/2) E2M1 bytes and (R, K/32) E8M0 scales, by aiter's `dynamic_mxfp4_quant` rule."""
    blocks = matrix.unflatten(-1, (-1, MX_BLOCK)).float()
    # The carry rounds the exponent up when the largest significand is 1.75 or more.
    exponent = (blocks.abs().amax(-1).view(torch.int32) + 0x200000) >> 23
    scales = (exponent - 2).clamp_min_(0).masked_fill_(exponent == 255, 254).to(torch.uint8)
    return encode_e2m1((blocks / decode_e8m0(scales)[..., None]).flatten(-2)), scales


def dequantise(packed: Tensor, scales: Tensor) -> Tensor:
    """E2M1 bytes times their blocks' decoded scales, in the scales' type."""
    blocks: Tensor = decode_e2m1(packed, scales.dtype).unflatten(-1, (scales.shape[-1], -1))
    return blocks.mul_(scales[..., None]).flatten(-2)


def _reordered(tensor: Tensor, sizes: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """A flat copy of `tensor`, split into `sizes` and stored with those dimensions in `order`."""
    return tensor.reshape(sizes).permute(order).clone(memory_format=torch.contiguous_format).flatten()


def block_nv_scales(scales: Tensor) -> Tensor:
    """(L, R, S) scales in Blackwell's tiles of 128 rows by 4 columns, seen as (32, 4, R/128, 4, S/4, L)."""
    batches, rows, columns = scales.shape
    flat = _reordered(scales, (batches, rows // 128, 4, 32, columns // 4, 4), (0, 1, 4, 3, 2, 5))
    return flat.view(batches, rows // 128, columns // 4, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)


def shuffle_mx_scales(scales: Tensor) -> Tensor:
    """(R, S) scales in CDNA4's tiles of 32 rows by 8 columns. The padding is NaN, which exposes any use of it."""
    rows, columns = round_up(scales.shape[0], 256), round_up(scales.shape[1], 8)
    padded = scales.new_full((rows, columns), E8M0_NAN)
    padded[: scales.shape[0], : scales.shape[1]] = scales
    return _reordered(padded, (rows // 32, 2, 16, columns // 8, 2, 4), (0, 3, 5, 2, 4, 1)).view(rows, columns)


def unshuffle_mx_scales(shuffled: Tensor, rows: int, columns: int) -> Tensor:
    tiles = (shuffled.shape[0] // 32, shuffled.shape[1] // 8, 4, 16, 2, 2)
    return _reordered(shuffled, tiles, (0, 5, 3, 1, 4, 2)).view(shuffled.shape)[:rows, :columns]


def shuffle_mx_weights(packed: Tensor) -> Tensor:
    """(N, W) bytes in tiles of 16 rows by 16 bytes."""
    rows, width = packed.shape
    return _reordered(packed, (rows // 16, 16, width // 16, 16), (0, 2, 1, 3)).view(rows, width)
