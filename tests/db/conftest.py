import time

import pytest

from warpwright.agent.bench import Bench
from warpwright.db import Store
from warpwright.records import Brief, Duel, Hardware, Launch, Setup, ShapeResult, Source, Verdict

SHAPE = {"m": 8, "transposed": True}


def verdict_of(word):
    if not word[0].isdigit():
        return Verdict(status=word, message=f"it was {word}")
    figures = {"bytes": 64, "flops": 128, "baseline_us": 100.0, "floor_us": 1.0, "spread_us": 0.1, "launch_us": 3.0}
    launches = [Launch(name="k", time_us=float(word), grid=[1, 2, 3])]
    result = ShapeResult(shape=SHAPE, time_us=float(word), calls=10, launches=launches, **figures)
    return Verdict(status="ok", score_us=float(word), shapes=[result], seconds=0.5)


class Scripted:
    """An evaluator for sources like "5 6 wrong": the outcomes of their runs in turn, of which the last repeats."""

    devices = 1

    def __init__(self, torch="2.13", name="toy"):
        brief = Brief(name=name, version="1", description="", tests=[], benchmarks=[SHAPE], baseline="torch")
        hardware = Hardware(kind="cpu", name="Toy CPU", arch="x86_64", cores=2)
        self.setup = Setup(brief=brief, hardware=hardware, data="full", timer="wall", libraries={"torch": torch})
        self.runs, self.evaluated, self.duels = {}, [], []
        self.seconds = 0
        self.during_duel = lambda: None

    def run(self, source):
        text = source.files["kernel.py"]
        self.runs[text] = self.runs.get(text, 0) + 1
        time.sleep(self.seconds)
        return verdict_of(text.split()[: self.runs[text]][-1])

    def evaluate(self, source, best=None):
        self.evaluated.append((source.files["kernel.py"], best and best.score_us))
        return self.run(source)

    def duel(self, challenger, best):
        self.during_duel()
        self.duels.append((challenger.files["kernel.py"], best and best.files["kernel.py"]))
        ours, theirs = self.run(challenger), best and self.run(best)
        best_us = theirs and theirs.score_us
        won = ours.status == "ok" and (best_us is None or ours.score_us < best_us * 0.99)
        return Duel(verdict=ours, won=won, best_us=best_us, best_verdict=None if best_us else theirs, noise=0.01)


class ScriptedBench(Bench):
    def submit(self, text, *parents, again=False):
        candidate = self.add(Source(files={"kernel.py": text}), "user", parents=[parent.id for parent in parents])
        return self.evaluate(candidate, again=again)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "my store.db") as store:
        yield store


@pytest.fixture(scope="session")
def new_bench():
    return lambda store, **setup: ScriptedBench(store, Scripted(**setup))


@pytest.fixture
def bench(store, new_bench):
    return new_bench(store)
