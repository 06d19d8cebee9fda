"""How long the report takes to write and to open, on a store of 10,000 candidates with texts of a real size.

python benchmarks/report.py [SHAPES [STORE]]

It needs Playwright, and Chromium on PATH. A STORE is kept, and reused if it exists.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from store import made_up_setup

from warpwright.candidates.shipped_kernels import shipped
from warpwright.db import Candidate, Store, Usage
from warpwright.records import ENTRY, Binary, Duel, Launch, Shape, ShapeResult, Source, Verdict, aggregate

CANDIDATES = 10_000
PROMPTS = Path(__file__).parents[1] / "src/warpwright/agent/prompts"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def verdict(time_us: float, shapes: list[Shape], generator: random.Random) -> Verdict:
    """As a GPU gives it: noisy times, and for each shape one launch."""
    results = []
    for n, shape in enumerate(shapes, 1):
        ours, spread_us, launch_us = (n * time_us * generator.uniform(0.95, 1.05), *map(generator.expovariate, (9, 1)))
        launch = Launch(name="gemm", time_us=ours, grid=[132, 1, 1], block=[256, 1, 1], registers=96, occupancy=0.25)
        figures = {"bytes": n * 10**7, "flops": n * 10**8, "baseline_us": n * 900 / 7, "floor_us": n * 34 / 7}
        figures |= {"time_us": ours, "spread_us": spread_us, "launch_us": launch_us}
        results.append(ShapeResult(shape=shape, calls=30, launches=[launch], **figures))
    binary = Binary(name="gemm", arch="sm_90", registers=96, spill_bytes=0, instructions={"HGMMA": 8, "LDG.E.128": 4})
    score_us = aggregate([result.time_us for result in results], "geom")
    return Verdict(status="ok", score_us=score_us, shapes=results, binaries=[binary])


def fill(path: Path, shapes: list[Shape]) -> None:
    """Each candidate changes five lines of a CUDA kernel; one in five, a third of them. A prompt holds its parent."""
    setup, generator = made_up_setup(shapes), random.Random(0)
    brief = "\n".join(file.read_text() for file in sorted(PROMPTS.rglob("*.md")))
    start = shipped("nvfp4-gemv", "cuda")["fast_cuda"].files[ENTRY]
    words = brief.split()
    leaders: list[tuple[float, str, Candidate]] = []
    with Store(path) as store:
        store.boards.add(setup)
        run, best, best_us = store.runs.start(setup.board, {}, {}).id, None, float("inf")
        for _ in range(CANDIDATES):
            time_us, text, parent = generator.choice(leaders) if leaders else (200.0, start, None)
            prompt = f"{brief}\n\n{text}\n\n{' '.join(generator.choices(words, k=150))}"
            lines, rewrite = text.split("\n"), generator.random() < 0.2
            picked = [n for n in generator.sample(range(len(lines)), len(lines) // 3 if rewrite else 5) if lines[n]]
            for n in picked:
                lines[n] = f"{lines[n].partition('  // ')[0]}  // {generator.choice(words)}"
            text, idea = "\n".join(lines), " ".join(generator.choices(words, k=12))
            origin, parents = "rewrite" if rewrite else "patch", [parent.id] if parent else []
            call = store.calls.reserve(run, origin, parents, [{"role": "user", "content": prompt}], model="made-up").id
            reply = f"IDEA: {idea}\n\n" + (text if rewrite else "\n".join(lines[n] for n in picked))
            store.calls.reply(call, reply, "stop", Usage(len(prompt) // 4, len(reply) // 4, cost=0.02))
            source = Source(files={ENTRY: text})
            candidate = store.candidates.add(setup.board, source, origin, idea, parents, run=run, call=call)
            if parent and generator.random() < 0.25:
                store.evaluations.record(candidate, setup.key, Verdict(status="wrong", message="element 3 is 1, not 2"))
                continue
            time_us = 5.5 + (time_us - 5.5) * generator.lognormvariate(0.25, 0.3) + generator.expovariate(3)
            store.evaluations.record(candidate, setup.key, result := verdict(time_us, shapes, generator))
            leaders = sorted([*leaders, (time_us, text, candidate)])[:3]
            if time_us < best_us * 0.99:
                store.duels.record(candidate, best, setup.key, Duel(verdict=result, won=True))
                best, best_us = candidate, time_us
        store.runs.update(run, 3600, "Stopped.")


def write_seconds(store: Path, page: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "warpwright", "report", "--db", str(store), "-o", str(page)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def open_seconds(page: Path) -> float:
    """From asking a fresh browser for the file until the tree, the best's verdict and both charts are drawn."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        tab = browser.new_page(viewport={"width": 1440, "height": 1080})
        started = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("body[data-drawn]")
        return time.perf_counter() - started


def main() -> None:
    shapes: list[Shape] = [{"m": 8 * n, "n": 2048, "k": 4096} for n in range(int(sys.argv[1]) if sys.argv[1:] else 29)]
    with tempfile.TemporaryDirectory() as folder:
        store, page = Path(sys.argv[2] if sys.argv[2:] else f"{folder}/big.db"), Path(folder, "report.html")
        if not store.exists():
            fill(store, shapes)
        written = min(write_seconds(store, page) for _ in range(3))
        print(f"store {store.stat().st_size / 1e6:.0f} MB, page {page.stat().st_size / 1e6:.0f} MB")
        print(f"write  {written:.2f} s  (target 5)")
        print(f"open   {min(open_seconds(page) for _ in range(3)):.2f} s  (target 3)")


if __name__ == "__main__":
    main()
