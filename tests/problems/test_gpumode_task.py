import pickle
import subprocess
import sys

import cloudpickle
import pytest
import torch

from warpwright.errors import UsageError
from warpwright.evaluator.client import Evaluator
from warpwright.problems import load
from warpwright.problems.audit import audit
from warpwright.problems.base import role
from warpwright.problems.nested import tensors
from warpwright.problems.paths import files_read
from warpwright.records import Source

FILES = {
    "spring.yaml": "name: Spring\nproblems:\n  - {directory: spring/double, name: double-it, gpus: [H100, L4]}\n",
    "notes.yaml": "not: [a contest\n",
    "spring/eval.py": "import harness_only\nstart.elapsed_time(end)\n",
    "spring/utils.py": """import torch

def matcher(reference, rtol, atol):
    def check(data, output):
        close = torch.allclose(output, reference(data), rtol=rtol, atol=atol)
        return close, "" if close else "not close"
    return check
""",
    "spring/double/task.py": "input_t = output_t = object\n",
    "spring/double/task.yml": """description: Double a vector.
files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: task.py, source: task.py}
  - {name: utils.py, source: ../utils.py}
  - {name: reference.py, source: reference.py}
  - {name: eval.py, source: ../eval.py}
lang: py
config: {main: eval.py}
tests:
  - {n: 64, flip: false, seed: 1}
  - {n: 64, flip: false, seed: 2}
  - {n: 256, flip: true, seed: 3}
benchmarks:
  - {n: 100000000, flip: true, seed: 4}
  - {n: 400000000, flip: true, seed: 5}
""",
    "spring/double/reference.py": """import torch
from task import input_t
from utils import matcher

def generate_input(n, flip, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    x = torch.randn(n, device="cuda", generator=generator)
    return x, torch.empty(n).cuda(), torch.zeros(n, device="cuda"), {"flip": flip, "seed": seed}

def ref_kernel(data):
    data[2][...] = 2 * data[0]
    return data[2]

check_implementation = matcher(ref_kernel, rtol=1e-4, atol=1e-4)
""",
}
SMALL = {"n": 64, "flip": "False"}


@pytest.fixture
def task(tmp_path):
    def write(*changes, root="venue", saved=str.encode, reference=None):
        files = FILES | ({"spring/double/reference.py": reference} if reference else {})
        for name, text in files.items():
            for old, new in changes:
                text = text.replace(old, new)
            (tmp_path / root / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / root / name).write_bytes(saved(text))
        return str(tmp_path / root / "spring/double")

    return write


def test_a_task_keeps_its_leaderboard_ranking_and_files(task):
    problem = load(task())
    brief = problem.brief("cuda")
    assert (brief.name, brief.ranking, brief.venue.gpu) == ("double-it", "last", "H100")
    assert brief.benchmarks == [{"n": 400000000, "flip": "True"}]
    assert brief.tests == [SMALL, {"n": 256, "flip": "True"}, {"n": 100000000, "flip": "True"}]
    assert set(brief.venue.details["files"]) == set(problem.support_files) == {"task.py", "utils.py", "reference.py"}
    assert "Double a vector." in brief.description and "`data[0]`: float32 [400000000]" in brief.description
    assert problem.cost(brief.benchmarks[0]).bytes == 3 * 4 * 400000000
    assert problem.benchmarks("cpu") == [{"n": 256, "flip": "True"}]
    assert not {"reference", "task", "utils"} & set(sys.modules)


def test_only_a_host_clock_counts_launch_time(task):
    assert not load(task()).counts_launch
    assert load(task(("start.elapsed_time(end)", "time.perf_counter_ns()"))).counts_launch


def test_inputs_arrive_as_at_the_venue_with_output_buffers_writable_and_poisoned(task):
    data = load(task()).generate(SMALL, 2**61 + 5, "cpu", "venue")
    assert [role(tensor) for tensor in tensors(data)] == ["fresh", "writable", "writable"]
    assert data[1].isnan().all()
    assert data[3] == {"flip": "False", "seed": 5}


def test_the_venues_checker_decides_without_running_the_reference_again(task):
    problem = load(task())
    data, expected = (
        problem.generate(SMALL, 1, "cpu", "venue"),
        problem.reference(problem.generate(SMALL, 1, "cpu", "")),
    )
    assert problem.check(data, 2 * data[0], expected, None) is None
    assert "1.5 times" in problem.check(data, 3 * data[0], expected, None)
    assert problem.check(data, data[2], expected, None) and not data[2].any()
    assert "is empty" in problem.check(data, torch.empty(0, 1), expected, None)
    assert problem.check(data, None, expected, None)


def test_a_checker_that_passes_zeros_is_hardened_and_keeps_the_tasks_files(task):
    problem, _ = audit(load(task(("atol=1e-4", "atol=50"), ("start.elapsed_time", "perf_counter"))), "cpu", None)
    assert problem.version.endswith("+strict") and problem.counts_launch and "task.py" in problem.support_files


