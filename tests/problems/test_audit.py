import pytest
import torch

from warpwright.errors import UsageError
from warpwright.evaluator.client import Evaluator
from warpwright.problems import BUILT_IN, load
from warpwright.problems.audit import audit, holes
from warpwright.records import ENTRY, Source

RAND = "torch.rand(n, device=device),"


def verdict(problem, kernel, data, seed=5):
    inputs = problem.generate(problem.benchmarks("cpu")[-1], seed, "cpu", data)
    expected = problem.reference(inputs)
    return problem.check(inputs, kernel(*inputs), expected, problem.bound(inputs, expected, data))


def test_a_sound_problem_is_used_as_it_is(problem_file):
    problem = problem_file()
    assert audit(problem, "cpu", None) == (problem, "full")


def test_an_unknown_kind_of_data_is_refused(problem_file):
    with pytest.raises(UsageError, match="no 'venue' data, only full"):
        audit(problem_file(), "cpu", "venue")


def test_a_wide_softmax_that_zeros_pass_gets_a_stricter_check(problem_file):
    loose = problem_file(RAND, "data[0].softmax(0)")
    assert verdict(loose, torch.zeros_like, "full") is None
    strict, data = audit(loose, "cpu", None)
    assert (data, strict.name) == ("full", loose.name)
    assert strict.version != loose.version
    assert "norm" in verdict(strict, torch.zeros_like, data)
    assert "norm" in verdict(strict, lambda x: torch.full_like(x, 1 / len(x)), data)
    assert verdict(strict, lambda x: x.exp() / x.exp().sum(), data) is None


def test_the_problems_own_check_still_applies_under_the_stricter_one(problem_file):
    extra = "def check(data, output, expected): return 'last is big' if output[-1] > expected[-1] else None"
    strict, data = audit(problem_file(RAND, "data[0].softmax(0)", extra), "cpu", None)
    assert verdict(strict, lambda x: x.softmax(0) * 1.0001, data) == "last is big"


def test_the_stricter_check_covers_each_part_of_a_nested_output(problem_file):
    strict, data = audit(problem_file(RAND, "{'p': [data[0].softmax(0), float(data[0][0]) / 1e6]}"), "cpu", None)
    assert verdict(strict, lambda x: {"p": [x.softmax(0), float(x[0]) / 1e6]}, data) is None
    assert "output['p'][1]" in verdict(strict, lambda x: {"p": [x.softmax(0), 0.0]}, data)


def test_a_relu_that_the_identity_passes_is_timed_on_signed_data(problem_file):
    narrow = problem_file(RAND, "data[0].relu()")
    wide, data = audit(narrow, "cpu", None)
    assert (data, wide.data_kinds) == ("wide", ("wide", "full"))
    assert "either sign" in wide.description
    assert verdict(wide, lambda x: x, "wide") is not None
    assert verdict(wide, lambda x: x.clamp_min(0), "wide") is None
    assert torch.equal(wide.generate({"n": 9}, 1, "cpu", "full")[0], narrow.generate({"n": 9}, 1, "cpu", "full")[0])
    assert [audit(narrow, "cpu", kind)[1] for kind in wide.data_kinds] == ["wide", "full"]


def test_widening_stays_inside_the_references_domain(problem_file):
    wide, data = audit(problem_file("torch.rand(n) / 1e4 + 1,", "data[0].sqrt()"), "cpu", None)
    assert data == "wide"
    assert wide.generate({"n": 4096}, 3, "cpu", data)[0].min() > 0


def test_a_mean_that_barely_moves_between_calls_is_widened(problem_file):
    steady = problem_file(RAND, "data[0].square().mean()", "RTOL = 0.05", '[{"n": 100000}]')
    assert "the previous call's output" in holes(steady, {"n": 100000}, "cpu")
    assert audit(steady, "cpu", None)[1] == "wide"


def test_widening_leaves_integers_and_constants_alone(problem_file):
    inputs = "torch.rand(n), torch.randperm(n), constant(torch.ones(n))"
    wide, _ = audit(problem_file(inputs, "data[0].relu() * data[2]"), "cpu", None)
    _, order, weights = wide.generate({"n": 50}, 1, "cpu", "wide")
    assert sorted(order.tolist()) == list(range(50))
    assert torch.equal(weights, torch.ones(50))


def test_a_small_output_that_matches_by_chance_is_no_hole(problem_file):
    problem = problem_file(reference="data[0].argmax()", shapes='[{"n": 4}]')
    assert audit(problem, "cpu", None)[0] is problem


def test_a_shape_at_which_the_input_is_the_answer_leaves_the_others_to_decide(problem_file):
    problem = problem_file(reference="data[0].cumsum(0)", shapes='[{"n": 1}, {"n": 64}]')
    assert audit(problem, "cpu", None)[0] is problem
    with pytest.raises(UsageError, match="at n=64, returning its own input"):
        audit(problem_file(reference="data[0].clone()", shapes='[{"n": 1}, {"n": 64}]'), "cpu", None)


def test_declared_writes_pass(problem_file):
    problem = problem_file("torch.randn(n), writable(torch.randn(n))", "data[1].add_(data[0])")
    assert audit(problem, "cpu", None)[0] is problem


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"reference": "data[0].clone()"}, "returning its own input passes"),
        ({"reference": "data[0] * 0"}, "returning zeros or a constant"),
        ({"reference": "torch.full((4,), 3)"}, "returning a constant"),
        ({"inputs": "constant(torch.randn(n)),"}, "the previous call's output"),
        ({"inputs": "torch.nn.Linear(n, 2),", "reference": "data[0].weight * 2"}, "the previous call's output"),
        ({"reference": "data[0].mul_(2)"}, "not marked `writable`"),
        ({"reference": "data[0] + random.random()", "extra": "import random"}, "second run of the reference"),
        ({"inputs": "torch.rand(n) + random.random(),", "extra": "import random"}, "one seed gives different inputs"),
        ({"extra": "def check(data, output, expected): return False"}, "fails the check"),
        ({"reference": "{data[0]}"}, "returns a set"),
    ],
)
def test_a_problem_that_cannot_rank_kernels_is_refused_in_one_line(problem_file, fields, reason):
    with pytest.raises(UsageError, match=reason) as refusal:
        audit(problem_file(**fields), "cpu", None)
    assert str(refusal.value).startswith("problem tiny is refused: at n=4096, ")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_problems_have_no_hole_at_any_benchmark_shape_on_any_data(name, device):
    problem = load(name)
    assert audit(problem, device, problem.data_kinds[-1]) == (problem, problem.data_kinds[-1])
    for kind in problem.data_kinds:
        problem.data_kinds = (kind,)
        assert [holes(problem, shape, device) for shape in problem.benchmarks(device)] == [
            [] for _ in problem.benchmarks(device)
        ]


def test_the_evaluator_ranks_on_the_hardened_problem(problem_file):
    path = problem_file(RAND, "data[0].relu()").path
    kernels = [f"def custom_kernel(data): return data[0].{method}" for method in ("clone()", "clamp_min(0)")]
    with Evaluator(str(path), "cpu") as evaluator:
        assert evaluator.setup.data == "wide"
        assert [evaluator.evaluate(Source(files={ENTRY: text})).status for text in kernels] == ["wrong", "ok"]
