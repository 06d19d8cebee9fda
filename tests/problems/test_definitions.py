import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from warpwright.errors import UsageError
from warpwright.problems import load
from warpwright.problems.audit import audit
from warpwright.problems.base import role
from warpwright.problems.definition_inputs import named_random, plain_random
from warpwright.problems.definitions import Definition, Spec, Workload

DEFINITION = {
    "name": "pick",
    "op_type": "gather",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 100}},
    "inputs": {
        "table": {"shape": ["rows", "width"], "dtype": "float32", "description": "Rows to pick from."},
        "order": {"shape": ["rows"], "dtype": "int64"},
        "gain": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"picked": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": "def run(table, order, gain):\n    return gain * table[order]\n",
}
STORED = {"type": "safetensors", "path": "./blob/order.safetensors", "tensor_key": "order"}
WORKLOADS = [
    {"uuid": str(gain), "axes": {"rows": 4}, "inputs": {"order": STORED, "gain": {"type": "scalar", "value": gain}}}
    for gain in (2.0, 3)
]


def write(path, text, saved=str.encode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved(text))
    return path


def blob(root):
    (root / "blob").mkdir(parents=True, exist_ok=True)
    save_file({"order": torch.tensor([3, 1, 0, 2])}, root / "blob/order.safetensors")


def dataset(root, old="", new="", saved=str.encode):
    blob(root)
    lines = "".join(json.dumps({"definition": "pick", "workload": workload}) + "\n" for workload in WORKLOADS)
    write(root / "workloads/gather/pick.jsonl", lines.replace(old, new), saved)
    return str(write(root / "definitions/gather/pick.json", json.dumps(DEFINITION, indent=1).replace(old, new), saved))


def sol(root, tolerance=None, workloads=WORKLOADS, **fields):
    blob(root)
    lines = (json.dumps(workload | ({"tolerance": tolerance} if tolerance else {})) for workload in workloads)
    write(root / "problems/pick/workload.jsonl", "\n".join(lines))
    return load(str(write(root / "problems/pick/definition.json", json.dumps(DEFINITION | fields)).parent))


def checker(problem):
    data = problem.generate(problem.benchmarks("cuda")[0], 1, "cpu", "venue")
    expected = problem.reference(data)
    bound = problem.bound(data, expected, "venue")
    return expected, lambda output: problem.check(data, output, expected, bound)


def test_a_dataset_gives_inputs_in_the_definitions_order(tmp_path):
    problem, kind = audit(load(dataset(tmp_path)), "cpu", None)
    brief = problem.brief("cuda")
    assert brief.benchmarks == [{"rows": 4, "workload": "1"}, {"rows": 4, "workload": "2"}]
    assert (brief.venue.name, brief.venue.details) == ("flashinfer", {"definition": DEFINITION, "workloads": WORKLOADS})
    assert "`table`: float32 [rows, width]. Rows to pick from." in brief.description
    table, order, gain = problem.generate(brief.benchmarks[1], 1, "cpu", kind)
    assert (table.shape, order.tolist(), gain) == ((4, 100), [3, 1, 0, 2], 3)
    assert problem.cost(brief.benchmarks[0]).bytes == 2 * 1600 + 32


def test_every_way_to_name_and_save_a_definition_gives_the_same_problem(tmp_path):
    clean = load(dataset(tmp_path / "a")).brief("cpu")
    saved = dataset(tmp_path / "b c", saved=lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    for path in (saved, tmp_path / "a", tmp_path / "a/workloads/gather/pick.jsonl"):
        assert load(str(path)).brief("cpu") == clean
    save_file({"order": torch.tensor([0, 1, 3, 2])}, tmp_path / "a/blob/order.safetensors")
    assert load(str(tmp_path / "a")).version != clean.version


def test_the_built_in_gemm_carries_a_definition_too():
    details = load("gemm-n2048-k4096").venue.details
    assert list(Definition(**details["definition"]).inputs) == ["A", "B"]
    assert len({Workload(**workload).axes["M"] for workload in details["workloads"]}) == 29


def test_flashinfer_takes_any_form_of_output_and_no_wrong_element(tmp_path):
    expected, check = checker(load(dataset(tmp_path)))
    assert [check(form) for form in (expected, (expected,), {"picked": expected})] == [None] * 3
    spoilt = expected.clone()
    spoilt[1, 7] += 1
    assert "99.75%" in check(spoilt) and "[1, 7]" in check(spoilt)
    assert "expected torch.float32 [4, 100]" in check(expected.double())
    assert "must return picked" in check((expected, expected)) and check(None) and check(10**400)


def test_sol_allows_a_few_wrong_elements_within_its_cap(tmp_path):
    expected, check = checker(sol(tmp_path, {"max_error_cap": 5}))
    verdicts = []
    for count, error in ((4, 1), (5, 1), (1, 6), (1, float("nan"))):
        spoilt = expected.clone()
        spoilt[0, :count] += error
        verdicts.append(check(spoilt))
    assert verdicts[0] is None and "98.75%" in verdicts[1] and "more than 5" in verdicts[2] and "NaN" in verdicts[3]


def test_sol_excuses_minus_infinity_only_when_told_to(tmp_path):
    reference = "import torch\ndef run(table, order, gain):\n    return table.relu().log()\n"
    expected, check = checker(sol(tmp_path, {"allow_negative_inf": True}, reference=reference))
    assert check(expected) is None and check(expected.nan_to_num())
    with pytest.raises(UsageError, match="NaN or infinity"):
        audit(sol(tmp_path, reference=reference), "cpu", None)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 99), noise=st.floats(1e-3, 2e-2))
