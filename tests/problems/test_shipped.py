import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from warpwright.agent import knobs
from warpwright.candidates import warpkit
from warpwright.candidates.files import read_source
from warpwright.candidates.shipped_kernels import FOLDER, shelf, shipped
from warpwright.evaluator import hardware, inspection
from warpwright.evaluator.client import Evaluator
from warpwright.problems import BUILT_IN, load
from warpwright.records import Venue

TRIMUL = "gpumode-trimul"
PROBLEMS = {name: name for name in BUILT_IN} | {TRIMUL: str(Path(__file__).parent / "data/triangle.py")}
# Allowed shapes that leave a remainder in every tile, which the venues' own mostly do not.
AWKWARD = {
    "nvfp4-gemv": [{"m": 128, "k": 192, "l": 2}],
    "mxfp4-mm": [{"m": 67, "n": 48, "k": 320}, {"m": 5, "n": 16, "k": 2112}],
    "gemm-n2048-k4096": [{"m": 5}],
    "scale-align": [{"g": 2, "mn": 75, "s": 67, "major": major} for major in ("row", "mn")],
    "ue8m0-pack": [{"g": 2, "mn": 75, "s": 67, "major": major} for major in ("row", "mn")],
    "ue8m0-pack-grouped": [{"mn": 1028, "groups": 7, "k": 600}, {"mn": 4, "groups": 128, "k": 128}],
    TRIMUL: [{"b": 2, "n": 5, "d": 24, "mask": "int64"}],
}
ON_A_GPU = {
    "nvfp4-gemv": [{"m": 384, "k": 16448, "l": 3}],
    "mxfp4-mm": [{"m": 300, "n": 1040, "k": 4160}],
    "gemm-n2048-k4096": [{"m": m} for m in (3, 9, 23, 31, 33, 41, 57, 65, 97, 129, 175, 177, 295, 297)],
    TRIMUL: [
        {"b": b, "n": n, "d": d, "mask": mask}
        for b, n, d in (
            (1, 16, 128),
            (3, 48, 256),
            (1, 272, 384),
            (2, 208, 128),
            (1, 40, 128),
            (3, 256, 256),
            (1, 512, 128),
        )
        for mask in ("float32", "int64", "bool")
    ],
}


def offered(name, evaluator):
    return shipped(name, evaluator.setup.hardware.kind, evaluator.setup.hardware.arch)


def faults(name, kernel, last_knobs=False, device="cpu", more=()):
    """Run a shipped kernel in this process on the awkward shapes, and list what the check says."""
    problem = load(PROBLEMS[name])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "warpkit", warpkit)
        names = runpy.run_path(str(FOLDER / name / f"{kernel}.py"))
        if last_knobs:
            patch.setattr(warpkit, "trial", {knob: values[-1] for knob, values in names["KNOBS"].items()})
        found = []
        for shape in [*AWKWARD[name], *ON_A_GPU.get(name, []) * (device == "cuda"), *more]:
            inputs = problem.generate(shape, 0, device, "full")
            expected = problem.reference(inputs)
            bound = problem.bound(inputs, expected, "full")
            found.append(problem.check(inputs, names["custom_kernel"](inputs), expected, bound))
    return list(filter(None, found))


