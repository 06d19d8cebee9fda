"""Run-time compilation and tuning knobs for a kernel. This file travels with the kernel and needs only PyTorch."""

import ctypes
import functools
import hashlib
import operator
import os
import subprocess
import tempfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

# Set by an evaluator: the configuration that a sweep is trying, and the last key that `choose` was given.
trial: dict[str, Any] = {}
last_key: Hashable = None
# Set by an evaluator's build pass, where kernels are compiled but not launched.
instead_of_loading: Callable[[object, Callable[[], Path]], None] | None = None


class CompileError(Exception):
    """The compiler's own messages, and the text that their line numbers refer to."""

    def __init__(self, log: str, source: str) -> None:
        super().__init__(log)
        self.source = source


def choose(knobs: Mapping[str, Sequence[Any]], tuned: Mapping[Any, Mapping[str, Any]], key: Hashable) -> dict[str, Any]:
    """The knob values for one shape: those tuned for `key`, else the first of each list."""
    global last_key
    last_key = key
    return {name: values[0] for name, values in knobs.items()} | dict(tuned.get(key, {})) | trial


def _compiled(
    compiler: Callable[[str, list[str], Path], None], source: str, flags: list[str], suffix: str
) -> Path | None:
    """The cached file, compiled first if need be; None in a build pass. Parallel builds do not disturb each other."""
    folder = Path(os.environ.get("WARPKIT_CACHE") or _private_folder().name)
    path = folder / (hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:32] + suffix)

    def build() -> Path:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                compiler(source, flags, Path(scratch, "out"))
                Path(scratch, "out").replace(path)
        return path

    return instead_of_loading(path, build) if instead_of_loading else build()


@functools.cache
def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="warpkit-")


