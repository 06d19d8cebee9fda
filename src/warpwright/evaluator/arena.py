"""Memory that the judge shares with one runner, passed as a file descriptor. It holds nothing else."""

import fcntl
import mmap
import os
from types import SimpleNamespace

import torch

from warpwright.evaluator import driver


class Arena:
    """Allocates `size` bytes, or maps the allocation that `descriptor` names."""

    def __init__(self, device: str, size: int, descriptor: int | None = None) -> None:
        self._address: int | None = None
        if device == "cpu":
            if descriptor is None:
                descriptor = _sealed_memory(size)
            self.descriptor, self.size = descriptor, size
            self.bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        else:
            self._map_device(size, descriptor)

    def _map_device(self, size: int, descriptor: int | None) -> None:
        # PyTorch's own sharing would expose the whole allocator block around a tensor.
        kind = driver.Allocation(driver.PINNED, driver.AS_DESCRIPTOR, driver.ON_DEVICE, 0)
        page = driver.get("MemGetAllocationGranularity", kind, driver.RECOMMENDED)
        self.size = -(-size // page) * page
        if descriptor is None:
            handle = driver.get("MemCreate", self.size, kind, 0)
            descriptor = driver.get("MemExportToShareableHandle", handle, driver.AS_DESCRIPTOR, 0)
        else:
            handle = driver.get("MemImportFromShareableHandle", descriptor, driver.AS_DESCRIPTOR)
        self.descriptor = descriptor
        self._address = driver.get("MemAddressReserve", self.size, 0, 0, 0)
        driver.call("MemMap", self._address, self.size, 0, handle, 0)
        driver.call("MemRelease", handle)
        driver.call("MemSetAccess", self._address, self.size, driver.Access(driver.ON_DEVICE, 0, driver.READ_WRITE), 1)
        interface = {"shape": (self.size,), "typestr": "|u1", "data": (self._address, False), "version": 2}
        self.bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def close(self) -> None:
        del self.bytes
        os.close(self.descriptor)
        if self._address is not None:
            torch.cuda.synchronize()
            driver.call("MemUnmap", self._address, self.size)
            driver.call("MemAddressFree", self._address, self.size)


def _sealed_memory(size: int) -> int:
    descriptor = os.memfd_create("warpwright", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    # A runner that could shrink it would kill the judge with SIGBUS.
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return descriptor
