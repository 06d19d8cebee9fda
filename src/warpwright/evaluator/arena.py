"""Memory that the judge shares with one runner, passed as a file descriptor. It holds nothing else."""

import fcntl
import mmap
import os
from types import SimpleNamespace
from typing import Any

import torch

from warpwright.errors import MachineError


def cuda_call(function: str, *args: Any) -> Any:
    from cuda.bindings import driver

    error, *values = getattr(driver, function)(*args)
    if error == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{function}: out of device memory")
    if error:
        raise MachineError(f"{function} failed with {error.name}")
    return values[0] if values else None


class Arena:
    """Allocates `size` bytes, or maps the allocation that `descriptor` names."""

    def __init__(self, device: str, size: int, descriptor: int | None = None) -> None:
        self._address = None
        if device == "cpu":
            if descriptor is None:
                descriptor = _sealed_memory(size)
            self.descriptor, self.size = descriptor, size
            self.bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        else:
            self._map_device(size, descriptor)

    def _map_device(self, size: int, descriptor: int | None) -> None:
        # PyTorch's own sharing would expose the whole allocator block around a tensor.
        from cuda.bindings import driver

        as_descriptor = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.requestedHandleTypes = as_descriptor
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (kind.location, access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        page = cuda_call("cuMemGetAllocationGranularity", kind, recommended)
        self.size = -(-size // page) * page
        if descriptor is None:
            handle = cuda_call("cuMemCreate", self.size, kind, 0)
            descriptor = int(cuda_call("cuMemExportToShareableHandle", handle, as_descriptor, 0))
        else:
            handle = cuda_call("cuMemImportFromShareableHandle", descriptor, as_descriptor)
        self.descriptor = descriptor
        self._address = cuda_call("cuMemAddressReserve", self.size, 0, 0, 0)
        cuda_call("cuMemMap", self._address, self.size, 0, handle, 0)
        cuda_call("cuMemRelease", handle)
        cuda_call("cuMemSetAccess", self._address, self.size, [access], 1)
        interface = {"shape": (self.size,), "typestr": "|u1", "data": (int(self._address), False), "version": 2}
        self.bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def close(self) -> None:
        del self.bytes
        os.close(self.descriptor)
        if self._address is not None:
            torch.cuda.synchronize()
            cuda_call("cuMemUnmap", self._address, self.size)
            cuda_call("cuMemAddressFree", self._address, self.size)


def _sealed_memory(size: int) -> int:
    descriptor = os.memfd_create("warpwright", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    # A runner that could shrink it would kill the judge with SIGBUS.
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return descriptor
