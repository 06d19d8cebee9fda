"""How busy one driver keeps many workers. The search, store, pool and links are real; devices and model are simulated.

python benchmarks/scale.py [--workers 32] [--evaluation 0.4] [--latency 0.2] [--concurrency 0] [--seconds 30]
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "agent"))

from scripted import Raw, Server, chat, rewrite  # noqa: E402
from search import HEAD, run  # noqa: E402

from warpwright.db import Store  # noqa: E402
from warpwright.evaluator import launch  # noqa: E402
from warpwright.evaluator.client import Job  # noqa: E402
from warpwright.evaluator.link import Pipe  # noqa: E402
from warpwright.evaluator.pool import Pool, Seat  # noqa: E402

TARGET = 0.9


def model(latency, urls):
    """A plateau, which is the hard case: one reply in five scores just below the best, and so is owed a duel."""
    draw = random.Random(0)

    def answer(request, number):
        luck = draw.random()
        time_us = "1 / 0" if luck < 0.2 else draw.uniform(99, 100) if luck < 0.4 else draw.uniform(101, 200)
        time_us = 100 * 0.97 ** (number // 500) if number % 500 == 0 else f"{time_us} * 0.97 ** {number // 500}"
        return Raw(200, chat(rewrite(time_us, f"{HEAD}# {number}")).body, delay=latency)

    server = Server(answer)
    urls.put(server.url)
    threading.Event().wait()


def measure(folder, url, options):
    judge = [sys.executable, str(TESTS / "scale/simulated_judge.py"), str(options.evaluation)]
    seats = {f"worker {n}": Seat(partial(Pipe, judge, launch.environment())) for n in range(options.workers)}
    with Store(folder / "scale.db") as store, Pool(Job("toy"), lambda: seats) as pool:
        while pool.devices < options.workers:
            time.sleep(0.1)
        marks = []

        def mark(event):
            if event.id:
                marks.append((time.monotonic(), pool.device_seconds, time.process_time()))

        pool.open = lambda *arguments: pool
        run(store, pool, url, options.concurrency or None, mark, seconds=options.seconds)
        duels = store.db.value("select count(*) from duels")
    # From the first reply's verdict to the last call that the time limit let begin.
    steady = [row for row in marks[1:] if row[0] < marks[0][0] + options.seconds - 3 - options.latency]
    seconds, held, cpu = (last - first for first, last in zip(steady[0], steady[-1], strict=True))
    busy = held / seconds / options.workers
    print(
        f"{options.workers} workers at {options.evaluation:g} s a verdict, a model that takes {options.latency:g} s: "
        f"busy {busy:.1%} of {seconds:.0f} s (target {TARGET:.0%}). {len(marks):,} candidates and {duels:,} duels; "
        f"the driver used {cpu / len(steady) * 1e3:.1f} ms of CPU a candidate, or {cpu / seconds:.0%} of one core"
    )
    return busy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    defaults = {"workers": 32, "evaluation": 0.4, "latency": 0.2, "concurrency": 0, "seconds": 30.0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options, urls = parser.parse_args(), multiprocessing.SimpleQueue()
    multiprocessing.Process(target=model, args=(options.latency, urls), daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(measure(Path(scratch), urls.get(), options) < TARGET)
