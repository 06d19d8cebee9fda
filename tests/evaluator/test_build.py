import ctypes.util
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from warpwright.records import Source

TRITON = """
import triton, triton.language as tl
@triton.jit
def copy(x, y):
    at = tl.arange(0, 128)
    tl.store(y + at, tl.load(x + at))  # HERE
def custom_kernel(data):
    copy[1,](data[0], data[2])
    return data[2]
"""
NATIVE = '''
import warpkit
SOURCE = """
extern "C" QUALIFIER void copy(const float* x, float* y) {
    y[0] = x[0];  // HERE
}
"""
def custom_kernel(data):
    CALL
    return data[2]
'''
NVRTC = NATIVE.replace("QUALIFIER", "__global__").replace(
    "CALL", 'warpkit.cuda(SOURCE, "copy")(1, 1, data[0], data[2])'
)
CPP = NATIVE.replace("QUALIFIER", "").replace("CALL", 'warpkit.cpp(SOURCE, "copy")(data[0], data[2])')
# Without PyTorch's headers, so that it compiles in a second.
INLINE = '''
import ctypes
from torch.utils.cpp_extension import load_inline
SOURCE = """
extern "C" int answer() {
    return NUMBER;  // HERE
}
"""
path = load_inline("shared_name", SOURCE, is_python_module=False, no_implicit_headers=True)
def custom_kernel(data):
    assert ctypes.CDLL(path).answer() == NUMBER
    return data[0].abs() @ data[1]["weight"] + data[1]["bias"]
'''


def source(text):
    return Source(files={"kernel.py": dedent(text)})


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ("b200", TRITON.replace("tl.load(x + at)", "missing")),
        ("b200", NVRTC.replace("x[0]", "missing")),
        ("cpu", CPP.replace("x[0]", "missing")),
        ("cpu", INLINE.replace("NUMBER", "missing")),
    ],
    ids=["triton", "nvrtc", "c++", "load_inline"],
)
def test_a_compile_error_names_the_candidates_own_line(running, where, text):
    verdict = running(target=where).evaluate(source(text))
    line = next(number for number, line in enumerate(text.splitlines(), 1) if "HERE" in line)
    assert verdict.status == "compile_error"
    assert f"kernel.py:{line}:" in verdict.message and "missing" in verdict.message


@pytest.mark.parametrize("text", [TRITON, NVRTC], ids=["triton", "nvrtc"])
def test_a_kernel_for_an_absent_gpu_is_compiled_and_not_run(running, text):
    verdict = running(target="b200").evaluate(source(text))
    assert (verdict.status, verdict.score_us) == ("compiled", None)
    assert "has not run" in verdict.message
    (binary,) = verdict.binaries
    assert (binary.name, binary.arch, binary.spill_bytes) == ("copy", "sm_100a", 0)
    assert binary.registers and any(name.startswith("LDG") for name in binary.instructions)


def test_a_kernel_for_an_absent_amd_gpu_shows_its_instructions(running):
    verdict = running(target="mi355x").evaluate(source(TRITON))
    (binary,) = verdict.binaries
    assert (verdict.status, binary.name, binary.arch, binary.spill_bytes) == ("compiled", "copy", "gfx950", 0)
    assert binary.registers and any("load_dword" in name for name in binary.instructions)


def test_hip_source_compiles_where_rocm_is_installed_and_else_asks_for_it(running):
    verdict = running(target="mi300x").evaluate(source(NVRTC.replace("warpkit.cuda", "warpkit.hip")))
    if ctypes.util.find_library("hiprtc"):
        assert [(binary.name, binary.arch) for binary in verdict.binaries] == [("copy", "gfx942")], verdict.message
    else:
        assert verdict.status == "compile_error" and "needs ROCm" in verdict.message


def test_a_kernel_built_for_another_gpu_is_told_so(running):
    verdict = running(target="b200").evaluate(source(NVRTC.replace('"copy")', '"copy", ("-arch=sm_90a",))')))
    assert verdict.status == "compile_error"
    assert "architecture mismatch" in verdict.message and "sm_90a" in verdict.message


def test_parallel_builds_may_share_an_extension_name(running):
    with ThreadPoolExecutor(2) as pool:
        verdicts = list(pool.map(running().evaluate, [source(INLINE.replace("NUMBER", n)) for n in "12"]))
    assert [verdict.status for verdict in verdicts] == ["ok", "ok"], verdicts