def in_another_process(cases, tool=(), **environment):
    code = (
        f"import runpy; tests = runpy.run_path({str(Path(__file__))!r}); "
        f"print([fault for case in {cases} for fault in tests['faults'](*case)])"
    )
    command = [*tool, sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 0, done.stdout[:2000]
    return done.stdout


def for_this_gpu(name):
    card = hardware.find("gpu")
    if name == TRIMUL and card.arch != "sm_90":
        pytest.skip("it is shipped for Hopper alone")
    kernels = shipped(name, card.kind, card.arch)
    assert kernels
    return kernels


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_problem_ships_kernels_that_gpu_mode_would_take(name):
    assert {"starter_cpu", "fast_cpu", "starter_gpu"} <= set(shipped(name, "cpu") | shipped(name, "cuda"))
    assert [path.name for path in (FOLDER / name).glob("*.py") if "stream" in path.read_text().lower()] == []


def test_a_kernel_for_one_architecture_is_offered_to_no_other():
    assert list(shipped("nvfp4-gemv", "cuda", "sm_100")) == ["starter_gpu", "fast_cuda", "fast_sm100"]
    assert list(shipped("nvfp4-gemv", "cuda", "sm_90")) == ["starter_gpu", "fast_cuda", "fast_sm90"]
    assert list(shipped("mxfp4-mm", "cuda", "sm_90")) == ["starter_gpu", "fast_sm90"]
    assert list(shipped("mxfp4-mm", "cuda", "sm_100")) == ["starter_gpu"]
    assert list(shipped("mxfp4-mm", "hip", "gfx950")) == ["starter_gpu", "fast_gfx950"]
    assert list(shipped("mxfp4-mm", "hip", "gfx942")) == ["starter_gpu"]


@pytest.mark.parametrize(
    ("name", "target", "kernel", "function", "instruction"),
    [
        ("nvfp4-gemv", "b200", "fast_sm100", "gemv", "F2FP.F16.E2M1"),
        ("gemm-n2048-k4096", "h100", "fast_sm90", "product", "HGMMA"),
        ("mxfp4-mm", "h100", "fast_sm90", "product", "MMA"),
        (TRIMUL, "h100", "fast_sm90", "proj", "HGMMA"),
        ("mxfp4-mm", "mi355x", "fast_gfx950", "product", "v_mfma_scale_f32"),
    ],
)
def test_kernels_use_their_architectures_instructions_and_do_not_spill(name, target, kernel, function, instruction):
    with Evaluator(PROBLEMS[name], target) as evaluator:
        verdict = evaluator.evaluate(offered(name, evaluator)[kernel])
    assert verdict.status in ("compiled", "ok"), verdict.message
    assert {binary.spill_bytes for binary in verdict.binaries} == {0}
    used = [" ".join(binary.instructions) for binary in verdict.binaries if binary.name == function]
    assert used and all(instruction in names for names in used), used


def test_a_venues_kernel_is_offered_only_for_that_venues_problem():
    brief = load(PROBLEMS[TRIMUL]).brief("cuda").model_copy(update={"name": "trimul"})
    theirs = brief.model_copy(update={"venue": Venue(name="gpumode", leaderboard="trimul")})
    assert [list(shipped(shelf(b), "cuda", "sm_90")) for b in (brief, theirs)] == [[], ["fast_sm90"]]
    assert faults(TRIMUL, "fast_sm90") == []


def test_every_setting_in_a_tuned_table_is_one_that_the_tuner_can_try():
    for path in FOLDER.glob("*/fast_*.py"):
        source = read_source(path)
        space = knobs.space(source)
        strays = [row for row in knobs.tuned(source).values() if any(v not in space[n] for n, v in row.items())]
        assert strays == [], path


@pytest.mark.gpu
@pytest.mark.parametrize("last_knobs", [False, True])
def test_the_blackwell_gemv_is_right_with_this_gpus_instructions(last_knobs):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs NVIDIA's E4M3 conversion")
    assert faults("nvfp4-gemv", "fast_sm100", last_knobs, "cuda") == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_gpu_kernels_are_right_on_shapes_that_they_were_not_tuned_on(name):
    found = {kernel: faults(name, kernel, device="cuda") for kernel in for_this_gpu(name)}
    assert not any(found.values()), found


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", PROBLEMS)
def test_gpu_kernels_are_clean_under_compute_sanitizer(name):
    problem = load(PROBLEMS[name])
    timed = [s for s in problem.benchmarks("cuda") if problem.cost(s).flops < 1e10] if name in BUILT_IN else []
    cases = [(name, kernel, False, "cuda", timed) for kernel in for_this_gpu(name)]
    # PyTorch's own kernels, in the reference, are left out.
    tool = [*inspection.command("compute-sanitizer"), "--kernel-name-exclude", "kns=at6native"]
    printed = in_another_process(cases, tool, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "[]" in printed.splitlines() and "ERROR SUMMARY: 0 errors" in printed, printed[:2000]


@pytest.mark.parametrize("name", BUILT_IN)
def test_cpu_kernels_handle_remainders_and_the_fast_one_uses_threads_and_vectors(name, monkeypatch, tmp_path):
    monkeypatch.setenv("WARPKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(warpkit, "cpp", warpkit.cpp.__wrapped__)  # so that the library lands there
    assert faults(name, "starter_cpu") == faults(name, "fast_cpu", last_knobs=True) == []
    code = subprocess.check_output(["objdump", "-d", next(tmp_path.glob("*.so"))], text=True)
    assert "GOMP_parallel" in code
    if "avx2" in hardware.find("cpu").features:
        assert re.search(r"\bv(psrl|pmadd|fmadd\d+ps|shufps)", code)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the portable path is the only one here")
@pytest.mark.parametrize("name", BUILT_IN)
def test_fast_cpu_kernels_are_right_without_avx(name, monkeypatch):
    cpp = warpkit.cpp
    monkeypatch.setattr(warpkit, "cpp", lambda *args, **defines: cpp(*args, ("-march=x86-64",), **defines))
    assert faults(name, "fast_cpu") == []


def test_triton_kernels_are_right_in_tritons_interpreter():
    triton = pytest.importorskip("triton", minversion="3.7", reason="older interpreters fail on run-time loop bounds")
    cases = [(name, "starter_gpu") for name in BUILT_IN] + [("mxfp4-mm", "fast_gfx950", last) for last in (False, True)]
    assert in_another_process(cases, TRITON_INTERPRET="1") == "[]\n", triton.__version__


@pytest.mark.parametrize("target", ["cpu", pytest.param(None, marks=pytest.mark.gpu, id="gpu")])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_shipped_kernel_is_ok_in_the_evaluator(name, target):
    with Evaluator(name, target) as evaluator:
        kernels = offered(name, evaluator)
        verdicts = {kernel: evaluator.evaluate(source) for kernel, source in kernels.items()}
    assert {
        kernel: (verdict.status, verdict.message) for kernel, verdict in verdicts.items() if verdict.status != "ok"
    } == {}
    assert verdicts
