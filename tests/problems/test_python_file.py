import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch

from warpwright.cli.app import run
from warpwright.errors import UsageError
from warpwright.problems import load, resolve
from warpwright.problems.audit import audit
from warpwright.problems.base import role
from warpwright.records import aggregate

TEXT = '''"""Scale a vector."""
from __future__ import annotations

import dataclasses
import torch
from warpwright.problems.base import constant, writable

SHAPES = [{"n": 64}, {"n": 128}]
TESTS = [{"n": 3}]
RTOL, ATOL = 0.1, 0

@dataclasses.dataclass
class Options:
    factor: float

def inputs(device, n):
    return torch.randn(n, device=device), constant(torch.ones(n)), writable(torch.zeros(n)), Options(2.0)

def reference(data):
    return data[0] * data[3].factor
'''


@pytest.fixture
def path(tmp_path):
    (tmp_path / "scale.py").write_text(TEXT)
    return tmp_path / "scale.py"


def test_the_file_gives_the_whole_problem(path):
    problem = load(str(path))
    brief = problem.brief("cpu")
    assert (brief.name, brief.benchmarks, brief.tests) == ("scale", [{"n": 64}, {"n": 128}], [{"n": 3}])
    assert brief.description.startswith("Scale a vector.") and TEXT in brief.description
    data = problem.generate({"n": 64}, 1, "cpu", "full")
    assert [role(tensor) for tensor in data[:3]] == ["fresh", "constant", "writable"]
    assert problem.check(data, data[0] * 2.1, problem.reference(data), None) is None
    assert "1.25 times" in problem.check(data, data[0] * 2.5, problem.reference(data), None)


def test_the_seed_decides_the_inputs(path):
    first, again, other = (load(str(path)).generate({"n": 8}, seed, "cpu", "full")[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_relative_path_is_resolved(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert resolve("./scale.py") == str(path.resolve())


def test_the_version_follows_the_text_and_not_how_it_was_saved(path):
    saved = path.parent / "my problems" / "scale.py"
    saved.parent.mkdir()
    saved.write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n")
    assert load(str(saved)).brief("cpu") == load(str(path)).brief("cpu")
    saved.write_text(TEXT.replace("2.0", "3.0"))
    assert load(str(saved)).version != load(str(path)).version


def test_the_files_classes_reach_a_process_that_cannot_read_it(path):
    options = load(str(path)).generate({"n": 1}, 0, "cpu", "full")[3]
    path.unlink()
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    pickled = cloudpickle.dumps(options, pickle.HIGHEST_PROTOCOL)
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled) == b"Options(factor=2.0)\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SHAPES =", "SIZES =", "SHAPES must be a list of dicts"),
        ('[{"n": 3}]', '{"n": 3}', "TESTS must be a list of dicts"),
        ('{"n": 128}', '{"n": (1, 2)}', "SHAPES[1]['n'] must be"),
        ('{"n": 128}', '{"n": 64}', "SHAPES[1] repeats"),
        ('{"n": 128}', '{"m": 128}', "inputs cannot be called as inputs(device, m)"),
        ("0.1, 0", "0.1, -1", "ATOL must be a finite number"),
        ("0.1, 0", "'0.1', 0", "RTOL must be a finite number"),
        ("TESTS =", "SHAPE_WEIGHTS = [1]\nTESTS =", "SHAPE_WEIGHTS must be a list with one number above 0 for each"),
        ("TESTS =", "SHAPE_WEIGHTS = [1, 0]\nTESTS =", "SHAPE_WEIGHTS must be"),
        ("def reference", "def ref", "the function reference(data) is missing"),
        ("TESTS =", "check = lambda output: None\nTESTS =", "check cannot be called as check(data, output, expected)"),
        ("def reference(data):", "def reference(data)", "scale.py:19: loading it raised SyntaxError"),
        ("import torch", "import torchh", "scale.py:5: loading it raised ModuleNotFoundError"),
        ("import torch", "raise SystemExit(0)", "scale.py:5: loading it raised SystemExit"),
        ("torch.ones(n)", "torch.ones(-n)", "scale.py:17: inputs(n=64) raised RuntimeError"),
        ("data[3].factor", "data[9]", "scale.py:20: reference raised IndexError"),
        ("return data[0] *", "data[0] *", "reference returned None"),
    ],
)
def test_a_malformed_file_gets_one_line_with_the_file_and_the_field(path, old, new, message):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(UsageError) as refusal:
        problem = load(str(path))
        problem.reference(problem.generate({"n": 64}, 0, "cpu", "full"))
    text = str(refusal.value)
    assert text.startswith(str(path)) and message in text and "\n" not in text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.py", b"\xff\xfe#", "UTF-8"), ("b.py", b"#" * 2**21, "at most 1 MiB"), ("c.yml", b"", r"\.py file")],
    ids=["encoding", "size", "suffix"],
)
def test_other_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load(str(tmp_path / name))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return None", None),
        ("return (output == expected).all()", None),
        ("return (output != expected).all()", "the problem's check refused the output"),
        ("return 'unsorted'", "unsorted"),
        ("assert len(output) == 0, 'too long'", "the problem's check raised AssertionError: too long"),
    ],
)
def test_a_check_may_return_a_message_or_a_truth_value_or_raise(problem_file, body, message):
    problem = problem_file(extra=f"def check(data, output, expected): {body}")
    assert problem.check((), torch.ones(2), torch.ones(2), None) == message


def test_the_example_in_the_docs_is_a_sound_problem(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "problems.md").read_text(encoding="utf-8")
    (tmp_path / "rmsnorm.py").write_text(page.split("```python\n")[1].split("```")[0])
    problem = load(str(tmp_path / "rmsnorm.py"))
    assert audit(problem, "cpu", None) == (problem, "full")


def test_the_example_is_a_sound_problem_with_a_constant_and_weighted_shapes(tmp_path, capsys):
    path = tmp_path / "my norm.py"
    assert run(["problems", "--example", str(path)]) == 0
    problem, kind = audit(load(str(path)), "cpu", None)
    assert "+" not in problem.version
    assert role(problem.generate(problem.tests("cpu")[0], 0, "cpu", kind)[1]) == "constant"
    assert aggregate([1, 52], problem.brief("cpu").ranking) == 2
    assert run(["problems", str(path)]) == 0 and "weighted mean" in capsys.readouterr().out
    path.write_text("mine")
    assert run(["problems", "--example", str(path)]) == 2 and path.read_text() == "mine"
    assert run(["problems", "--example", str(tmp_path / "missing/a.py")]) == 2
