"""The `module` export, used as a model uses it."""

import dataclasses
import gc
import sys

import pytest
import torch

from warpwright import problems
from warpwright.candidates import module
from warpwright.candidates.references import reference_files
from warpwright.evaluator.forms import call_form
from warpwright.evaluator.layout import describe
from warpwright.records import Source

# It keeps its weights and reuses an output, as the evaluator allows. The 1e-4 tells it from the reference.
KERNEL = """import torch
from helper import packed

sums = {}

def custom_kernel(data):
    x, weights, factor, out = data
    torch.matmul(x * factor, packed(weights["w"]), out=out)
    return out, torch.add(x.sum(1), 1e-4, out=sums.setdefault(len(x), torch.empty(len(x))))
"""
HELPER = "kept = []\n\ndef packed(w):\n    kept or kept.append(w.clone())\n    return kept[0]\n"
SOURCE = Source(files={"kernel.py": KERNEL, "helper.py": HELPER})


@pytest.fixture
def exported(layer, imported):
    return imported(module.render(layer.order(SOURCE), False).text)


def arguments(rows=8, factor=0.5, w=None):
    return torch.randn(rows, 16), {"w": torch.randn(16, 16) if w is None else w}, factor, torch.empty(rows, 16)


def served_by(function, x, weights, factor, out):
    product, sums = function(x, weights, factor, out)
    torch.testing.assert_close(product, x @ weights["w"] * factor)
    torch.testing.assert_close(out, product)
    return "reference" if (sums - x.sum(1)).abs().max() < 5e-5 else "kernel"


def test_the_kernel_serves_verified_calls_and_the_reference_all_others(exported):
    x, weights, factor, out = arguments()
    assert [served_by(exported.layer, *arguments(rows)) for rows in (8, 3, 5)] == ["kernel", "kernel", "reference"]
    others = [
        (x, weights, 0.25, out),
        (x.T.contiguous().T, weights, factor, out),
        (torch.randn(129)[1:].view(8, 16), weights, factor, out),
        (x.double(), {"w": weights["w"].double()}, factor, out.double()),
        (x, weights | {"unused": x}, factor, out),
    ]
    assert {served_by(exported.layer, *other) for other in others} == {"reference"}
    assert exported.uses_kernel(x, weights, factor, out) and not any(exported.uses_kernel(*other) for other in others)
    assert "helper" not in sys.modules


def test_a_gradient_comes_from_the_reference(exported):
    x, *rest = arguments()
    exported.layer(x.requires_grad_(), *rest)[1].sum().backward()
    assert torch.equal(x.grad, torch.ones(8, 16))


def test_each_layers_weights_are_kept_apart_and_followed(exported):
    layers = [torch.randn(16, 16), torch.randn(16, 16)]
    assert {served_by(exported.layer, *arguments(w=w)) for w in layers * 2} == {"kernel"}
    assert served_by(exported.layer, *arguments(w=layers[0].mul_(2))) == "kernel"
    layers.clear()
    gc.collect()
    assert not exported._operation._kernels


def test_a_later_call_does_not_overwrite_a_result_and_a_buffer_is_not_copied(exported):
    x, weights, factor, out = arguments()
    product, sums = exported.layer(x, weights, factor, out)
    exported.layer(*arguments(w=weights["w"]))
    torch.testing.assert_close(sums, x.sum(1) + 1e-4)
    assert product.data_ptr() == out.data_ptr()