def _argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        if not -(2**31) <= value < 2**31:
            raise OverflowError(f"{value} does not fit a C int: pass ctypes.c_int64({value})")
        return ctypes.c_int(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    return ctypes.c_void_p(None) if value is None else value


def _macros(defines: Mapping[str, Any]) -> list[str]:
    return [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA error: {result[0].name}")
    return result[1] if len(result) > 1 else None


def _three(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return (sizes, 1, 1) if isinstance(sizes, int) else (*map(operator.index, sizes), 1, 1)[:3]


def _queue() -> int:
    return int(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


_library = functools.cache(ctypes.CDLL)
_words = functools.cache(lambda count: ctypes.c_uint64 * count)  # ctypes itself forgets an array type between calls


def _launch(entry: Any, function: ctypes.c_void_p, grid: Any, block: Any, args: Sequence[Any], shared: int) -> int:
    """Call cuLaunchKernel or HIP's twin of it. Venues that time on an idle GPU count every step of this."""
    count, others = len(args), []
    words = _words(2 * count)()  # the address of each argument, and then room for the tensors' pointers
    room = ctypes.addressof(words) + 8 * count
    for index, value in enumerate(args):
        if isinstance(value, torch.Tensor):
            words[index], words[count + index] = room + 8 * index, value.data_ptr()
        else:
            others.append(_argument(value))
            words[index] = ctypes.addressof(others[-1])
    sizes = *_three(grid), *_three(block), operator.index(shared)
    return int(entry(function, *sizes, ctypes.c_void_p(_queue()), words, None))


def _nvrtc(source: str, options: list[str], out: Path) -> None:
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    folders = [find_nvidia_header_directory(library) for library in ("cudart", "cccl")] if "#include" in source else []
    flags = [flag.encode() for flag in [*options, *(f"-I{folder}" for folder in folders if folder)]]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"<cuda>", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(log.rstrip(b"\0").decode(errors="replace"), source)
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        out.write_bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def cuda(source: str, name: str, options: tuple[str, ...] = (), **defines: Any) -> Callable[..., None]:
    """Compile the `extern "C" __global__` function `name` with NVRTC, with `defines` as macros.

    Returns `launch(grid, block, *args, shared=0)`. A tensor is passed as a pointer, an int as `int`, a float as
    `float`, and a ctypes value or structure as it is.
    """
    from cuda.bindings import driver

    if not torch.cuda.is_available():
        raise RuntimeError("this kernel is CUDA, and the target has no GPU")
    major, minor = torch.cuda.get_device_capability()
    flags = [f"-arch=sm_{major}{minor}{'a' if major >= 9 else ''}", "-std=c++17", "-lineinfo", *options]
    flags += _macros(defines)
    if not (path := _compiled(_nvrtc, source, flags, ".cubin")):
        return lambda *args, **keywords: None
    torch.empty(1, device="cuda")  # makes PyTorch create the context that the module is loaded into
    missing, function = driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(path.read_bytes())), name.encode())
    if missing:
        raise CompileError(f'the CUDA source has no `extern "C" __global__` function named {name}', source)
    entry, handle = _library("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p(int(function))
    allowed_shared = 0

    def launch(grid: int | Sequence[int], block: int | Sequence[int], *args: Any, shared: int = 0) -> None:
        nonlocal allowed_shared
        if shared > allowed_shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, shared))
            allowed_shared = shared
        if error := _launch(entry, handle, grid, block, args, shared):
            _checked((driver.CUresult(error),))

    return launch


def _rocm(library: str, function: str, *args: Any) -> int:
    """PyTorch for ROCm has loaded its libraries under their versioned names."""
    version = f".{torch.version.hip.split('.')[0]}" if torch.version.hip else ""
    return int(getattr(_library(f"lib{library}.so{version}"), function)(*args))


def _hiprtc(source: str, options: list[str], out: Path) -> None:
    program, size, label = ctypes.c_void_p(), ctypes.c_size_t(), out.parent.name.encode()
    try:
        _rocm("hiprtc", "hiprtcCreateProgram", ctypes.byref(program), source.encode(), label, 0, None, None)
    except OSError as error:
        raise CompileError(f"HIP source needs ROCm, and Triton does not: {error}", source) from None
    flags = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    failed = _rocm("hiprtc", "hiprtcCompileProgram", program, len(flags), flags)
    getter = "hiprtcGetProgramLog" if failed else "hiprtcGetCode"
    _rocm("hiprtc", getter + "Size", program, ctypes.byref(size))
    _rocm("hiprtc", getter, program, result := ctypes.create_string_buffer(size.value + 1))
    _rocm("hiprtc", "hiprtcDestroyProgram", ctypes.byref(program))
    if failed:
        raise CompileError(result.value.decode(errors="replace"), source)
    out.write_bytes(result.raw)


@functools.cache
def hip(source: str, name: str, options: tuple[str, ...] = (), **defines: Any) -> Callable[..., None]:
    """As `cuda`, for an AMD GPU, with hipRTC."""
    if not torch.cuda.is_available():
        raise RuntimeError("this kernel is HIP, and the target has no GPU")
    flags = [f"--offload-arch={torch.cuda.get_device_properties(0).gcnArchName}", "-O3", "-std=c++17", *options]
    flags += _macros(defines) + ["-save-temps"] * ("WARPKIT_CACHE" in os.environ)  # an evaluator reads the assembly
    if not (path := _compiled(_hiprtc, source, flags, ".hsaco")):
        return lambda *args, **keywords: None
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    if error := _rocm("amdhip64", "hipModuleLoad", ctypes.byref(module), bytes(path)):
        raise RuntimeError(f"HIP error {error} on loading the kernel")
    if _rocm("amdhip64", "hipModuleGetFunction", ctypes.byref(function), module, name.encode()):
        raise CompileError(f'the HIP source has no `extern "C" __global__` function named {name}', source)
    entry = functools.partial(_rocm, "amdhip64", "hipModuleLaunchKernel")

    def launch(grid: int | Sequence[int], block: int | Sequence[int], *args: Any, shared: int = 0) -> None:
        if error := _launch(entry, function, grid, block, args, shared):
            raise RuntimeError(f"HIP error {error} on launching {name}")

    return launch


def _cxx(source: str, options: list[str], out: Path) -> None:
    command = [os.environ.get("CXX", "c++"), "-x", "c++", "-", "-shared", "-fPIC", "-o", str(out), *options]
    result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise CompileError(result.stderr, source)


@functools.cache
def cpp(source: str, name: str, options: tuple[str, ...] = (), **defines: Any) -> Callable[..., None]:
    """Compile the `extern "C" void` function `name` for this CPU, with OpenMP. Arguments pass as for `cuda`."""
    flags = ["-O3", "-march=native", "-fopenmp", "-std=c++17", *options, *_macros(defines)]
    if not (library := _compiled(_cxx, source, flags, ".so")):
        return lambda *args: None
    function = getattr(_library(str(library)), name)
    function.restype = None
    return lambda *args: function(*map(_argument, args))
