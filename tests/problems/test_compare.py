import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.problems import compare
from warpwright.problems.compare import Tolerance, mismatch

USUAL = Tolerance()
NAN, INF = math.nan, math.inf
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def normal(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


def spoiled(tensor, where, value=None):
    copy = tensor.clone()
    copy[where] = copy[where] * 3 + 7 if value is None else value
    return copy


@pytest.mark.parametrize(
    ("rule", "error", "passes"),
    [
        ("sum", 0.29, True),
        ("sum", 0.31, False),
        ("either", 0.19, True),
        ("either", 0.21, False),
        ("exact", 1e-6, False),
    ],
)
def test_rules(rule, error, passes):
    tolerance = Tolerance(rtol=0.1, atol=0.1, rule=rule)
    assert (mismatch(torch.tensor([2 + error]), torch.tensor([2.0]), tolerance) is None) == passes
    assert (mismatch(2 + error, 2.0, tolerance) is None) == passes


SPECIAL = st.sampled_from([0.0, -0.0, 1.0, 1.0009765625, 1.0078125, -1.0, 60000.0, -60000.0, NAN, INF, -INF])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(SPECIAL, SPECIAL), min_size=1, max_size=2), st.sampled_from([torch.half, torch.double]))
def test_the_verdict_is_that_of_isclose_with_nan_equal(pairs, dtype):
    output, expected = torch.tensor(pairs, dtype=dtype).T
    close = torch.isclose(output.double(), expected.double(), rtol=1e-3, atol=1e-3, equal_nan=True).all()
    assert (mismatch(output, expected, USUAL) is None) == close
    assert (mismatch(output.tolist(), expected.tolist(), USUAL) is None) == close


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 6), max_size=4), st.data())
def test_one_wrong_element_is_found_in_any_chunk_of_any_layout(size, data):
    order = data.draw(st.permutations(range(len(size))))
    expected = normal(*size).permute(order)
    index = tuple(data.draw(st.integers(0, length - 1)) for length in expected.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "CHUNK", 7)
        assert max(part.numel() for (part,) in compare.chunks(expected)) <= 7
        assert mismatch(expected.contiguous(), expected, USUAL) is None
        message = mismatch(spoiled(expected, index, NAN), expected, USUAL)
    assert message.startswith(f"output{list(index) if index else ''} is nan, expected ")
    assert f"1 of {expected.numel()} elements" in message


def test_slack_widens_the_tolerance_element_by_element_and_never_narrows_it():
    expected, slack = torch.ones(2), torch.tensor([0.5, 0.0])
    assert mismatch(torch.tensor([1.4, 1.001]), expected, USUAL, slack) is None
    assert mismatch(torch.tensor([1.6, 1.0]), expected, USUAL, slack).startswith("output[0] is 1.6")
    assert "± 0.002" in mismatch([torch.tensor([1.0, 1.4])], [expected], USUAL, [slack])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "dtype",
    [
        torch.int64,
        torch.uint32,
        torch.uint8,
        torch.bool,
        torch.float8_e4m3fn,
        torch.float8_e8m0fnu,
        torch.float4_e2m1fn_x2,
    ],
)
def test_integers_and_small_floats_are_exact(dtype, device):
    raw = torch.ones(16, dtype=torch.uint8, device=device)
    loose = Tolerance(rtol=1, atol=1000)
    assert mismatch(raw.clone().view(dtype), raw.view(dtype), loose) is None
    assert mismatch(spoiled(raw, 0, 0).view(dtype), raw.view(dtype), loose).startswith("output[0] is ")