@pytest.mark.parametrize(("replaced", "skipped"), [("layer.weight.data = torch.eye(8)", True), ("pass", False)])
def test_random_layers_are_skipped_only_if_the_reference_replaces_their_weights(task, replaced, skipped):
    body = f"""torch.manual_seed(0)
    layer = torch.nn.Linear(8, 8, bias=False)
    {replaced}
    data[2][...] = layer(data[0].view(-1, 8)).flatten()"""
    problem = load(task(("data[2][...] = 2 * data[0]", body)))
    data = problem.generate(SMALL, 1, "cpu", "venue")
    output = problem.reference(data).clone()
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state()) == skipped
    with torch.no_grad():
        assert torch.equal(output, problem.baseline(data))


def test_a_sample_that_goes_to_the_gpu_is_drawn_there(task):
    normal = 'torch.randn(n, device="cuda", generator=generator)'
    problem = load(task((normal, 'torch.distributions.Cauchy(0, 2).sample((n,)).to(device="cuda")')))
    before = torch.get_rng_state()
    assert problem.draw(SMALL, 0, "meta")[0].is_meta and torch.equal(torch.get_rng_state(), before)
    assert problem.draw(SMALL, 0, "cpu")[0].std() > 1
    assert problem.cost(problem.benchmarks("cuda")[-1]).bytes > 10**9


def test_how_the_files_were_saved_does_not_matter(task):
    saved = task(root="my contests", saved=lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert load(saved).brief("cpu") == load(task()).brief("cpu") == load(task() + "/task.yml").brief("cpu")


def test_the_files_above_the_folder_are_listed_without_torch(task, tmp_path):
    code = "import sys; from warpwright.problems.paths import *; files_read(Path(sys.argv[1])); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code, task()], text=True).split()
    names = {path.name for path in files_read(tmp_path / "venue/spring/double")}
    assert names == {"task.yml", "task.py", "utils.py", "reference.py", "eval.py", "spring.yaml"}


def test_the_baseline_travels_without_the_problem(task):
    problem = load(task())
    data = problem.generate(SMALL, 1, "cpu", "venue")
    assert torch.equal(pickle.loads(cloudpickle.dumps(problem.baseline))(data), 2 * data[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lang: py", "multi_gpu: true", "task.yml: is refused: the task needs several GPUs"),
        ("lang: py", "lang: cu", "task.yml: lang: only Python"),
        ("lang: py", "ranking_by: best", "task.yml: ranking_by: Input should be"),
        ("lang: py", "lang: [", "task.yml: is not YAML"),
        ("benchmarks:", "timed:", "task.yml: benchmarks: Field required"),
        ("n: 256", "n: 2.5", "task.yml: tests[2].n: must be an integer"),
        ("name: task.py", "name: ../task.py", "task.yml: files[1].name"),
        ("source: ../utils.py", "source: utils.py", "task.yml: files: utils.py should be at"),
        ("from task import", "from aiter import", "reference.py:2: loading it raised ModuleNotFoundError: No module"),
        ("def matcher(", "def matcher((", "utils.py:3: loading it raised SyntaxError"),
        ("def generate_input", "def make", "does not define generate_input, so the task has another interface"),
        ("2 * data[0]", "2 * data[7]", "reference.py:11: ref_kernel on this cpu device raised IndexError"),
    ],
)
def test_a_refusal_names_the_file_and_the_reason(task, old, new, message):
    with pytest.raises(UsageError) as refusal:
        audit(load(task((old, new))), "cpu", None)
    assert message in str(refusal.value) and "\n" not in str(refusal.value)


STATEFUL = """import torch

class Log(torch.nn.Module):
    def __init__(self, n):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, n))
        self.used = 0

    def append(self, row):
        self.rows[self.used] = row
        self.used += 1
        return self.rows

def generate_input(n, flip, seed):
    return torch.randn(n, device="cuda"), Log(n).to("cuda")

def ref_kernel(data):
    return data[1].append(data[0])

def check_implementation(data, output):
    return "" if torch.equal(output.sum(0), data[0]) else "the rows do not add up"
"""


def test_a_stateful_task_with_a_residual_checker_evaluates(task):
    with Evaluator(task(reference=STATEFUL), "cpu") as evaluator:
        verdicts = [
            evaluator.evaluate(Source(files={"kernel.py": text}))
            for text in ("from reference import ref_kernel as custom_kernel", "custom_kernel = lambda d: d[1].rows")
        ]
    assert [verdict.status for verdict in verdicts] == ["ok", "wrong"], verdicts
    assert "the rows do not add up" in verdicts[1].message


@pytest.mark.parametrize(
    ("given", "advice"), [(".", r"give the path of one, such as .*/add$"), ("add/reference.py", "give its folder")]
)
def test_a_path_near_a_task_points_to_it(tmp_path, given, advice):
    (tmp_path / "add").mkdir()
    for name in ("task.yml", "reference.py"):
        (tmp_path / "add" / name).touch()
    with pytest.raises(UsageError, match=advice):
        load(str(tmp_path / given))
