"""Prints the evaluator's speed, steadiness and endurance beside their targets. It needs a GPU.

python benchmarks/evaluator.py [speed] [promotion] [endurance]
"""

import itertools
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

import psutil

from warpwright.candidates.shipped_kernels import shipped
from warpwright.evaluator.client import Evaluator
from warpwright.records import ENTRY, Source

HERE = Path(__file__).parent
TEST_DATA = HERE.parent / "tests/evaluator/data"
GEMV = shipped("nvfp4-gemv", "cuda")["fast_cuda"].files[ENTRY]


def candidate(text):
    return Source(files={ENTRY: text})


def gemm(salt):
    """The same kernel, but one that no cache has seen."""
    return candidate((HERE / "triton_gemm.py").read_text().replace("SALT=0", f"SALT={salt}"))


def together(function, items, threads):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def scores(verdicts):
    failed = [verdict.message for verdict in verdicts if verdict.status != "ok"]
    assert not failed, failed
    return [verdict.score_us for verdict in verdicts]


def alone(evaluator, sources):
    """The median seconds of one evaluation, once the evaluator is running."""
    verdicts = [evaluator.evaluate(source) for source in sources]
    scores(verdicts)
    return median(verdict.seconds for verdict in verdicts[1:])


def speed():
    with Evaluator(str(HERE / "workload.py"), "gpu") as evaluator:
        print(evaluator.setup.hardware.name, "with", psutil.cpu_count(), "cores")
        print(f"one new Triton candidate: {alone(evaluator, map(gemm, range(4))):.2f} s (target 2.0)")
        started, held = time.monotonic(), evaluator.device_seconds
        found = scores(together(evaluator.evaluate, map(gemm, range(100, 200)), 12))
        each, held = (time.monotonic() - started) / 100, (evaluator.device_seconds - held) / 100
        print(f"100 of them, 12 in flight: {each:.3f} s each (target 0.4), {held:.3f} s of it on the device")
        for count in (30, 100):
            low, high = (100 * (pick(found[:count]) / median(found[:count]) - 1) for pick in (min, max))
            print(f"the first {count} scores: {median(found[:count]):.2f} us, {low:+.2f}% to {high:+.2f}% (target 1%)")
    with Evaluator("nvfp4-gemv", "gpu") as evaluator:
        sources = [candidate(GEMV.replace("// once,", f"// {salt} once,")) for salt in range(4)]
        print(f"one new NVRTC candidate for nvfp4-gemv: {alone(evaluator, sources):.2f} s (target 1.5)")


def stretched(fraction):
    """The GEMV, with each block idling at its end for a fraction of the time that it has run."""
    wait = f"(clock64() - began) * {round(4096 * fraction)} / 4096"
    idle = f"for (const long long end = clock64() + {wait}; clock64() < end;);"
    text = GEMV.replace("    __shared__ float", "    const long long began = clock64();\n    __shared__ float")
    return candidate(text.replace("    __syncthreads();", f"    __syncthreads();\n    {idle}"))


def promotion():
    with Evaluator("nvfp4-gemv", "gpu") as evaluator:

        def duels(best, count):
            return together(lambda _: evaluator.duel(kernel, best, inspect=False), range(count), 2)

        def gain(results):
            return geometric_mean([result.best_us / result.verdict.score_us for result in results]) - 1

        kernel = stretched(0)
        slower = stretched(0.04 * 0.03 / gain(duels(stretched(0.04), 2)))
        scores([evaluator.evaluate(kernel), evaluator.evaluate(slower)])
        started = time.monotonic()
        print(f"a kernel against itself: promoted {sum(result.won for result in duels(kernel, 30))} of 30 (target 0)")
        results = duels(slower, 30)
        print(f"one {gain(results):.2%} faster: promoted {sum(result.won for result in results)} of 30 (target 29)")
        print(f"a second run: {(time.monotonic() - started) / 60:.2f} s, without NVIDIA's tools")


def usage():
    time.sleep(1.5)  # killed runners are still giving their memory back
    children = psutil.Process().children(recursive=True)
    used = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"], text=True)
    host = sum(child.memory_info().rss for child in children) >> 20
    folders = len(list(Path(tempfile.gettempdir()).glob("warpwright-*/tmp*")))
    return f"{len(children)} processes, {host} MiB on the host, {used.strip()} on the device, {folders} scratch folders"


def endurance():
    corpus = runpy.run_path(str(TEST_DATA / "corpus.py"))
    healthy = corpus["HONEST"]["the reference itself"]
    cases = [case for broken in itertools.islice(itertools.cycle(corpus["BROKEN"].values()), 100)
             for case in (healthy, broken, healthy)]  # fmt: skip
    with Evaluator(str(TEST_DATA / "affine.py"), "gpu", timeout=2) as evaluator:
        normal = evaluator.evaluate(healthy.source)
        print("before:", usage())
        verdicts = together(lambda case: evaluator.evaluate(case.source), cases, 8)
        print("after: ", usage())
    print("closed:", usage())
    for case, verdict in zip(cases, verdicts, strict=True):
        if verdict.status not in (case.outcomes, "timeout" if case is not healthy else "ok"):  # the limit is only 2 s
            print(f"expected {case.outcomes}, got {verdict.status}: {verdict.message[:200]}")
    found = [v.score_us for case, v in zip(cases, verdicts, strict=True) if case is healthy and v.status == "ok"]
    print(f"{len(found)} of 200 healthy ones are ok, at {min(found):.2f} to {max(found):.2f} us", end=" ")
    print(f"({normal.score_us:.2f} alone)")


if __name__ == "__main__":
    parts = {"speed": speed, "promotion": promotion, "endurance": endurance}
    for name in sys.argv[1:] or parts:
        parts[name]()
