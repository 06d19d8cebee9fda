"""A stand-in for the target during the build pass: tensors have no contents, and a launch only compiles."""

import contextlib
import functools
import importlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpwright.records import Hardware

# Operations are slow without contents, and a kernel that is worth compiling needs few of them.
_MAX_OPERATIONS = 3000


class Untraceable(BaseException):
    """The rest needs real tensors. A candidate's `except Exception` must not take its fallback for this."""


def capability(hardware: Hardware) -> tuple[int, int]:
    return divmod(int(hardware.arch.removeprefix("sm_")), 10) if hardware.kind == "cuda" else (9, 5)


class Hollow(TorchFunctionMode):
    """Sends tensors to the meta device while they claim to be on the target."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = torch.device(device, 0) if device == "cuda" else torch.device(device)
        self.operations = 0
        self.touched_device = False

    def _redirect(self, value: Any) -> Any:
        named = isinstance(value, torch.device | str) and str(value).split(":")[0] == self._device.type
        self.touched_device |= named
        return "meta" if named else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in ("device", "is_cuda", "is_cpu") and getattr(args[0] if args else None, "is_meta", False):
            return self._device if name == "device" else name == f"is_{self._device.type}"
        self.operations += func.__name__ != "__get__"
        if self.operations > _MAX_OPERATIONS:
            raise Untraceable
        if name == "cuda":
            return args[0].to(self._redirect("cuda"))
        kwargs = {key: self._redirect(value) if key == "device" else value for key, value in (kwargs or {}).items()}
        try:
            return func(*(map(self._redirect, args) if name == "to" else args), **kwargs)
        except Exception as error:
            raise Untraceable from error


class _Inert(contextlib.AbstractContextManager["_Inert"]):
    """A stream, an event or a graph: whatever is asked of it succeeds."""

    cuda_stream = 0

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *args, **keywords: True

    def __exit__(self, *exception: object) -> None:
        pass


def pretend_gpu(hardware: Hardware) -> None:
    major, minor = capability(hardware)
    properties = SimpleNamespace(
        name=hardware.name,
        major=major,
        minor=minor,
        gcnArchName=hardware.arch,
        multi_processor_count=hardware.cores,
        L2_cache_size=hardware.l2_bytes,
        shared_memory_per_block_optin=hardware.shared_bytes,
    )
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": hardware.name,
               "get_device_capability": (major, minor), "get_device_properties": properties, "synchronize": None,
               "set_device": None, "is_current_stream_capturing": False, "is_bf16_supported": True}  # fmt: skip
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **keywords: answer)
    for name in ("Stream", "Event", "CUDAGraph", "graph", "stream", "device", "current_stream", "default_stream"):
        setattr(torch.cuda, name, _Inert)
    sys.modules["triton"].runtime.driver.set_active(_triton_driver(hardware))


def _triton_driver(hardware: Hardware) -> Any:
    from triton.backends.compiler import GPUTarget

    cuda = hardware.kind == "cuda"
    target = GPUTarget("cuda", int(hardware.arch[3:]), 32) if cuda else GPUTarget("hip", hardware.arch, 64)
    limits = {"max_shared_mem": hardware.shared_bytes, "multiprocessor_count": hardware.cores}

    def benchmark(call: Callable[[], object], **keywords: Any) -> list[float]:
        call()
        return [1.0, 1.0, 1.0]

    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        get_device_interface=lambda: torch.cuda,
        get_benchmarker=lambda: benchmark,
        utils=SimpleNamespace(get_device_properties=lambda device: limits),
    )


def compile_launcher(kernel: Any, hardware: Hardware) -> None:
    """Triton 3.6 runs the C compiler for each signature, which takes as long as a small kernel."""
    from triton.backends.nvidia import driver

    if hardware.present and hardware.kind == "cuda" and hasattr(driver, "make_launcher"):
        driver.CudaLauncher(kernel.src, kernel.metadata)


def warm_up(hardware: Hardware) -> None:
    """Do Triton's once-only work, and fill the trusted cache with its driver helper. Nothing here starts CUDA."""
    import triton
    from triton.backends.nvidia import driver
    from triton.runtime import cache

    if hardware.present and hardware.kind == "cuda":
        driver.CudaUtils()
    if hardware.kind == "cuda":
        _find_toolkit()
        with contextlib.suppress(Exception):  # a candidate that needs NVRTC is told what is wrong with it
            sys.modules["cuda.bindings.nvrtc"].nvrtcVersion()  # loads it; a compile would start CUDA
    cache.triton_key()
    triton.compiler.make_backend(_triton_driver(hardware).get_current_target()).hash()


