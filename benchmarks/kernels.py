"""Prints the shipped kernels of built-in problems beside the baseline and the floor, all measured in this run.

python benchmarks/kernels.py [PROBLEM ...] [--data full venue] [--also FILE ...] [--target T]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tabulate import tabulate

from warpwright.candidates.files import read_source
from warpwright.candidates.shipped_kernels import shelf, shipped
from warpwright.evaluator.client import Evaluator
from warpwright.problems import BUILT_IN, load
from warpwright.records import ENTRY, Source, aggregate, shape_label

LAYOUTS = ("scale-align", "ue8m0-pack", "ue8m0-pack-grouped")
# The output has another axis, since the audit refuses a problem that returning the input would pass.
COPY = """import torch
SHAPES = {shapes}
def inputs(device, index, n): return (torch.rand(n, device=device),)
def reference(data): return data[0].clone()[None]
"""


def copy_times(setup, target):
    """For each shape, the faster of the driver's copy of the input and a kernel's."""
    problem = load(setup.brief.name)
    sizes = [problem.generate(shape, 0, "cpu", "full")[0].numel() for shape in setup.brief.benchmarks]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plain_copy.py")
        path.write_text(COPY.format(shapes=[{"index": index, "n": n} for index, n in enumerate(sizes)]))
        with Evaluator(str(path), target) as evaluator:
            verdict = evaluator.evaluate(Source(files={ENTRY: "def custom_kernel(data): return (data[0] * 1)[None]"}))
    return [min(shape.time_us, shape.baseline_us) for shape in verdict.shapes]


def uses_library(verdict, shape):
    """Whether the shape's longest launch is none that the candidate compiled."""
    return bool(shape.launches) and shape.launches[0].name not in {binary.name for binary in verdict.binaries}


def report(evaluator, verdicts, target):
    setup, yardsticks = evaluator.setup, evaluator.yardsticks()
    timed = {name: verdict for name, verdict in verdicts.items() if verdict.status == "ok"}
    columns = {"floor": [y.floor_us for y in yardsticks], "baseline": [y.baseline_us for y in yardsticks]}
    if setup.brief.name in LAYOUTS and setup.hardware.kind != "cpu":
        columns["copy"] = copy_times(setup, target)
    yardstick_names = list(columns)
    columns |= {name: [shape.time_us for shape in verdict.shapes] for name, verdict in timed.items()}
    columns = {name: [*times, aggregate(times, setup.brief.ranking)] for name, times in columns.items()}
    table = {"": [*(shape_label(y.shape) for y in yardsticks), "score"], **columns}
    if best := min(timed, key=lambda name: timed[name].score_us, default=None):
        for name in yardstick_names:
            table[f"{name} / {best}"] = [
                theirs / ours for theirs, ours in zip(columns[name], columns[best], strict=True)
            ]
        if any(calls := [uses_library(timed[best], shape) for shape in timed[best].shapes]):
            table[f"{best} calls a library"] = ["yes" * call for call in calls]
    print(f"\n{setup.brief.name} on {setup.hardware.name}, {setup.data} data, in microseconds")
    print(tabulate(table, "keys", floatfmt=["", *(".2f" if name in columns else ".3f" for name in list(table)[1:])]))
    for name, verdict in verdicts.items():
        if name not in timed:
            print(f"{name}: {verdict.status}: {verdict.message}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(BUILT_IN))
    parser.add_argument("--data", nargs="+", default=[None])
    parser.add_argument("--also", nargs="+", type=Path, default=[], help="other kernels to compare with")
    parser.add_argument("--target")
    options = parser.parse_args()
    others = {path.stem: read_source(path) for path in options.also}
    for problem in options.problems:
        with ExitStack() as stack, ThreadPoolExecutor(32) as pool:
            started = []
            for data in options.data:
                evaluator = stack.enter_context(Evaluator(problem, options.target, data=data, timeout=600))
                setup = evaluator.setup
                ours = shipped(shelf(setup.brief), setup.hardware.kind, setup.hardware.arch)
                verdicts = dict(zip(ours, pool.map(evaluator.evaluate, ours.values()), strict=True))
                # These may take minutes to compile, so the next kind of data does not wait for them.
                pending = {name: pool.submit(evaluator.evaluate, source) for name, source in others.items()}
                started.append((evaluator, verdicts, pending))
            for evaluator, verdicts, pending in started:
                results = verdicts | {name: future.result() for name, future in pending.items()}
                report(evaluator, results, options.target)


if __name__ == "__main__":
    main()
