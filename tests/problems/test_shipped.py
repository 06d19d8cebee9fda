import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from warpwright.candidates import warpkit
from warpwright.candidates.shipped_kernels import FOLDER, shipped
from warpwright.evaluator.client import Evaluator
from warpwright.problems import BUILT_IN, load

# Allowed shapes that leave a remainder in every tile, which the venues' own mostly do not.
AWKWARD = {
    "nvfp4-gemv": [{"m": 128, "k": 192, "l": 2}],
    "mxfp4-mm": [{"m": 67, "n": 48, "k": 320}],
    "gemm-n2048-k4096": [{"m": 5}],
    "scale-align": [{"g": 2, "mn": 75, "s": 67, "major": major} for major in ("row", "mn")],
    "ue8m0-pack": [{"g": 2, "mn": 75, "s": 67, "major": major} for major in ("row", "mn")],
    "ue8m0-pack-grouped": [{"mn": 1028, "groups": 7, "k": 600}, {"mn": 4, "groups": 128, "k": 128}],
}


def faults(name, kernel, last_knobs=False):
    """Run a shipped kernel in this process on the awkward shapes, and list what the check says."""
    problem = load(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "warpkit", warpkit)
        names = runpy.run_path(str(FOLDER / name / f"{kernel}.py"))
        if last_knobs:
            patch.setattr(warpkit, "trial", {knob: values[-1] for knob, values in names["KNOBS"].items()})
        found = []
        for shape in AWKWARD[name]:
            inputs = problem.generate(shape, 0, "cpu", "full")
            expected = problem.reference(inputs)
            bound = problem.bound(inputs, expected, "full")
            found.append(problem.check(inputs, names["custom_kernel"](inputs), expected, bound))
    return list(filter(None, found))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_problem_ships_kernels_that_gpu_mode_would_take(name):
    kernels = shipped(name, "cpu") | shipped(name, "cuda")
    assert {"starter_cpu", "fast_cpu", "starter_gpu"} <= set(kernels)
    assert not any("stream" in text.lower() for source in kernels.values() for text in source.files.values())


@pytest.mark.parametrize("name", BUILT_IN)
def test_cpu_kernels_handle_remainders_and_other_knobs(name):
    assert faults(name, "starter_cpu") == faults(name, "fast_cpu", last_knobs=True) == []


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the portable path is the only one here")
@pytest.mark.parametrize("name", BUILT_IN)
def test_fast_cpu_kernels_are_right_without_avx(name, monkeypatch):
    cpp = warpkit.cpp
    monkeypatch.setattr(warpkit, "cpp", lambda *args, **defines: cpp(*args, ("-march=x86-64",), **defines))
    assert faults(name, "fast_cpu") == []


def test_gpu_starters_are_right_in_tritons_interpreter():
    triton = pytest.importorskip("triton", minversion="3.7", reason="older interpreters fail on run-time loop bounds")
    code = (
        f"import runpy; tests = runpy.run_path({str(Path(__file__))!r}); "
        "print([fault for name in tests['AWKWARD'] for fault in tests['faults'](name, 'starter_gpu')])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"})
    assert printed == b"[]\n", triton.__version__


@pytest.mark.parametrize("target", ["cpu", pytest.param(None, marks=pytest.mark.gpu, id="gpu")])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_shipped_kernel_is_ok_in_the_evaluator(name, target):
    with Evaluator(name, target) as evaluator:
        kernels = shipped(name, evaluator.setup.hardware.kind)
        verdicts = {kernel: evaluator.evaluate(source) for kernel, source in kernels.items()}
    assert {
        kernel: (verdict.status, verdict.message) for kernel, verdict in verdicts.items() if verdict.status != "ok"
    } == {}
    assert verdicts
