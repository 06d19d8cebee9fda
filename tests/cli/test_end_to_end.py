"""The commands as a user runs them, with the real evaluator on the CPU."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

PROBLEM = """
import torch

SHAPES = [{"n": 4096}]

def inputs(device, n):
    return (torch.randn(n, device=device),)

def reference(data):
    return data[0] * 2
"""
KERNEL = "from task import input_t\n\ndef custom_kernel(data: input_t):\n    return data[0] + data[0]\n"


@pytest.fixture
def problem():
    Path("my problem.py").write_text(PROBLEM)
    Path("twice.py").write_text(KERNEL)
    return "my problem.py"


def test_a_search_with_no_gpu_and_no_key_gives_a_best_that_exports(shell):
    search = shell("search", "nvfp4-gemv", "--target", "cpu", "--max-time", "15s", "--json")
    assert search.code == 0, search.err
    assert "no model" in search.err.lower()
    assert "\x1b" not in search.err
    best = shell("best", "nvfp4-gemv", "--json").json
    assert (best["id"], best["status"], best["duel"]["won"]) == (search.json["best"], "ok", True)
    assert shell("lineage", best["id"], "--json").json[0]["origin"] == "shipped"

    export = shell("export", "nvfp4-gemv", "--format", "gpumode", "-o", "submission.py", "--json")
    assert export.code == 0, export.err
    assert export.json["verdict"]["status"] == "ok"
    assert "has not run on the venue's GPU (B200)" in export.json["notes"][0]
    script = "import sys; sys.modules['warpwright'] = None; from submission import custom_kernel"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_eval_records_verdicts_and_lineage_and_exits_by_status(cli, problem):
    first = cli("eval", problem, "twice.py", "--target", "cpu", "--json")
    assert (first.code, first.json["status"], first.json["best"]) == (0, "ok", True)
    Path("thrice.py").write_text(KERNEL.replace("data[0] + data[0]", "data[0] * 3"))
    wrong = cli("eval", problem, "thrice.py", "--target", "cpu", "--parent", first.json["id"][:6], "--json")
    assert (wrong.code, wrong.json["status"], wrong.json["score_us"]) == (1, "wrong", None)
    assert [step["idea"] for step in cli("lineage", wrong.json["id"], "--json").json] == ["twice.py", "thrice.py"]


def test_an_export_that_fails_as_written_is_not_written(cli, problem, folder):
    Path("twice.py").write_text(KERNEL + "assert 'POP' + 'CORN' not in open(__file__).read()\n")
    assert cli("eval", problem, "twice.py", "--target", "cpu").code == 0
    assert cli("export", problem, "--leaderboard", "toy").refused(1, "fails as exported")
    assert sorted(path.name for path in folder.iterdir()) == [problem, "twice.py", "warpwright.db"]


def test_an_unreachable_model_gets_one_line_and_loses_nothing(shell, problem):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and never listening
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        done = shell("search", problem, "--target", "cpu", "--start", "twice.py", "--model", "m", "--base-url", url)
    [error] = [line for line in done.err.splitlines() if line.startswith("warpwright:")]
    assert (done.code, done.out) == (3, "")
    assert url in error
    assert "Traceback" not in done.err
    assert shell("runs").code == 0


def test_ask_and_tell_carry_a_search_through_files(cli, problem):
    asked = cli("ask", problem, "--target", "cpu", "--start", "twice.py", "-n", 1, "--json")
    [prompt] = map(Path, asked.json["prompts"])
    assert "custom_kernel" in prompt.read_text()
    reply = "Multiply.\n```python\ndef custom_kernel(data):\n    return data[0] * 2\n```\n"
    prompt.with_name(prompt.name.replace("prompt", "reply")).write_text(reply)
    assert cli("tell").code == 0
    [child] = [candidate for candidate in cli("candidates", problem, "--json").json if candidate["parents"]]
    assert (child["status"], cli("show", child["id"], "--json").json["reply"]) == ("ok", reply)


@pytest.mark.parametrize(
    ("number", "command"), [(signal.SIGINT, ["search", "--start", "hang.py"]), (signal.SIGTERM, ["eval", "hang.py"])]
)
def test_a_signal_ends_a_command_cleanly(cli, problem, number, command):
    Path("hang.py").write_text("import time\ntime.sleep(1000)\n")
    arguments = [sys.executable, "-m", "warpwright", command[0], problem, *command[1:], "--target", "cpu"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            while '"status": null' not in cli("candidates", problem, "--json").out:
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.2)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    assert errors.endswith("everything that finished is in the store\n")
    assert children
    assert [child for child in psutil.wait_procs(children, timeout=5)[1] if child.status() != "zombie"] == []


def test_two_searches_share_a_store_while_it_is_read(cli, problem):
    Path("slow.py").write_text("import time\n" + KERNEL.replace("    return", "    time.sleep(0.02)\n    return"))
    command = [sys.executable, "-m", "warpwright", "search", problem, "--target", "cpu", "--start"]
    with subprocess.Popen([*command, "slow.py"]) as one, subprocess.Popen([*command, "twice.py"]) as other:
        while one.poll() is None or other.poll() is None:
            assert {cli(*words).code for words in (["best", problem], ["runs"], ["report"])} <= {0, 1}
            time.sleep(0.5)
    assert (one.returncode, other.returncode) == (0, 0)
    assert [run["spend"]["candidates"] for run in cli("runs", "--json").json] == [1, 1]
    found = [(c["idea"], c["status"], c["best"]) for c in cli("candidates", problem, "--json").json]
    assert found == [("twice.py", "ok", True), ("slow.py", "ok", False)]
