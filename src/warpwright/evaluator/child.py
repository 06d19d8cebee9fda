"""The start of a sandboxed process: what is loaded before the fork, and what happens straight after it."""

import importlib
import json
import logging
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

from warpwright.evaluator import binaries, build, runner, sandbox, standin
from warpwright.evaluator.channel import Channel
from warpwright.records import Hardware

CHANNEL = 3

_ROLES = {"build": build.serve, "run": runner.serve, "disassemble": binaries.serve}
_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCH_EXTENSIONS_DIR": "extensions", "TORCHINDUCTOR_CACHE_DIR": "inductor",
           "CUDA_CACHE_PATH": "cuda", "WARPKIT_CACHE": "warpkit"}  # fmt: skip


def preload(settings: dict[str, Any], root: Path) -> None:
    """Pay once, in the fork server, for what every child would otherwise pay for."""
    hardware = Hardware(**settings["hardware"])
    os.environ |= {"TRITON_CACHE_DIR": str(root / "trusted"), "HOME": str(root)}
    if hardware.kind == "cpu":
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    elif hardware.kind == "cuda":
        major, minor = standin.capability(hardware)
        os.environ["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}{'a' if major >= 9 else ''}"
    else:
        os.environ["PYTORCH_ROCM_ARCH"] = hardware.arch
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns that it sees no GPU
    modules = ["triton.language", "triton.testing", "torch._dynamo", "torch.utils.cpp_extension"]
    modules += ["triton.compiler.code_generator", "triton.experimental.gluon.nvidia.hopper"]  # for a first launch
    modules += ["pyseccomp"] if settings["confine"] else []
    modules += ["cuda.bindings.driver", "cuda.bindings.nvrtc"] if hardware.kind == "cuda" else []
    # Asking whether there is a GPU starts CUDA, which then cannot be used after a fork.
    available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    for module in modules:
        importlib.import_module(module)
    torch.cuda.is_available = available
    if hardware.kind != "cpu":
        standin.warm_up(hardware)


def enter(job: dict[str, Any]) -> None:
    """Point every cache and temporary file into the scratch folder."""
    scratch = Path(job["scratch"])
    os.environ |= {name: str(scratch / ".cache" / folder) for name, folder in _CACHES.items()}
    os.environ |= {"HOME": str(scratch), "TMPDIR": str(scratch), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    os.environ |= job["environment"]
    tempfile.tempdir = None
    os.chdir(scratch)


def _tool_folders() -> set[Path]:
    """A tool loads more libraries from beside those that it has put into this process, or has told CUDA to."""
    libraries = [mapped.path for mapped in psutil.Process().memory_maps() if "Injection" in mapped.path]
    folders = [*map(os.path.dirname, [*libraries, os.environ.get("CUDA_INJECTION64_PATH", "")])]
    return {Path(folder) for folder in (*folders, os.environ.get("NV_COMPUTE_PROFILER_PERFWORKS_DIR")) if folder}


def main(job: dict[str, Any]) -> NoReturn:
    trusted, scratch, hardware = os.environ["TRITON_CACHE_DIR"], Path(job["scratch"]), Hardware(**job["hardware"])
    enter(job)
    sandbox.limit()
    if job["role"] != "run":
        os.nice(10)
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    if job["confine"]:
        gpu = job["role"] == "run" and hardware.kind != "cpu"
        read = {Path(path) for path in (*job["read"], trusted)}
        if job["wrapper"]:
            read |= _tool_folders()
        sandbox.confine(scratch, read, gpu=gpu, inspected=bool(job["wrapper"]))
    with suppress(FileExistsError, FileNotFoundError):
        shutil.copytree(trusted, os.environ["TRITON_CACHE_DIR"], copy_function=shutil.copyfile)
    sys.path.insert(0, str(scratch))
    sys.dont_write_bytecode = True
    torch.set_grad_enabled(False)
    with suppress(EOFError, ConnectionError):
        _ROLES[job["role"]](Channel(CHANNEL), hardware)
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