def test_complex_and_empty_tensors():
    expected = torch.tensor([1 + 2j, 3 - 1j])
    assert mismatch([expected.conj().conj() + 1e-5, torch.empty(0, 3)], [expected, torch.empty(0, 3)], USUAL) is None
    assert mismatch(expected.conj(), expected, USUAL).startswith("output[0, 1] is -2, expected 2")


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (({"x": ONES}, 3, None), None),
        ([{"x": ONES}, 3, None], None),
        (ONES, "output is of type Tensor, expected a tuple"),
        (({"x": ONES}, 3), "output has 2 items, expected 3"),
        (({"y": ONES}, 3, None), "output[0] has keys ['y'], expected ['x']"),
        (({"x": None}, 3, None), "output[0]['x'] is of type NoneType, expected a tensor"),
        (({"x": ONES[:1]}, 3, None), "output[0]['x'] has shape (1, 3), expected (2, 3)"),
        (({"x": ONES.half()}, 3, None), "output[0]['x'] has dtype torch.float16, expected torch.float32"),
        (({"x": ONES.to("meta")}, 3, None), "output[0]['x'] has device meta, expected cpu"),
        (({"x": ONES}, 4, None), "output[1] is 4, expected 3"),
        (({"x": ONES}, 3.0, None), "output[1] is 3.0, expected 3"),
    ],
)
def test_structure(output, message):
    assert mismatch(output, ({"x": ONES}, 3, None), USUAL) == message


def test_a_wrong_tensor_is_found_after_one_with_matching_nan():
    expected = [torch.tensor([NAN, -INF]), torch.arange(3)]
    assert mismatch(expected, expected, USUAL) is None
    assert mismatch([expected[0], torch.tensor([0, 1, 5])], expected, USUAL).startswith("output[1][2] is 5")


def test_strides_count_only_on_request():
    turned = ONES.T.contiguous().T
    assert mismatch(turned, ONES, USUAL) is None
    assert mismatch(turned, ONES, Tolerance(strides=True)) == "output has strides (1, 2), expected (3, 1)"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("spoil", "pattern"),
    [
        (torch.zeros_like, "the output is all zero"),
        (lambda x: torch.full_like(x, 9), "every wrong value is 9"),
        (
            lambda x: spoiled(x, (1, 2, 3), NAN),
            "1 of 8192 elements of shape (4, 64, 32) are wrong; the wrong values are NaN",
        ),
        (lambda x: spoiled(x, (1, 2, 3), INF), "overflowed"),
        (lambda x: spoiled(x.flatten(), slice(-10, None), 0).view_as(x), "only the tail, the last 10 elements"),
        (lambda x: spoiled(x, slice(1, None), 0), "indices 1 to 3 (dimension 0); the wrong values are zero"),
        (lambda x: spoiled(x, (slice(None), 5)), "only indices 5 (dimension 1)"),
        (lambda x: spoiled(x, (..., slice(24, None))), "only indices 24 to 31 (dimension 2)"),
        (lambda x: spoiled(x, (..., slice(1, None, 2))), "1, 3, ... 31 (one in every 2) (dimension 2)"),
        (lambda x: spoiled(x, (slice(None), torch.arange(64) % 16 >= 8)), "8 to 15 of every 16 (dimension 1)"),
        (lambda x: spoiled(x.flatten(), slice(0, None, 7)).view_as(x), "flat indices 0, 7, ... 8190 (one in every 7)"),
        (lambda x: x / 4, "0.25 times the expected"),
        (lambda x: x + 1, "off by a constant 1"),
        (torch.abs, "only the signs are wrong"),
        (lambda x: x.mT.reshape(x.shape), "the output is transposed"),
        (lambda x: x.bfloat16().float(), "like lost precision"),
    ],
)
def test_patterns(spoil, pattern, device):
    expected = normal(4, 64, 32).to(device)
    assert pattern in mismatch(spoil(expected), expected, USUAL)


def test_a_matrix_has_rows_and_columns():
    expected = normal(16, 16)
    message = mismatch(spoiled(expected, (slice(2, 5), slice(0, 8))), expected, USUAL)
    assert "only rows 2 to 4 (dimension 0) and columns 0 to 7 (dimension 1)" in message


def test_scattered_errors_are_given_no_pattern():
    expected = normal(64, 64)
    noise = torch.rand(64, 64, generator=torch.Generator().manual_seed(1))
    assert mismatch(expected + 50 * noise * (noise < 0.02), expected, USUAL).endswith("are wrong.")