def test_flashinfers_rule_fails_an_element_only_beyond_both_tolerances(tmp_path_factory, seed, noise):
    expected, check = checker(load(dataset(tmp_path_factory.getbasetemp() / "rule")))
    output = expected + noise * torch.rand(expected.shape, generator=torch.Generator().manual_seed(seed))
    error = (output - expected).abs()
    assert (check(output) is None) == (not ((error > 0.01) & (error > 0.01 * expected.abs())).any())


def test_sol_has_derived_axes_custom_inputs_and_inputs_that_are_written(tmp_path):
    axes = copy.deepcopy(DEFINITION["axes"]) | {"half": {"type": "expr", "expression": "(rows + 1) // 2"}}
    reference = """import torch
def make(sizes, device):
    return {"table": torch.randn(sizes["half"], 100, device=device), "order": torch.arange(2), "gain": 2}
def run(table, order, gain):
    return table.mul_(gain)[order]
"""
    workload = {"uuid": "a", "axes": {"rows": 5}, "inputs": {name: {"type": "custom"} for name in DEFINITION["inputs"]}}
    problem = sol(tmp_path, None, [workload], axes=axes, reference=reference, custom_inputs_entrypoint="make")
    table, order, gain = audit(problem, "cpu", None)[0].generate({"rows": 5}, 1, "cpu", "venue")
    assert (problem.venue.name, len(table), role(table), role(order), gain) == ("sol", 3, "writable", "fresh", 2)


def test_sol_draws_an_input_by_its_name():
    def draw(name):
        return named_random(name, Spec(shape=["64", "64"], dtype="float32"), [64, 64], "cpu")

    assert draw("input_layernorm_weight").eq(1).all() and not draw("norm_bias").any()
    assert draw("rstd").min() >= 0.1 and draw("A_log").max() <= -1 and draw("cos").abs().max() <= 1
    assert 0.1 < draw("o_proj_weight").std() < 0.15 < 0.9 < draw("hidden").std()
    assert not draw("causal_mask").tril().any() and draw("causal_mask")[0, 1] < -1e38
    assert plain_random([2, 64], torch.float4_e2m1fn_x2, "cpu").shape == (2, 32)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"name"', "name", "pick.json: is not JSON"),
        ('"int64"', '"uint8"', "pick.json: inputs.order.dtype: Input should be"),
        ('"value": 100', '"size": 100', "pick.json: axes.width: type 'const' needs the field 'value'"),
        ('"width": {', '"depth": {', "pick.json: inputs.table.shape: 'width' is not one of the axes"),
        ("def run", "def go", "pick.json: reference: does not define run"),
        ("table[order]", "table[oder]", "pick.json: reference:2: run raised NameError"),
        ('"gather"', '"sampling"', "is refused: its output is random"),
        ('"name": "pick"', '"name": "other"', None),
        ('{"rows": 4}', '{"rows": -4}', "pick.jsonl:1: workload.axes.rows: Input should be greater"),
        ('{"rows": 4}', "{}", "pick.jsonl:1: axes.rows: the definition needs a value"),
        ('{"rows": 4}', '{"rows": 5}', "order.safetensors: the tensor 'order' is torch.int64 [4], but"),
        ('"tensor_key": "order"', '"tensor_key": "x"', "order.safetensors: cannot read the tensor 'x'"),
        ("./blob", "./gone", "pick.jsonl:1: inputs.order.path: there is no file at"),
    ],
)
def test_a_malformed_dataset_names_the_file_and_the_field(tmp_path, old, new, message):
    with pytest.raises(UsageError) as refusal:
        audit(load(dataset(tmp_path, old, new)), "cpu", None)
    assert (message or "found no workloads") in str(refusal.value) and str(refusal.value).startswith(str(tmp_path))


def test_a_blob_that_was_not_pulled_says_so(tmp_path):
    path = dataset(tmp_path)
    write(tmp_path / "blob/order.safetensors", "version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UsageError, match="git lfs pull"):
        audit(load(path), "cpu", None)
