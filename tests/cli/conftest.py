import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from warpwright.cli.app import run
from warpwright.db import Store, Usage
from warpwright.records import Brief, Duel, Hardware, Setup, ShapeResult, Source, Venue, Verdict

HOSTILE = "[bold red]x[/oops] :smile: \x1b]0;title\x07\x1b[2J\x9b\u202e"


class Finished(SimpleNamespace):
    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, code, words):
        return (self.code, self.out, self.err.count("\n")) == (code, "", 1) and words in self.err


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "WARPWRIGHT_"))]:
        monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def command(*arguments):
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return Finished(code=code, out=out, err=err)

    return command


@pytest.fixture
def shell():
    """Runs a command as a user does."""

    def command(*arguments):
        command = [sys.executable, "-m", "warpwright", *map(str, arguments)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
        return Finished(code=done.returncode, out=done.stdout, err=done.stderr)

    return command


def timed(time_us):
    figures = {"bytes": 64, "flops": 0, "spread_us": 0.1, "launch_us": 3.5, "calls": 10}
    shapes = [
        ShapeResult(shape={"m": m}, time_us=time_us * scale, baseline_us=40 * scale, floor_us=4 * scale, **figures)
        for m, scale in ((1, 0.5), (4, 2))
    ]
    return Verdict(status="ok", score_us=time_us, shapes=shapes)


@pytest.fixture
def history(folder):
    """A store with a search on an H100, of a problem whose file is gone, and a later compilation for a B200."""
    venue = Venue(name="gpumode", leaderboard="toy_v1", gpu="NVIDIA")
    shapes = [{"m": 1}, {"m": 4}]
    brief = Brief(name="toy", version="1", description="", tests=[], benchmarks=shapes, baseline="cuBLAS", venue=venue)
    with Store("warpwright.db") as store:

        def board(**hardware):
            hardware = Hardware(kind="cuda", cores=100, **hardware)
            setup = Setup(brief=brief, hardware=hardware, data="full", timer="cupti", libraries={"torch": "2.13"})
            store.boards.add(setup)
            store.boards.locate(setup.board, str(folder / "toy.py"), None)
            return setup

        def add(setup, text, verdict, *details, wins=False, **links):
            source = Source(files={"kernel.py": f"def custom_kernel(data):\n    return {text}\n"})
            candidate, best = (
                store.candidates.add(setup.board, source, *details, **links),
                store.duels.best(setup.board),
            )
            store.evaluations.record(candidate, setup.key, verdict)
            if wins:
                duel = Duel(verdict=verdict, won=True, best_us=best and best.score_us, noise=0.01)
                store.duels.record(candidate, best, setup.key, duel)
            return candidate.id

        h100 = board(name="NVIDIA H100 80GB HBM3", arch="sm_90")
        run = store.runs.start(h100.board, {}, {"candidates": 3}).id
        root = add(h100, "1", timed(20), "shipped", "the starter", wins=True, run=run)
        failure = Verdict(status="wrong", message=HOSTILE, output=HOSTILE)
        broken = add(h100, f"2  # {HOSTILE}", failure, "patch", HOSTILE, [root], run=run)
        call = store.calls.reserve(run, "repair", [broken], [{"role": "user", "content": "mend it"}], model="m1").id
        store.calls.reply(call, HOSTILE, "stop", Usage(1000, 234, cost=0.5))
        best = add(h100, "3", timed(5), "repair", "wider loads", [broken], wins=True, run=run, call=call)
        lucky = add(h100, "4  # stream", timed(4), "patch", "won no duel", [best], run=run)
        store.runs.update(run, 75, "candidates")
        compiled = add(board(name="NVIDIA B200", arch="sm_100", present=False), "5", Verdict(status="compiled"), "user")
    return SimpleNamespace(root=root, broken=broken, best=best, lucky=lucky, compiled=compiled)
