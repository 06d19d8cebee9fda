"""How busy the search keeps an evaluator, and what the loop itself costs. The model and the timings are scripted.

python benchmarks/search.py [--latency 20] [--evaluation 0.4] [--concurrency 64] [--seconds 120] [--stored 10000]
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "agent"))

from scripted import HOPPER, Raw, ScriptedEvaluator, Server, chat, rewrite, source

from warpwright.agent.model import Model, Reply
from warpwright.agent.search import search
from warpwright.agent.settings import Budget, ModelSettings, Settings, Steering
from warpwright.db import Store

# The size of a real kernel: 8 KB of source, with knobs to parse and nothing to tune.
HEAD = (
    'KNOBS = {"ROWS": [4]}\nTUNED = {}\nSOURCE = """\n' + "acc = fmaf(a[i], b[i], acc);  // one line\n" * 200 + '"""\n'
)


def reply(draw):
    return rewrite(f"{draw.random()} / 0" if draw.random() < 0.2 else draw.uniform(20, 200), HEAD)


def run(store, evaluator, url, concurrency, notify=lambda event: None, **budget):
    settings = Settings(
        model=ModelSettings(name="scripted", base_url=url),
        budget=Budget(**budget),
        steering=Steering(starts={"start": source(100, HEAD)}),
        concurrency=concurrency,
    )
    return search(store, evaluator.open, "toy", None, None, settings, notify)


def utilisation(folder, options):
    """From the first reply's evaluation, before which there is nothing to evaluate, to the last."""
    draw, marks = random.Random(0), []
    server = Server(lambda request, number: Raw(200, chat(reply(draw)).body, delay=options.latency))
    evaluator = ScriptedEvaluator(options.evaluation, HOPPER)

    def mark(event):
        if event.id:
            marks.append((time.monotonic(), evaluator.device_seconds))

    with Store(folder / "busy.db") as store:
        candidates = round(options.seconds / options.evaluation)
        outcome = run(store, evaluator, server.url, options.concurrency, mark, candidates=candidates)
    server.close()
    (start, before), (end, after) = marks[1], marks[-1]
    print(
        f"A model that takes {options.latency:g} s, {options.concurrency} in flight, "
        f"{options.evaluation:g} s a verdict: "
        f"the evaluator is busy {(after - before) / (end - start):.1%} of the time after the first reply (target 85%), "
        f"and {after / outcome.spend.seconds:.1%} of the whole {outcome.spend.seconds:.0f} s"
    )


def overhead(folder, options):
    """Wall time with a model and an evaluator that answer at once, so that all of it is the loop's and the store's."""
    draw, evaluator = random.Random(1), ScriptedEvaluator(hardware=HOPPER)
    Model.complete = lambda *arguments: Reply(reply(draw), False, 100, 50)
    with Store(folder / "large.db") as store:
        run(store, evaluator, "http://127.0.0.1/unused", 1, candidates=options.stored)
        started, marks = time.monotonic(), []

        def mark(event):
            if event.id:
                marks.append(time.monotonic())

        run(store, evaluator, "http://127.0.0.1/unused", 1, mark, candidates=1000)
        each_ms = (marks[-1] - marks[0]) / (len(marks) - 1) * 1e3
        print(
            f"With {options.stored:,} candidates stored, the loop costs {each_ms:.1f} ms a candidate (target 10), "
            f"after {marks[0] - started:.2f} s to load the tree"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    defaults = {"latency": 20.0, "evaluation": 0.4, "concurrency": 64, "seconds": 120.0, "stored": 10_000}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        utilisation(Path(scratch), options)
        overhead(Path(scratch), options)
