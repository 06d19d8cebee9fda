"""Prints the shipped kernels of built-in problems beside the baseline and the floor, all measured in this run.

python benchmarks/kernels.py [PROBLEM ...] [--data full venue] [--also FILE ...] [--target T]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tabulate import tabulate

from warpwright.candidates.files import read_source
from warpwright.candidates.shipped_kernels import shipped
from warpwright.evaluator.client import Evaluator
from warpwright.problems import BUILT_IN
from warpwright.records import aggregate, shape_label


def report(evaluator, verdicts):
    setup, yardsticks = evaluator.setup, evaluator.yardsticks()
    print(f"\n{setup.brief.name} on {setup.hardware.name}, {setup.data} data, in microseconds")
    columns = {"floor": [y.floor_us for y in yardsticks], "baseline": [y.baseline_us for y in yardsticks]}
    columns |= {name: [shape.time_us for shape in v.shapes] for name, v in verdicts.items() if v.status == "ok"}
    scores = [aggregate(times, setup.brief.ranking) for times in columns.values()]
    rows = [[shape_label(y.shape), *times] for y, *times in zip(yardsticks, *columns.values(), strict=True)]
    rows += [["score", *scores], ["% of the floor", *(100 * scores[0] / score for score in scores)]]
    rows += [["times the baseline", *(scores[1] / score for score in scores)]]
    print(tabulate(rows, ["", *columns], floatfmt=".2f"))
    for name, verdict in verdicts.items():
        if verdict.status != "ok":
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
                ours = shipped(problem, evaluator.setup.hardware.kind, evaluator.setup.hardware.arch)
                verdicts = dict(zip(ours, pool.map(evaluator.evaluate, ours.values()), strict=True))
                # These may take minutes to compile, so the next kind of data does not wait for them.
                pending = {name: pool.submit(evaluator.evaluate, source) for name, source in others.items()}
                started.append((evaluator, verdicts, pending))
            for evaluator, verdicts, pending in started:
                report(evaluator, verdicts | {name: future.result() for name, future in pending.items()})


if __name__ == "__main__":
    main()
