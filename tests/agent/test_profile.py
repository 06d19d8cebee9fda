import subprocess
import sys

import pytest
from scripted import HOPPER

from warpwright.agent.profile import profile
from warpwright.records import Binary, Launch, ShapeResult, Verdict

MAIN = {"name": "main", "time_us": 40, "grid": [1056, 1, 1], "block": [256, 1, 1], "registers": 32}


def shape(time_us=40, floor_us=20, flops=0, launches=(MAIN,)):
    figures = {"bytes": 60_000_000, "flops": flops, "baseline_us": 99, "spread_us": 0, "launch_us": 5, "calls": 9}
    return ShapeResult(shape={"m": floor_us}, time_us=time_us, floor_us=floor_us, launches=list(launches), **figures)


def lines(shapes, counters=None, **binary):
    binaries = [Binary(**{"name": "main", "arch": "sm_90", "instructions": {"LDG.E.128": 4}} | binary)]
    return profile(Verdict(status="ok", score_us=1, shapes=shapes, binaries=binaries), HOPPER, counters)


def test_the_profile_gives_rates_launches_and_instructions():
    assert lines([shape(flops=4 * 10**8)], spill_bytes=0)[:3] == [
        "m=20: 40.0 µs, 50% of the floor's speed (20.0 µs), 1500 GB/s, 10.0 TFLOP/s",
        "  main: 40.0 µs, 1056 blocks of 256 threads, 32 registers, 1.00 waves at 8 blocks an SM",
        "main for sm_90: no spills, 4 LDG.E.128",
    ]


@pytest.mark.parametrize(
    ("shapes", "facts", "words"),
    [
        ([shape(20.2)], {}, "at its floor"),
        ([shape(2)], {}, "no bound"),
        ([shape()], {"spill_bytes": 64}, "spill"),
        ([shape()], {"instructions": {"LDG.E.U8": 16}}, "no global load is 16 bytes"),
        ([shape(flops=10**11)], {}, "no matrix instruction"),
        ([shape(launches=[MAIN | {"grid": [56]}])], {}, "56 blocks leave"),
        ([shape(launches=[MAIN | {"grid": [1200]}])], {}, "1.14 waves"),
        ([shape(launches=[MAIN | {"time_us": 25}, Launch(name="fill", time_us=9)])], {}, "fuse"),
        ([shape(14, 10), shape(44, 40)], {}, "4.00 µs of the excess does not grow"),
        ([shape(20, 10), shape(80, 40)], {}, "instructions per byte and at bytes in flight"),
    ],
)
def test_the_diagnosis_names_the_cause(shapes, facts, words):
    assert words in lines(shapes, **facts)[-1]


def test_counters_are_shortened_and_inform_the_diagnosis():
    counters = {
        "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": 45,
        "sm__throughput.avg.pct_of_peak_sustained_elapsed": 88,
        "smsp__average_warps_issue_stalled_math_pipe_throttle_per_issue_active.ratio": 3.2,
    }
    *_, line, diagnosis = lines([shape()], counters)
    assert line.endswith("DRAM 45% of peak, SM 88%; warps stalled per issue: math_pipe_throttle 3.2")
    assert "cut instructions per byte" in diagnosis


def test_a_failure_has_no_profile():
    assert profile(Verdict(status="wrong"), HOPPER) == []


def test_asking_imports_nothing_heavy():
    code = "import sys, warpwright.agent.exchange; sys.exit(bool({'torch', 'openai', 'optuna'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
