"""What this machine has of all that a search can use. Compilers are tried, not only looked for."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Literal

from warpwright.api.lookup import StorePath, open_store, store_path
from warpwright.api.views import Check
from warpwright.db import require_writable
from warpwright.errors import NoResultError, UsageError, WarpwrightError
from warpwright.records import Hardware

SERVER_SECONDS = 10.0
_TOOL_SECONDS = 60.0

Finding = tuple[Literal["ok", "missing", "failed"], str, str]


def doctor(model: str | None = None, base_url: str | None = None, *, db: StorePath = None) -> list[Check]:
    """A model's server is contacted only if `base_url`, `OPENAI_BASE_URL` or `OPENAI_API_KEY` names one."""
    card, found = _gpu()
    findings = {"gpu": found, "c++": _cpp(), "triton": _triton(card), "profiler": _profiler(card)}
    if card and card.kind == "hip":
        findings["hipcc"] = _tool("hipcc", "HIP candidates cannot be built", "ROCm")
    else:
        findings["nvrtc"] = _nvrtc(card)
        findings["nvcc"] = _tool("nvcc", "candidates that use load_inline for CUDA cannot be built")
        findings["ncu"] = _ncu()
        findings["sanitizer"] = _tool("compute-sanitizer", "a new best is not checked for stray memory accesses")
    findings |= {"sandbox": _sandbox(), "model": _model(model, base_url), "store": _store(db)}
    return [
        Check(name=name, state=state, found=text, remedy=remedy) for name, (state, text, remedy) in findings.items()
    ]


def _run(*command: str, text: str = "") -> tuple[bool, str]:
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, (done.stdout + done.stderr).strip()


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:200]


def _gpu() -> tuple[Hardware | None, Finding]:
    import torch

    from warpwright.evaluator import hardware

    try:
        card = hardware.find(None)
    except UsageError as error:
        return None, ("missing", str(error), "Give --target cpu, or name a GPU to compile for.")
    if card.kind != "cpu":
        number = torch.cuda.device_count()
        cards = f"{number} x " * (number > 1) + f"{card.name} ({card.arch}, {card.cores} multiprocessors)"
        return card, ("ok", f"{cards}, torch {torch.__version__}", "")
    listed, cards = _run("nvidia-smi", "-L")
    if not (listed and cards.startswith("GPU")):
        remedy = "For a GPU elsewhere give --target ssh://HOST; --target h100 only compiles."
        return None, ("missing", f"none: kernels are timed on the CPU ({card.name}, {card.cores} cores)", remedy)
    if not torch.version.cuda:
        remedy = "Install a CUDA build of PyTorch."
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        remedy = (
            f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}: unset it, or name a card that exists."
        )
    else:
        remedy = f"Install a driver for CUDA {torch.version.cuda}, or a PyTorch build for the driver's CUDA."
    return None, ("missing", f"torch {torch.__version__} cannot use {_first_line(cards).partition(' (')[0]}", remedy)


def _cpp() -> Finding:
    compiler = os.environ.get("CXX", "c++")
    program = "#include <omp.h>\nint threads() { return omp_get_max_threads(); }\n"
    with tempfile.TemporaryDirectory() as folder:
        options = ["-std=c++17", "-fopenmp", "-shared", "-fPIC", "-o", f"{folder}/probe.so"]
        built, said = _run(compiler, "-x", "c++", "-", *options, text=program)
    if built:
        return "ok", f"{_first_line(_run(compiler, '--version')[1])}, with OpenMP", ""
    cause = f"{compiler} cannot build with OpenMP: {_first_line(said)}" if shutil.which(compiler) else f"no {compiler}"
    return "missing", f"{cause}; C++ candidates cannot be built", "Install g++, or set CXX."


def _triton(card: Hardware | None) -> Finding:
    version = metadata.version("triton")
    if card:  # Triton builds a C launcher for each kernel that it runs on a GPU
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            return "failed", f"{version}, with no C compiler for its launchers", "Install gcc, or set CC."
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "failed", f"{version}, with no Python.h for its launchers", "Install python3-dev."
    return "ok", version, ""


