import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.problems import formats

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
EVERY_BYTE = torch.arange(256).to(torch.uint8)
quick = settings(max_examples=25, derandomize=True, deadline=None)


def random_bytes(*size):
    return torch.randint(0, 255, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(size)))


def slow_quantise(block):
    significand, exponent = math.frexp(max(map(abs, block)))
    e = max(exponent + 126 + (significand >= 0.875) - 2, 0) if significand else 0
    codes = []
    for x in block:
        y = math.ldexp(abs(x), 127 - e)
        nearest = min(range(8), key=lambda code, y=y: (abs(VALUES[code] - y), code % 2))
        codes.append(nearest + 8 * (math.copysign(1, x) < 0))
    return [low + 16 * high for low, high in zip(codes[0::2], codes[1::2], strict=True)], e


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_low_nibble_comes_first_and_bit_3_is_the_sign(dtype):
    nibbles = [nibble for byte in range(256) for nibble in (byte % 16, byte // 16)]
    expected = [VALUES[nibble % 8] * (-1 if nibble >= 8 else 1) for nibble in nibbles]
    assert formats.decode_e2m1(EVERY_BYTE, dtype).tolist() == expected


def test_every_fp4_byte_survives_decoding_and_encoding():
    assert torch.equal(formats.encode_e2m1(formats.decode_e2m1(EVERY_BYTE)), EVERY_BYTE)


def test_scale_codes_mean_what_the_formats_say():
    e4m3 = formats.decode_e4m3(EVERY_BYTE)
    assert e4m3[[0, 1, 0x38, 0x40, 0x7E, 0xB8]].tolist() == [0, 2**-9, 1, 2, 448, -1]
    assert e4m3.isnan().nonzero().flatten().tolist() == [0x7F, 0xFF]
    e8m0 = formats.decode_e8m0(EVERY_BYTE)
    assert e8m0[:255].tolist() == [2.0 ** (e - 127) for e in range(255)]
    assert e8m0[255].isnan()
    assert torch.equal(formats.encode_e8m0(e8m0[:255]), EVERY_BYTE[:255])


@pytest.mark.parametrize(
    ("start", "e", "packed"),
    [
        ([6.5, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.125, -3], 127, "07224466d8"),
        ([7, 1, -0.5, 3], 128, "1638"),
        ([], 0, ""),
        ([1.75 * 2.0**127], 254, "04"),
    ],
)
def test_quantising_known_blocks(start, e, packed):
    codes, scales = formats.quantise_mxfp4(torch.tensor([start + [0] * (32 - len(start))], dtype=torch.bfloat16))
    assert (bytes(codes[0].tolist()).hex(), scales.item()) == (packed.ljust(32, "0"), e)


@quick
@given(st.integers(0, 2**31), st.integers(-133, 120))
def test_quantising_agrees_with_a_search_for_the_nearest_value(seed, exponent):
    normal = torch.randn(8, 64, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    matrix = (normal * 2.0**exponent).bfloat16()
    codes, scales = formats.quantise_mxfp4(matrix)
    found = list(zip(codes.view(-1, 16).tolist(), scales.flatten().tolist(), strict=True))
    assert found == [slow_quantise(block) for block in matrix.view(-1, 32).tolist()]


@quick
@given(st.integers(1, 2), st.sampled_from([128, 256]), st.sampled_from([4, 8, 12]))
def test_nvfp4_scales_land_where_blackwell_reads_them(batches, rows, columns):
    scales = random_bytes(batches, rows, columns)
    blocked = formats.block_nv_scales(scales)
    storage, logical, nested = list(blocked.untyped_storage()), scales.tolist(), blocked.tolist()
    for l, i, j in itertools.product(range(batches), range(rows), range(columns)):
        tile = l * rows * columns + i // 128 * 128 * columns + j // 4 * 512
        assert storage[tile + i % 32 * 16 + i % 128 // 32 * 4 + j % 4] == logical[l][i][j]
        assert nested[i % 32][i % 128 // 32][i // 128][j % 4][j // 4][l] == logical[l][i][j]


@quick
@given(st.integers(1, 300), st.integers(1, 20))
def test_mxfp4_scales_land_where_cdna4_reads_them(rows, columns):
    scales = random_bytes(rows, columns)
    shuffled = formats.shuffle_mx_scales(scales)
    width = math.ceil(columns / 8) * 8
    assert shuffled.shape == (math.ceil(rows / 256) * 256, width)
    expected = [255] * shuffled.numel()
    for r, row in enumerate(scales.tolist()):
        for c, value in enumerate(row):
            expected[r // 32 * 32 * width + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16] = (
                value
            )
    assert shuffled.flatten().tolist() == expected
    assert torch.equal(formats.unshuffle_mx_scales(shuffled, rows, columns), scales)


@quick
@given(st.sampled_from([16, 48]), st.sampled_from([32, 96]))
def test_mxfp4_weights_land_in_tiles_of_16_by_16_bytes(rows, width):
    packed = random_bytes(rows, width)
    flat = formats.shuffle_mx_weights(packed).flatten().tolist()
    for n, row in enumerate(packed.tolist()):
        assert [flat[n // 16 * 16 * width + j // 16 * 256 + n % 16 * 16 + j % 16] for j in range(width)] == row
