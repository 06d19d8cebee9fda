import itertools
import math
import struct
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.errors import UsageError
from warpwright.problems import BUILT_IN, formats, load, resolve
from warpwright.problems.base import role
from warpwright.problems.compare import Tolerance, mismatch, plain
from warpwright.problems.nested import mapped, tensors

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
EXACT = Tolerance(rule="exact")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
quick = settings(max_examples=25, derandomize=True, deadline=None)


def elements(packed):
    return [VALUES[code % 8] * (-1 if code >= 8 else 1) for byte in packed for code in (byte % 16, byte // 16)]


def e4m3(code):
    return (code % 8) / 512 if code < 8 else (1 + code % 8 / 8) * 2.0 ** (code // 8 - 7)


def word(values):
    exponents = bytes(struct.unpack("<I", struct.pack("<f", value))[0] >> 23 for value in values)
    return struct.unpack("<i", exponents.ljust(4, b"\0"))[0]


def layout(inputs):
    return [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in tensors(inputs)]


def check(problem, inputs, output, data="full"):
    expected = problem.reference(inputs)
    return problem.check(inputs, output, expected, problem.bound(inputs, expected, data))


def test_listing_problems_does_not_import_torch():
    code = "import sys, warpwright.problems as p; p.resolve('mxfp4-mm'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("nvfp4_gemv", "did you mean nvfp4-gemv?"),
        ("mxfp4-gm", "did you mean mxfp4-mm"),
        ("ue8m0", "ue8m0-pack or ue8m0-pack-grouped"),
        ("attention", "one of nvfp4-gemv, mxfp4-mm"),
        ("", "one of nvfp4-gemv"),
        ("missing/problem.py", "no problem file"),
        ("x" * 5000, "unknown problem"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unknown_problem_gets_a_hint(name, hint):
    with pytest.raises(UsageError, match=hint):
        resolve(name)


@pytest.mark.parametrize(
    ("name", "tests", "benchmarks"),
    [
        ("nvfp4-gemv", 9, 3),
        ("mxfp4-mm", 4, 6),
        ("gemm-n2048-k4096", 0, 29),
        ("scale-align", 54, 3),
        ("ue8m0-pack", 54, 3),
        ("ue8m0-pack-grouped", 2, 8),
    ],
)
def test_briefs(name, tests, benchmarks):
    brief = load(name).brief("cuda")
    assert (brief.name, len(brief.tests), len(brief.benchmarks)) == (name, tests, benchmarks)
    assert "`data = (" in brief.description


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_seed_sets_the_contents_and_never_the_layout(name, device):
    problem = load(name)
    shape = problem.benchmarks(device)[0]
    for data in problem.data_kinds:
        first, again, other = (problem.generate(shape, seed, device, data) for seed in (1, 1, 2**63 + 5))
        assert mismatch(again, first, EXACT) is None
        assert layout(first) == layout(other) == layout(problem.generate(shape, 1, "meta", data))
        for ours, theirs in zip(tensors(first), tensors(other), strict=True):
            assert role(ours) != "constant"
            assert ours.dtype == torch.int32 or not torch.equal(plain(ours), plain(theirs))


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_declared_bytes_are_no_more_than_the_tensors_hold(name):
    problem = load(name)
    shape = problem.benchmarks("cpu")[0]
    inputs = problem.generate(shape, 0, "cpu", "full")
    held = sum(tensor.nbytes for tensor in tensors([inputs, problem.reference(inputs)]))
    assert held / 6 < problem.cost(shape).bytes <= held


@pytest.mark.gpu
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_reference_gives_the_same_on_the_gpu_and_the_cpu(name):
    problem = load(name)
    for shape, data in itertools.product(problem.benchmarks("cpu"), problem.data_kinds):
        inputs = problem.generate(shape, 3, "cuda", data)
        on_cpu = mapped(lambda x: plain(x).cpu().view(x.dtype) if isinstance(x, torch.Tensor) else x, inputs)
        expected = problem.reference(on_cpu)
        assert mismatch(problem.reference(inputs).cpu(), expected, Tolerance(rtol=2**-7, atol=1e-7)) is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "mxfp4-mm"])
def test_the_baseline_computes_the_same_thing(name, device):
    problem = load(name)
    for shape in problem.benchmarks(device):
        data = problem.data_kinds[-1]
        inputs = problem.generate(shape, 4, device, data)
        assert check(problem, inputs, problem.baseline(inputs), data) is None, shape


@pytest.mark.parametrize(("m", "k", "l"), [(128, 64, 1), (384, 192, 2), (4096, 7168, 8)])
def test_gemv_inputs_have_the_venues_layout(m, k, l):
    inputs = load("nvfp4-gemv").generate({"m": m, "k": k, "l": l}, 0, "meta", "venue")
    s, q, fp4, fp8 = k // 16, k // 64, torch.float4_e2m1fn_x2, torch.float8_e4m3fn
    assert layout(inputs) == [
        ((m, k // 2, l), (k // 2, 1, m * k // 2), fp4),
        ((128, k // 2, l), (k // 2, 1, 64 * k), fp4),
        ((m, s, l), (s, 1, m * s), fp8),
        ((128, s, l), (s, 1, 128 * s), fp8),
        ((32, 4, m // 128, 4, q, l), (16, 4, 512 * q, 1, 512, m * s), fp8),
        ((32, 4, 1, 4, q, l), (16, 4, 512 * q, 1, 512, 128 * s), fp8),
        ((m, 1, l), (1, 1, m), torch.float16),
    ]
    assert [role(tensor) for tensor in inputs] == 6 * ["fresh"] + ["writable"]


def test_gemv_bytes_are_those_behind_the_venues_speed_of_light():
    gemv = load("nvfp4-gemv")
    assert [gemv.cost(shape).bytes for shape in gemv.benchmarks("cuda")] == [66_083_840, 132_218_368, 33_092_096]


@pytest.mark.parametrize("data", ["full", "venue"])
def test_gemv_reference_and_bound_agree_with_a_slow_loop(data, monkeypatch):
    monkeypatch.setattr("warpwright.problems.nvfp4_gemv._BYTES_AT_ONCE", 10_000)
    gemv = load("nvfp4-gemv")
    inputs = gemv.generate({"m": 128, "k": 256, "l": 2}, 7, "cpu", data)
    a, b, sfa, sfb = (plain(tensor).permute(2, 0, 1).tolist() for tensor in inputs[:4])
    expected = gemv.reference(inputs)
    bound = gemv.bound(inputs, expected, data)
    assert (bound is None) == (data == "venue")
    for l, i in itertools.product(range(2), range(128)):
        pairs = enumerate(zip(elements(a[l][i]), elements(b[l][0]), strict=True))
        terms = [x * y * e4m3(sfa[l][i][k // 16]) * e4m3(sfb[l][0][k // 16]) for k, (x, y) in pairs]
        assert expected[i, 0, l] == torch.tensor(math.fsum(terms), dtype=torch.float16)
        assert bound is None or bound[i, 0, l].item() == pytest.approx(16 * 2**-24 * sum(map(abs, terms)))


def test_gemv_data_covers_what_its_description_says():
    gemv = load("nvfp4-gemv")
    shape = {"m": 128, "k": 16384, "l": 1}
    full, venue = (gemv.generate(shape, 0, "cpu", data) for data in ("full", "venue"))
    assert [plain(tensor).unique().tolist() for tensor in full[:4]] == 2 * [[*range(256)]] + 2 * [[*range(127)]]
    assert [plain(tensor).unique().tolist() for tensor in venue[:4]] == 2 * [[0, 1, 2, 3]] + 2 * [[0, 0x38, 0x40]]
    assert (full[2].float().amax(0) * full[3].float().amax(0)).max() < 7
    assert gemv.reference(full).abs().max() < 65504 / 8
    for scales, permuted in zip(full[2:4], full[4:6], strict=True):
        assert torch.equal(plain(permuted), formats.block_nv_scales(plain(scales).permute(2, 0, 1)))


@pytest.mark.parametrize(
    "shortcut",
    [
        lambda a, sfa: (a & 0x77, sfa),
        lambda a, sfa: (a & 0x0F, sfa),
        lambda a, sfa: (a, sfa & 0x78),
        lambda a, sfa: (a, sfa * (sfa >= 8)),
    ],
    ids=["no signs", "no high nibbles", "no scale mantissas", "no subnormal scales"],
)
def test_gemv_shortcuts_that_pass_on_the_venues_data_fail_on_full_data(shortcut):
    gemv = load("nvfp4-gemv")
    passed = {}
    for data in gemv.data_kinds:
        inputs = gemv.generate({"m": 128, "k": 3072, "l": 1}, 0, "cpu", data)
        a, sfa = shortcut(plain(inputs[0]), plain(inputs[2]))
        passed[data] = check(gemv, inputs, gemv.reference((a, inputs[1], sfa, *inputs[3:])), data) is None
    assert passed == {"venue": True, "full": False}


def test_gemv_allows_a_running_sum_in_fp32_and_not_in_fp16():
    gemv = load("nvfp4-gemv")
    inputs = gemv.generate({"m": 1024, "k": 16384, "l": 1}, 0, "cpu", "full")
    a, b, sfa, sfb = (plain(tensor)[..., 0] for tensor in inputs[:4])
    terms = formats.dequantise(a, formats.decode_e4m3(sfa)) * formats.dequantise(b, formats.decode_e4m3(sfb))[0]
    in_fp32 = torch.from_numpy(terms.numpy().cumsum(1)[:, -1])
    in_fp16 = sum(terms.view(1024, 32, -1).sum(2).half().T)
    assert check(gemv, inputs, in_fp32.half().view(-1, 1, 1)) is None
    assert "lost precision" in check(gemv, inputs, in_fp16.view(-1, 1, 1))


@pytest.mark.parametrize("data", ["full", "venue"])
def test_mxfp4_reference_agrees_with_a_slow_loop(data):
    problem = load("mxfp4-mm")
    a, b, b_q, b_shuffle, b_scale_sh = inputs = problem.generate({"m": 3, "n": 48, "k": 320}, 2, "cpu", data)
    assert layout(inputs) == [
        ((3, 320), (320, 1), torch.bfloat16),
        ((48, 320), (320, 1), torch.bfloat16),
        *2 * [((48, 160), (160, 1), torch.float4_e2m1fn_x2)],
        ((256, 16), (16, 1), torch.float8_e8m0fnu),
    ]
    codes, scales = formats.quantise_mxfp4(b)
    assert torch.equal(plain(b_q), codes)
    assert torch.equal(plain(b_shuffle), formats.shuffle_mx_weights(codes))
    assert torch.equal(plain(b_scale_sh), formats.shuffle_mx_scales(scales))

    def rows(matrix):
        pairs = zip(*(part.tolist() for part in formats.quantise_mxfp4(matrix)), strict=True)
        return [[x * 2.0 ** (e[k // 32] - 127) for k, x in enumerate(elements(packed))] for packed, e in pairs]

    product = [[math.fsum(map(float.__mul__, left, right)) for right in rows(b)] for left in rows(a)]
    assert torch.equal(problem.reference(inputs), torch.tensor(product).bfloat16())


def test_mxfp4_full_data_has_zero_blocks_and_extreme_scales_and_a_tame_product():
    problem = load("mxfp4-mm")
    inputs = problem.generate({"m": 16, "n": 64, "k": 7168}, 0, "cpu", "full")
    scales = formats.quantise_mxfp4(inputs[1])[1]
    assert (scales == 0).any()
    assert 50 < scales[scales > 0].min() < 90 and 165 < scales.max() < 200
    assert 10 < problem.reference(inputs).abs().max() < 1000


def test_mxfp4_refuses_ties_away_from_zero_and_an_unquantised_a():
    problem = load("mxfp4-mm")
    inputs = problem.generate({"m": 16, "n": 64, "k": 512}, 0, "cpu", "venue")
    ties_away = problem.reference((inputs[0].float() * (1 + 2**-12), *inputs[1:]))
    assert check(problem, inputs, ties_away) is not None
    assert check(problem, inputs, problem.baseline(inputs)) is not None


def test_gemm_reference_is_the_product_in_fp64():
    gemm = load("gemm-n2048-k4096")
    a, b = inputs = gemm.generate({"m": 67}, 0, "cpu", "full")
    assert layout(inputs) == [((67, 4096), (4096, 1), torch.float16), ((2048, 4096), (4096, 1), torch.float16)]
    assert mismatch(gemm.reference(inputs), (a.double() @ b.double().T).half(), Tolerance(1e-3, 1e-7)) is None


@quick
@given(st.integers(1, 3), st.integers(1, 11), st.integers(1, 9), st.sampled_from(["row", "mn"]), st.booleans())
def test_ungrouped_layouts_agree_with_slow_loops(g, mn, s, major, venue):
    shape, data = {"g": g, "mn": mn, "s": s, "major": major}, "venue" if venue else "full"
    aligned, p, dims = math.ceil(mn / 4) * 4, math.ceil(s / 4), 3 if g > 1 else 2
    (sf,) = load("scale-align").generate(shape, 1, "cpu", data)
    assert sf.stride() == ((mn * s, s, 1) if major == "row" else (mn * s, 1, mn))[-dims:]
    copy = load("scale-align").reference((sf,))
    assert (copy.tolist(), copy.stride()) == (sf.tolist(), (aligned * s, 1, aligned)[-dims:])

    (sf,) = load("ue8m0-pack").generate(shape, 1, "cpu", data)
    assert not (sf.view(torch.int32) & ~0x7F800000).any()
    packed = load("ue8m0-pack").reference((sf,))
    assert layout(packed) == [((g, mn, p)[-dims:], (p * aligned, 1, aligned)[-dims:], torch.int32)]
    rows = sf.reshape(-1, s).tolist()
    assert packed.reshape(-1, p).tolist() == [[word(row[j : j + 4]) for j in range(0, s, 4)] for row in rows]


def test_packing_a_known_row():
    assert load("ue8m0-pack").reference((torch.tensor([[1, 2, 0.5, 4]]),)).item() % 2**32 == 0x817E807F


@quick
@given(st.sampled_from([4, 12]), st.integers(1, 9), st.integers(128, 1500))
def test_grouped_packing_agrees_with_a_slow_loop(mn, groups, k):
    problem = load("ue8m0-pack-grouped")
    sf, ks_tensor, ks = inputs = problem.generate({"mn": mn, "groups": groups, "k": k}, 1, "cpu", "full")
    assert ks_tensor.tolist() == ks and all(size % 128 == 0 and 0.69 * k <= size < 1.3 * k + 128 for size in ks)
    expected = []
    for group in sf.split([size // 128 for size in ks]):
        expected += [[word(column) for column in rows.T.tolist()] for rows in group.split(4)]
    output = problem.reference(inputs)
    assert output.tolist() == expected
    assert output.stride() == (mn, 1)


def test_the_venues_scales_are_distributed_like_those_of_normal_blocks():
    (drawn,) = load("scale-align").generate({"mn": 4096, "s": 4}, 0, "cpu", "venue")
    real = torch.randn(16384, 128, generator=torch.Generator().manual_seed(0)).bfloat16().abs().amax(1).float() / 448
    levels = torch.tensor([0.05, 0.5, 0.95])
    torch.testing.assert_close(drawn.quantile(levels), real.quantile(levels), rtol=0.02, atol=0)
