"""Limits that hold for a candidate's whole process group, which rlimits cannot express."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

MAX_PROCESSES = 64 + 4 * len(os.sched_getaffinity(0))
MAX_THREADS = 2048
MAX_OUTPUT_BYTES = 256 << 20
MAX_SCRATCH_BYTES = 8 << 30
MAX_SCRATCH_FILES = 50_000


@dataclass
class Watched:
    log: int  # the descriptor of its standard output
    status: int  # the descriptor on which its end is reported
    scratch: Path
    max_memory: int
    reason: str = ""  # the limit that it passed
    scanned: float = field(default_factory=time.monotonic)


def inspect(groups: dict[int, Watched]) -> None:
    """Set `reason` on each group that has passed a limit."""
    members = defaultdict(list)
    for pid in psutil.pids():
        with suppress(ProcessLookupError):
            members[os.getpgid(pid)].append(pid)
    for leader, group in groups.items():
        group.reason = group.reason or _excess(group, members[leader])


def _excess(group: Watched, pids: list[int]) -> str:
    if len(pids) > MAX_PROCESSES:
        return f"started more than {MAX_PROCESSES} processes"
    if os.fstat(group.log).st_size > MAX_OUTPUT_BYTES:
        return f"printed more than {MAX_OUTPUT_BYTES >> 20} MiB"
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            processes.append((process, process.memory_info().rss, process.num_threads()))
    if sum(threads for _, _, threads in processes) > MAX_THREADS:
        return f"started more than {MAX_THREADS} threads"
    # Forked compilers share most of their pages, so the cheap sum is only a reason to take the exact one.
    if sum(resident for _, resident, _ in processes) > group.max_memory:
        with suppress(psutil.Error):
            if sum(process.memory_full_info().pss for process, _, _ in processes) > group.max_memory:
                return f"used more than {group.max_memory / 2**30:.1f} GiB of host memory"
    if time.monotonic() > group.scanned + 1:
        group.scanned = time.monotonic()
        return _scratch_excess(group.scratch)
    return ""


def _scratch_excess(scratch: Path) -> str:
    size = count = 0
    with suppress(RecursionError):
        for folder, folders, names in os.walk(scratch):
            count += len(names) + len(folders)
            if count > MAX_SCRATCH_FILES:
                return f"made more than {MAX_SCRATCH_FILES} files"
            for name in names:
                with suppress(OSError):
                    size += os.lstat(os.path.join(folder, name)).st_blocks * 512
    return f"wrote more than {MAX_SCRATCH_BYTES >> 30} GiB of files" if size > MAX_SCRATCH_BYTES else ""
