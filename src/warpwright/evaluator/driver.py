"""The few driver calls that PyTorch does not offer. CUDA and HIP give them the same names, arguments and numbers."""

import ctypes
from functools import cache

import torch

from warpwright.errors import MachineError

OUT_OF_MEMORY = 2
PINNED = AS_DESCRIPTOR = ON_DEVICE = RECOMMENDED = 1
READ_WRITE = 3


class Allocation(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("type", "handle_type", "location_type", "device")),
        ("unused", ctypes.c_uint64 * 2),
    )


class Access(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("location_type", "device", "flags"))


@cache
def _library() -> tuple[ctypes.CDLL, str]:
    if torch.version.hip:  # PyTorch has loaded its own copy under this name
        return ctypes.CDLL(f"libamdhip64.so.{torch.version.hip.split('.')[0]}"), "hip"
    return ctypes.CDLL("libcuda.so.1"), "cu"


def call(name: str, *args: int | ctypes.Structure) -> None:
    """Integers are passed in 64 bits, and structures by address."""
    _call(name, *map(_argument, args))


def get(name: str, *args: int | ctypes.Structure) -> int:
    """Call a function whose first parameter receives its result."""
    result = ctypes.c_uint64()
    _call(name, ctypes.byref(result), *map(_argument, args))
    return result.value


def _argument(value: int | ctypes.Structure) -> object:
    return ctypes.c_uint64(value) if isinstance(value, int) else ctypes.byref(value)


def _call(name: str, *args: object) -> None:
    library, prefix = _library()
    if (error := getattr(library, prefix + name)(*args)) == OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{prefix}{name}: out of device memory")
    if error:
        raise MachineError(f"the driver's {prefix}{name} failed with error {error}")
