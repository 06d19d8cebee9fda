"""How long the commands that only read take, start-up included, on a store of 100,000 candidates.

python benchmarks/store.py [CANDIDATES [STORE]]

A STORE is kept, and reused if it exists.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from warpwright import api
from warpwright.db import Store, Usage
from warpwright.records import Brief, Duel, Hardware, Setup, Shape, ShapeResult, Source, Verdict

PROBLEM = "nvfp4-gemv"
SHAPES: list[Shape] = [{"m": 7168, "k": k, "l": 1} for k in (2048, 7168, 16384)]
STEPS = 200  # how many times the best changes, which is the length of its lineage


def verdict(time_us: float) -> Verdict:
    figures = {"bytes": 10**7, "flops": 10**8, "baseline_us": 900, "floor_us": 5, "spread_us": 0.1, "launch_us": 9}
    shapes = [ShapeResult(shape=shape, time_us=time_us, calls=30, **figures) for shape in SHAPES]
    return Verdict(status="ok", score_us=time_us, shapes=shapes)


def made_up_setup(shapes: list[Shape] = SHAPES) -> Setup:
    brief = Brief(name=PROBLEM, version="1", description="", tests=[], benchmarks=shapes, baseline="PyTorch")
    hardware = Hardware(kind="cuda", name="Made-up GPU", arch="sm_90", cores=132)
    return Setup(brief=brief, hardware=hardware, data="full", timer="none", libraries={})


def fill(path: Path, count: int) -> None:
    """Record one made-up run, with a model call for each candidate."""
    setup = made_up_setup()
    board, environment, generator = setup.board, setup.key, random.Random(0)
    with Store(path) as store:
        store.boards.add(setup)
        run = store.runs.start(board, {}, {}).id
        best, started = None, time.perf_counter()
        for n in range(count):
            parents, wins = [best.id] if best else [], n % max(count // STEPS, 1) == 0
            call = store.calls.reserve(run, "patch", parents, [{"role": "user", "content": "p" * 1000}]).id
            store.calls.reply(call, "r" * 500, "stop", Usage(300, 200, cost=0.001))
            source = Source(files={"kernel.py": f"N = {n}\n" + "x = 1\n" * 200})
            candidate = store.candidates.add(board, source, "patch", f"idea {n}", parents, run=run, call=call)
            result = verdict(100 - 90 * n / count if wins else generator.uniform(100, 200))
            store.evaluations.record(candidate, environment, result)
            if wins:
                store.duels.record(candidate, best, environment, Duel(verdict=result, won=True))
                best = candidate
        each_ms = (time.perf_counter() - started) / count * 1e3
    print(f"{count:,} candidates, {path.stat().st_size / 1e6:.0f} MB, {each_ms:.2f} ms to record each")


def seconds(arguments: list[str], folder: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "warpwright", *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = Path(sys.argv[2] if sys.argv[2:] else f"{folder}/big.db").absolute()
        if not store.exists():
            fill(store, int(sys.argv[1]) if sys.argv[1:] else 100_000)
        best = api.best(PROBLEM, db=store).id
        reading = [["best", PROBLEM], ["show", best], ["lineage", best], ["runs"], ["candidates", PROBLEM]]
        for command in [["--help"], *([*command, "--db", str(store)] for command in reading)]:
            print(f"{command[0]:<12}{min(seconds(command, folder) for _ in range(7)):.2f} s")


if __name__ == "__main__":
    main()