def _find_toolkit() -> None:
    """PyTorch and tvm-ffi look for the toolkit around `nvcc`, which fails where that is a link or a script."""
    nvcc, usual = shutil.which("nvcc"), Path("/usr/local/cuda")
    if not nvcc or {"CUDA_HOME", "CUDA_PATH"} & set(os.environ):
        return
    homes = (Path(nvcc).parents[1], Path(nvcc).resolve().parents[1], usual)
    if home := next((home for home in homes if (home / "nvvm").is_dir()), None):
        os.environ["CUDA_HOME"] = str(home)
        extensions = vars(sys.modules["torch.utils.cpp_extension"])
        extensions["CUDA_HOME"] = extensions["CUDA_HOME"] and str(home)  # None if PyTorch was built without CUDA


class Compiles:
    """Gives each compile, by Triton or by warpkit, a process of its own, so that they run side by side."""

    def __init__(self, hardware: Hardware) -> None:
        import triton
        from triton.runtime.interpreter import InterpretedFunction

        self.forked = False  # whether this is such a process, and its compile has failed
        self.uncertain = False  # whether the candidate has been given a result that it would not really get
        self._hardware, self._running = hardware, 0
        self._seen: set[object] = set()
        InterpretedFunction.run = lambda *args, **keywords: None
        triton.knobs.runtime.jit_cache_hook = lambda key, fn, **details: self._skip((id(fn.jit_function), key))
        vars(importlib.import_module("warpkit"))["instead_of_loading"] = self._kit_compile
        triton.JITFunction.run = self._wrap(triton.JITFunction.run)
        vars(sys.modules["torch.utils.cpp_extension"])["_import_module_from_library"] = self._extension

    def cover_tvm_ffi(self) -> None:
        """Its libraries would be handed tensors without contents. The import is slow, so it is made only on demand."""
        with contextlib.suppress(ImportError):  # the candidate's own import reports it
            for name in ("tvm_ffi", "tvm_ffi.cpp.extension"):
                vars(importlib.import_module(name))["load_module"] = self._extension

    def _extension(self, *args: Any, **keywords: Any) -> Any:
        def call(*args: Any, **keywords: Any) -> None:
            self.uncertain = True

        return type("Extension", (), {"__getattr__": lambda self, name: call})()

    def _kit_compile(self, identity: object, build: Callable[[], object]) -> None:
        first = not self.forked
        if not self._skip(identity):
            build()
            if first:
                os._exit(0)

    def _skip(self, identity: object) -> bool:
        """Fork for a new compile. Returns whether this process should leave it to another."""
        if self.forked or identity in self._seen:
            return not self.forked
        self._seen.add(identity)
        if self._running >= len(os.sched_getaffinity(0)):
            os.wait()
            self._running -= 1
        self._running += 1
        self.forked = os.fork() == 0
        return not self.forked

    def _wrap(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def compile_only(function: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            first = not self.forked
            kernel = run(function, *args, grid=grid, warmup=True, **keywords)
            if self.forked and first:
                with contextlib.suppress(Exception):
                    compile_launcher(kernel, self._hardware)
                os._exit(0)
            return kernel

        return compile_only

    def wait(self) -> None:
        with contextlib.suppress(ChildProcessError):
            for _ in range(self._running):
                os.wait()