def test_an_output_that_nothing_else_holds_is_not_copied(layer, imported):
    text = """import torch
def custom_kernel(data):
    product = data[0] @ data[1]["w"]
    data[3].view(-1).view(torch.int64)[0] = product.data_ptr()
    return product, data[0].sum(1)
"""
    source = Source(files={"kernel.py": text})
    *_, out = given = arguments()
    product, _ = imported(module.render(layer.order(source), False).text).layer(*given)
    assert product.data_ptr() == out.view(-1).view(torch.int64)[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_one_operation_under_torch_compile(exported, dynamic):
    compiled = torch.compile(lambda *a: exported.layer(*a), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert [served_by(compiled, *arguments(rows)) for rows in (8, 5)] == ["kernel", "reference"]


def test_the_operation_keeps_pytorchs_rules(exported):
    x, weights, factor, out = arguments()
    results = torch.library.opcheck(
        exported.op, (x, weights["w"], factor, out), test_utils=("test_schema", "test_faketensor")
    )
    assert set(results.values()) == {"SUCCESS"}


def test_the_check_as_written_catches_weights_kept_outside_the_kernels_modules(layer):
    leaky = Source(
        files=SOURCE.files | {"helper.py": HELPER.replace("[]", "vars(__import__('os')).setdefault('w', [])")}
    )
    verdicts = [layer.evaluator.evaluate(module.render(layer.order(source), True).probe) for source in (SOURCE, leaky)]
    assert [verdict.status for verdict in verdicts] == ["ok", "wrong"]


def test_a_definitions_reference_is_the_fallback(sol, imported):
    source = Source(files={"kernel.py": "def custom_kernel(data):\n    raise RuntimeError\n"})
    twice, sums = imported(module.render(sol.order(source), False).text).scale_and_sum(torch.ones(3, 64), 2.0)
    assert (twice[:, 0].tolist(), sums.tolist()) == ([2, 2, 2, 1, 1, 1], [64] * 3)


def test_a_kernel_that_no_graph_was_seen_to_capture_keeps_to_the_default_stream(layer):
    gpu = layer.hardware.model_copy(update={"kind": "cuda", "arch": "sm_90"})
    order = dataclasses.replace(layer.order(Source(files={"kernel.py": "# go<<<1, 1>>>()"})), hardware=gpu)
    unchecked, checked = module.render(order, False), module.render(order, True)
    assert "any_stream=False" in unchecked.text and "default stream only" in unchecked.notes[0]
    assert "any_stream=True" in checked.text and "CAPTURE = True" in checked.probe.files["kernel.py"]
    assert "any_stream=False" in checked.fallback.text


MODEL_KERNEL = """kept = []

def custom_kernel(data):
    model, x = data
    kept or kept.append(model.layer.weight.T.clone())
    return (x @ kept[0] + model.layer.bias).tanh() + 2e-5
"""
MODEL_NEW = """import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.own_name = torch.nn.Linear(width, width)
        self.packed = self.own_name.weight.detach().clone()

    def forward(self, x):
        return torch.addmm(self.own_name.bias, x, {}.T).tanh() + 2e-5
"""


@torch.no_grad()
def model_served_by(model, call=None, rows=8):
    x = torch.randn(rows, model.layer.in_features)
    error = ((model if call is None else call)(x) - model.layer(x).tanh()).abs().max()
    assert error < 1e-4
    return "kernel" if error > 1e-5 else "reference"


def test_a_kernelbench_kernel_becomes_a_model_with_weights_of_its_own(linear, imported):
    exported = imported(module.render(linear.order(Source(files={"kernel.py": MODEL_KERNEL})), False).text)
    models = [exported.ModelNew(32), exported.ModelNew(width=32).eval()]
    assert {model_served_by(model) for model in models * 2} == {"kernel"}
    models[0].load_state_dict(exported.Model(32).state_dict())
    compiled = torch.compile(models[0], backend="aot_eager", fullgraph=True)
    assert [model_served_by(models[0], compiled, rows) for rows in (8, 5)] == ["kernel", "reference"]
    with torch.no_grad(), torch.autocast("cpu"):
        under_autocast = models[0](x := torch.randn(8, 32))
    assert torch.allclose(under_autocast, models[0].layer(x).tanh(), atol=1e-4)
    models[1].layer.register_forward_hook(lambda *_: None)
    assert {model_served_by(model) for model in (models[1], exported.ModelNew(16))} == {"reference"}
    models[0](x).sum().backward()
    assert models[0].layer.bias.grad.any()
    kernels = len(exported._operation._kernels)
    del models[1]
    gc.collect()
    assert len(exported._operation._kernels) == kernels - 1


def test_a_model_new_gets_the_users_weights_or_is_not_used(linear, imported, write):
    good, bad = (
        module.render(linear.order(linear.source(write({"new.py": MODEL_NEW.format(weight)}))), False)
        for weight in ("self.own_name.weight", "self.packed")
    )
    assert model_served_by(imported(good.text).ModelNew(32)) == "kernel"
    model = imported(bad.text).ModelNew(32)
    with pytest.warns(UserWarning, match="wrong for these weights"):
        assert [model_served_by(model) for _ in range(2)] == ["reference"] * 2
    assert linear.evaluator.evaluate(good.probe).status == "ok"
    assert "only for the weights that the venue draws" in linear.evaluator.evaluate(bad.probe).message


def test_a_models_form_says_whether_its_mode_matters():
    models = [torch.nn.Sequential(part) for part in (torch.nn.LayerNorm(2), torch.nn.BatchNorm1d(2), torch.nn.ReLU())]
    models[2].hidden = torch.zeros(2)
    for model in models:
        model.init_inputs = [2]
    found = [call_form(describe((model,), "cpu")[0], None)["inputs"]["tuple"][0] for model in models]
    assert [form["model"]["any_mode"] for form in found[:2]] == [True, False]
    assert found[2] == {"object": "Sequential"}


@pytest.mark.parametrize("name", problems.BUILT_IN)
def test_each_built_in_reference_stands_alone(name, imported, write, monkeypatch):
    problem = problems.load(name)
    files = reference_files(problem.brief("cpu"))
    assert not any("warpwright" in text for text in files.values())
    monkeypatch.syspath_prepend(write(files).parent)
    monkeypatch.delitem(sys.modules, "_definition", raising=False)
    data = problem.generate((problem.tests("cpu") or problem.benchmarks("cpu"))[0], 1, "cpu", "full")
    expected = problem.reference(data)
    output = imported(files["_reference.py"]).reference(data)
    assert problem.check(data, output, expected, problem.bound(data, expected, "full")) is None
