import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from warpwright.db import Store

CONTRACT = {"id", "status", "score_us", "message", "shapes"}


def test_best_is_the_duel_winner_with_its_ratios_checks_and_cost(cli, history):
    best = cli("best", "toy.py", "--json").json
    assert set(best) >= CONTRACT
    assert (best["id"], best["score_us"], best["rival"]) == (history.best, 5, history.root)
    text = cli("best", "toy").out
    assert re.search(r"m=4 +10.00 +80.00 +8.00x +8.00 +80% +3.50", text)
    assert re.search(r"geometric mean +5.00 +40.00 +8.00x +4.00 +80%", text)
    assert f"beat {history.root}" in text
    assert "1 model call, 1,234 tokens, cost $0.50 (m1)" in text


def test_best_says_how_long_its_run_had_lasted(cli, history):
    with Store("warpwright.db") as store:
        store.db.update("runs", 1, started_at=store.candidates.get(history.best).created_at - 62)
    assert "candidate 3 of run 1, proposed within 1m02s" in cli("best", "toy").out


def test_a_target_chooses_the_board(cli, history):
    assert cli("best", "toy", "--target", "H100", "--json").json["id"] == history.best
    assert cli("best", "toy", "--target", "b200").refused(1, f"{history.compiled} is compiled")
    assert cli("best", "toy", "--target", "cpu").refused(1, "only on: NVIDIA B200")
    assert cli("best", "toy", "--data", "venue").refused(1, "full data")
    assert cli("best", "nvfp4-gemv").refused(1, "the problems in it: toy")


def test_candidates_are_listed_fastest_first(cli, history):
    listed = cli("candidates", "toy", "--target", "h100", "--json").json
    assert [c["id"] for c in listed] == [history.lucky, history.best, history.root, history.broken]
    assert [c["best"] for c in listed] == [False, True, False, False]
    assert all(set(c) >= CONTRACT for c in listed)
    assert cli("candidates", "toy", "--target", "h100", "--limit", 2, "--json").json == listed[:2]


def test_lineage_starts_at_the_root_and_gives_each_gain(cli, history):
    steps = cli("lineage", history.lucky[:7], "--json").json
    assert [(step["id"], step["status"], step["gain"]) for step in steps] == [
        (history.root, "ok", None),
        (history.broken, "wrong", None),
        (history.best, "ok", 4),
        (history.lucky, "ok", 1.25),
    ]
    text = cli("lineage", history.lucky).out
    assert re.search(r"1.25x +100% +patch +won no duel", text)
    assert text.endswith("From 20.00 to 4.00 µs in 3 steps: 5.00x\n")


def test_show_adds_the_files_and_the_transcript(cli, history):
    shown = cli("show", history.best[:7], "--json").json
    assert shown["files"] == {"kernel.py": "def custom_kernel(data):\n    return 3\n"}
    assert "mend it" in cli("show", history.best, "--transcript").out
    assert cli("show", history.broken, "--json").json["score_us"] is None


def test_diff_is_against_the_parent_or_another_candidate(cli, history):
    assert "-    return 3\n+    return 4" in cli("diff", history.lucky).out
    assert "-    return 1\n+    return 3" in cli("diff", history.root, history.best, "--json").json["diff"]
    assert cli("diff", history.root).out.startswith("--- /dev/null\n+++ b/kernel.py\n")


def test_runs_give_their_spend_and_best(cli, history):
    [run] = cli("runs", "--json").json
    assert (run["best"], run["spend"]) == (history.best, {"candidates": 4, "calls": 1, "tokens": 1234, "cost": 0.5})
    assert "1m15s" in cli("runs").out


def test_the_store_is_the_option_else_the_variable(cli, history, monkeypatch):
    os.rename("warpwright.db", "moved.db")
    monkeypatch.setenv("WARPWRIGHT_DB", "moved.db")
    assert cli("runs").code == 0
    assert cli("runs", "--db", "other.db").refused(1, "no store at other.db")


def test_reading_does_not_wait_for_a_writer(cli, history):
    with Store("warpwright.db") as store, store.transaction():
        store.db.query("update candidates set idea = 'uncommitted'")
        assert cli("best", "toy", "--json").json["idea"] == "wider loads"


@pytest.mark.parametrize("command", ["show", "lineage", "diff"])
def test_a_models_words_stay_text_in_a_terminal(history, command):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "warpwright", command, history.broken]
    process = subprocess.Popen(arguments, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    written = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            written += chunk
    text = re.sub(r"\x1b\[[\d;]*m", "", written.decode())
    assert process.wait() == 0
    assert r"[bold red]x[/oops] :smile: \x1b]0;title\x07\x1b[2J\x9b\u202e" in text
    assert not set(text) & set("\x1b\x07\x9b\u202e")


def test_help_and_reading_import_nothing_slow(history):
    commands = [["--help"], ["problems"], ["best", "toy"], ["candidates", "toy"], ["runs"]]
    commands += [[name, history.best] for name in ("show", "lineage", "diff")] + [["report"]]
    script = f"""import sys
from warpwright.cli.app import run
assert [run(command) for command in {commands}] == [0] * {len(commands)}
print({{"torch", "openai", "optuna", "numpy"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


def test_problems_are_listed_and_described(cli):
    assert "nvfp4-gemv" in [problem["name"] for problem in cli("problems", "--json").json]
    assert len(cli("problems", "gemm-n2048-k4096", "--json").json["benchmarks"]) == 29
    assert "leaderboard nvfp4_gemv" in cli("problems", "nvfp4-gemv").out
