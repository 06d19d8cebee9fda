import pytest
import torch

from warpwright.errors import UsageError
from warpwright.evaluator.inputs import Inputs
from warpwright.evaluator.layout import describe
from warpwright.problems import load
from warpwright.problems.audit import audit
from warpwright.problems.base import role

TEXT = """import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width, bias_shape):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.bias = nn.Parameter(torch.randn(bias_shape))

    def forward(self, x, mask):
        return self.norm(self.linear(x)) * mask + self.bias

rows, width = 65536, 8192 * 2
bias_shape = (1, width)

def get_inputs():
    return [torch.rand(rows, width), torch.rand(rows, 1) < 0.5]

def get_init_inputs():
    return [width, bias_shape]
"""
BODY = "self.norm(self.linear(x)) * mask + self.bias"


@pytest.fixture
def problem(tmp_path):
    def write(old="", new="", folder="level2", saved=str.encode):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "7_Mix.py").write_bytes(saved(TEXT.replace(old, new)))
        return load(str(tmp_path / folder / "7_Mix.py"))

    return write


def test_a_file_of_several_gib_is_described_and_laid_out_without_making_it(problem):
    loaded = problem()
    brief = loaded.brief("cuda")
    assert brief.benchmarks == [{"rows": 65536, "width": 16384}]
    assert brief.venue.details == {"source": TEXT, "level": 2, "problem_id": 7, "seed": 42}
    assert "`data[0].linear.weight`: float32 [16384, 16384]" in brief.description
    cost = loaded.cost(brief.benchmarks[0])
    assert (cost.bytes >> 30, cost.flops, cost.binding) == (9, 2 * 65536 * 16384**2, False)
    layout, _ = describe(loaded.sketch(brief.benchmarks[0], "venue"), "cpu")
    assert layout.size >> 30 == 5 and len(layout.regions) == 10


def test_weights_are_constant_and_are_those_that_the_venues_seed_gives(problem):
    loaded = problem()
    (shape,) = loaded.benchmarks("cpu")
    assert loaded.cost(shape).bytes <= 8 << 20
    (model, x, mask), (other, y, _) = (loaded.generate(shape, seed, "cpu", "venue") for seed in (1, 2))
    torch.manual_seed(42)
    rebuilt = type(model)(*model.init_inputs)
    assert torch.equal(rebuilt.linear.weight, model.linear.weight) and torch.equal(rebuilt.bias, other.bias)
    assert (role(model.bias), role(model.norm.running_mean), role(x)) == ("constant", "writable", "fresh")
    assert model.training and mask.dtype == torch.float32 and not torch.equal(x, y)
    loaded.reference((model, x, mask))
    assert not other.norm.running_mean.any()


def test_one_seed_gives_the_same_inputs_on_the_first_call_and_later(problem):
    loaded = problem()
    (shape,) = loaded.benchmarks("cpu")
    first, again = (loaded.generate(shape, 5, "cpu", "venue")[1] for _ in range(2))
    assert torch.equal(first, again)


def test_a_large_set_stays_pristine_although_its_reference_reads_the_image(problem, monkeypatch):
    monkeypatch.setattr("warpwright.evaluator.inputs._LARGE_BYTES", 1000)
    loaded = problem()
    made = Inputs(loaded, "cpu").fresh(loaded.benchmarks("cpu")[0], "venue")
    data = made.layout.over(made.layout.storages(made.image))
    assert not data[0].norm.running_mean.any()
    assert made.layout == Inputs(loaded, "cpu").fresh(made.shape, "venue").layout and not made.layout.turn
    assert loaded.check(data, loaded.reference(data), made.expected, made.bound) is None


def test_code_that_may_launch_its_own_kernels_never_gets_tensors_without_memory(problem):
    loaded = problem("from torch import nn", "from torch import nn\nimport triton")
    assert loaded.cost(loaded.benchmarks("cuda")[0]) is None


def test_how_the_file_was_saved_does_not_matter(problem):
    saved = problem(folder="a b/level2", saved=lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert saved.brief("cpu") == problem().brief("cpu")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (BODY, "nn.functional.dropout(x)", "the reference draws random numbers"),
        (BODY, "(x - x.mean(1, keepdim=True)).mean(1)", "passes its check, and neither"),
        (BODY, "x + undefined", "7_Mix.py:12: Model.forward raised NameError"),
        (BODY, "(-x).log()", "the reference gives NaN"),
        ("def get_init_inputs", "def get_arguments", "7_Mix.py: does not define get_init_inputs"),
    ],
)
def test_a_refusal_gives_the_true_reason(problem, old, new, message):
    with pytest.raises(UsageError, match=message):
        audit(problem(old, new, saved=lambda text: text.replace("65536, 8192 * 2", "64, 96").encode()), "cpu", None)


def test_running_out_of_device_memory_is_a_refusal(problem, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (70 << 30, 80 << 30))
    failing = problem(f"return {BODY}", "if x.is_cpu: raise torch.OutOfMemoryError()\n        return x")
    with pytest.raises(UsageError, match="need more memory than the 70 GiB"):
        audit(failing, "cpu", None)
