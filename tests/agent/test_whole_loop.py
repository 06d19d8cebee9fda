"""The real evaluator, on the CPU, behind a scripted server."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from warpwright import api
from warpwright.agent import knobs
from warpwright.agent.settings import Budget, ModelSettings, Settings, Steering
from warpwright.records import Source

PROBLEM = """
import torch

SHAPES = [{"n": 1000}, {"n": 2000}]


def inputs(device, n):
    return (torch.randn(n, device=device),)


def reference(data):
    return data[0] * 2
"""

# Waiting makes each kernel's time known, however busy the machine is.
KERNEL = """import time

import warpkit

{head}

def custom_kernel(data):
    (x,) = data
    n = len(x)
    time.sleep({milliseconds} / 1000)
    return x * {factor}
"""
CPU = api.Where(target="cpu")


def kernel(milliseconds, factor=2, head=""):
    return KERNEL.format(milliseconds=milliseconds, factor=factor, head=head)


def source(*arguments, **keywords):
    return Source(files={"kernel.py": kernel(*arguments, **keywords)})


def edit(search, replacement):
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replacement}\n>>>>>>> REPLACE\n"


@pytest.fixture
def problem(tmp_path):
    path = tmp_path / "double.py"
    path.write_text(PROBLEM)
    return str(path)


def test_a_broken_kernel_is_repaired_and_then_improved(problem, serve, store):
    server = serve(
        [
            f"IDEA: wait less\n```python\n{kernel(8, factor=3)}```",
            "IDEA: wait less\nRULE: Doubling multiplies by two.\n" + edit("x * 3", "x * 2"),
            "IDEA: hardly wait\n" + edit("sleep(8", "sleep(1"),
        ]
    )
    settings = Settings(
        model=ModelSettings(name="scripted", base_url=server.url),
        budget=Budget(candidates=3),
        steering=Steering(starts={"slow": source(24)}),
    )
    outcome = api.search(problem, settings, CPU, db=store.path)
    lineage = store.candidates.lineage(outcome.best)
    assert [(c.origin, c.status) for c in lineage] == [
        ("user", "ok"),
        ("patch", "wrong"),
        ("repair", "ok"),
        ("patch", "ok"),
    ]
    assert store.candidates.source(lineage[-1].source) == source(1)
    assert store.duels.best(lineage[0].board).id == outcome.best
    assert lineage[1].message[:60] in server.prompts[1]
    assert "Doubling multiplies by two." in server.prompts[2] and "Diagnosis:" in server.prompts[2]
    assert outcome.spend.tokens == 450


def test_tuning_and_composing_give_verified_candidates(problem, store):
    head = 'KNOBS = {"wait": [8, 2]}\nTUNED = {}\n'
    starts = {
        "small": source('(warpkit.choose(KNOBS, TUNED, (n,))["wait"] + 20 * (n == 2000))', head=head),
        "large": source("(40 if n == 1000 else 8)"),
    }
    outcome = api.search(problem, Settings(steering=Steering(starts=starts)), CPU, db=store.path)
    best = store.candidates.get(outcome.best)
    tuned, large = map(store.candidates.get, best.parents)
    assert (best.origin, tuned.origin, large.idea) == ("composed", "tuned", "large")
    assert knobs.tuned(store.candidates.source(tuned.source))[(1000,)] == {"wait": 2}
    assert best.score_us < 0.85 * tuned.score_us


@pytest.mark.parametrize("language", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_prompts_own_example_is_a_valid_candidate(problem, store, language):
    notes = Path(knobs.__file__).with_name("prompts") / f"{language}.md"
    example = re.search(r"```python\n(.*?)```", notes.read_text(), re.S)[1]
    where = CPU if language == "cpp" else api.Where()
    assert api.evaluate(problem, Source(files={"kernel.py": example}), where, db=store.path).status == "ok"


def test_an_unreachable_model_ends_the_command_with_one_line(problem, store, tmp_path):
    (tmp_path / "start.py").write_text(kernel(1))
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/v1"
        options = ["--target", "cpu", "--model", "m", "--base-url", url, "--start", "start.py", "--db", store.path]
        command = [sys.executable, "-c", "from warpwright.cli import main; main()", "search", problem, *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 3 and "Traceback" not in result.stderr
    assert f"cannot reach the model server at {url}" in result.stderr.splitlines()[-1]
    assert store.duels.best(store.runs.get(1).board).origin == "user"
