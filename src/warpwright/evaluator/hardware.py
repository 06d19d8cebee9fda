"""Finds the target: the GPU that is present, the CPU, or a named GPU that can only be compiled for."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from warpwright.errors import UsageError
from warpwright.evaluator import cards, driver
from warpwright.records import Hardware

# The cache that a flush must empty is the Infinity Cache behind L2, whose size HIP does not report. None is larger.
_AMD_CACHE_MIB = 256
# What a compiler needs to know of a GPU that is not here: architecture, cores, L2 MiB and shared KiB. Never speeds.
_NAMED = {
    "a100": ("sm_80", 108, 40, 163),
    "l4": ("sm_89", 58, 48, 99),
    "h100": ("sm_90", 132, 50, 227),
    "h200": ("sm_90", 132, 60, 227),
    "b200": ("sm_100", 148, 126, 227),
    "mi300x": ("gfx942", 304, _AMD_CACHE_MIB, 64),
    "mi355x": ("gfx950", 256, _AMD_CACHE_MIB, 160),
}
_VECTOR_EXTENSIONS = re.compile(r"avx.*|amx.*|fma|f16c|bmi2|ssse3|asimd.*|sve.*|i8mm|bf16")


def find(target: str | None) -> Hardware:
    name = (target or "").lower()
    if name not in ("", "cpu", "gpu", *_NAMED):
        raise UsageError(f"unknown target {target!r}: choose cpu, gpu or one of {', '.join(_NAMED)}")
    gpu = _gpu() if name != "cpu" and torch.cuda.is_available() else None
    if gpu and (name in ("", "gpu") or cards.means(name, gpu.name)):
        return gpu
    if name in ("", "cpu"):
        return _cpu()
    if name == "gpu":
        raise UsageError("PyTorch finds no GPU here: use --target cpu, or name a GPU to compile for")
    arch, cores, l2_mib, shared_kib = _NAMED[name]
    return Hardware(
        kind="cuda" if arch.startswith("sm_") else "hip",
        name=name.upper(),
        arch=arch,
        present=False,
        cores=cores,
        l2_bytes=l2_mib << 20,
        shared_bytes=shared_kib << 10,
    )


def _gpu() -> Hardware:
    card: Any = torch.cuda.get_device_properties(0)
    found = {"name": card.name, "cores": card.multi_processor_count}
    if not torch.version.hip:
        arch, shared = f"sm_{card.major}{card.minor}", card.shared_memory_per_block_optin
        return Hardware(kind="cuda", arch=arch, l2_bytes=card.L2_cache_size, shared_bytes=shared, **found)
    if tuple(map(int, torch.version.hip.split(".")[:2])) < (7, 1):  # it imports shared memory in another way
        raise UsageError(f"AMD GPUs need PyTorch for ROCm 7.1 or later, and this one is for {torch.version.hip}")
    arch, shared = card.gcnArchName.split(":")[0], card.shared_memory_per_block
    return Hardware(kind="hip", arch=arch, l2_bytes=_AMD_CACHE_MIB << 20, shared_bytes=shared, **found)


def _cpu() -> Hardware:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = fields.get("flags", fields.get("Features", "")).split()
    return Hardware(
        kind="cpu",
        name=fields.get("model name", platform.machine()),
        arch=platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        features=sorted(filter(_VECTOR_EXTENSIONS.fullmatch, flags)),
    )


def libraries(hardware: Hardware) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions["triton"] = metadata.version("triton")
    if hardware.kind != "cpu" and hardware.present:
        versions[hardware.kind] = str(torch.version.hip or torch.version.cuda)
        versions["driver"] = str(driver.get("DriverGetVersion"))
    return versions