def _nvrtc(card: Hardware | None) -> Finding:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
        architectures = nvrtc.nvrtcGetSupportedArchs()[1]
    except (ImportError, RuntimeError) as error:
        remedy = "Install cuda-bindings and nvidia-cuda-nvrtc for the CUDA version of your PyTorch."
        return "failed" if card else "missing", f"CUDA candidates cannot be built: {_first_line(str(error))}", remedy
    if card and int(re.sub(r"\D", "", card.arch)) not in architectures:
        return (
            "failed",
            f"{major}.{minor} does not know {card.arch}",
            "Install an NVRTC release that supports the card.",
        )
    return "ok", f"{major}.{minor}", ""


def _profiler(card: Hardware | None) -> Finding:
    if card is None:
        return "ok", "the host's clock times CPU kernels", ""
    import torch

    tracer = "CUPTI" if card.kind == "cuda" else "ROCm's tracer"
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as trace:
        torch.zeros(8, device="cuda")
        torch.cuda.synchronize()
    if any(event.device_type().name == "CUDA" for event in trace.kineto_results.events()):
        return "ok", f"{tracer} records kernels", ""
    remedy = "Stop other profilers, and use a PyTorch build that suits the driver."
    return "failed", f"{tracer} recorded no kernel, so nothing can be timed", remedy


def _tool(name: str, loss: str, toolkit: str = "the CUDA toolkit") -> Finding:
    works, said = _run(name, "--version")
    if not works:
        cause = "it does not start" if shutil.which(name) else "not on PATH"
        return "missing", f"{cause}: {loss}", f"Install {toolkit} and put its bin folder on PATH."
    version = re.search(r"(?:release|[Vv]ersion:?) ([\d.]+)", said)
    return "ok", f"{version[1] + ' at ' if version else ''}{shutil.which(name)}", ""


def _ncu() -> Finding:
    found, settings = _tool("ncu", "prompts get no hardware counters"), Path("/proc/driver/nvidia/params")
    if found[0] != "ok" or not (settings.exists() and "RmProfilingAdminOnly: 1" in settings.read_text()):
        return found
    remedy = "Load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0."
    return "missing", "the driver keeps counters for administrators, which a sandboxed candidate never is", remedy


def _sandbox() -> Finding:
    from warpwright.evaluator import sandbox

    if reason := sandbox.unavailable():
        remedy = "Use Linux 5.19 or later with Landlock enabled, and install libseccomp2; or give --no-sandbox."
        return "failed", f"this machine cannot confine a candidate: {reason}", remedy
    return "ok", "Landlock and seccomp", ""


def _model(name: str | None, base_url: str | None) -> Finding:
    if not (base_url or os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_KEY", "").strip()):
        remedy = "Set OPENAI_API_KEY, or OPENAI_BASE_URL for another server. `ask`, `tell` and `mcp` need neither."
        return "failed" if name else "missing", "no server is configured: a search only tunes its starts", remedy
    from warpwright.agent.model import Model
    from warpwright.agent.settings import ModelSettings

    try:
        server = Model(ModelSettings(name=name or "", base_url=base_url, timeout=SERVER_SECONDS))
        try:
            served = server.served()
        finally:
            server.close()
    except UsageError as error:
        return "failed", str(error), "Check OPENAI_API_KEY and the base URL."
    except WarpwrightError as error:
        return "failed", str(error), "Start the server, or correct the base URL, which usually ends in /v1."
    if served is None:
        remedy = "If a search fails there, check the base URL, which usually ends in /v1."
        return "missing", f"{server.where} answers, but has no list of models", remedy
    some = ", ".join(served[:5]) + (f" and {len(served) - 5} more" if served[5:] else "") or "no model"
    if name and name not in served:
        return "failed", f"{server.where} does not list {name}", f"Give --model one that it serves: {some}."
    return "ok", f"{server.where} serves {name or some}", ""


def _store(db: StorePath) -> Finding:
    try:
        require_writable(store_path(db))
        with open_store(db) as store:
            return "ok", f"{store.path}, with results for {', '.join(store.boards.problems()) or 'no problem'}", ""
    except NoResultError:
        return "ok", "none yet: the first search creates it", ""
    except WarpwrightError as error:
        return "failed", str(error), "Give --db another path."
