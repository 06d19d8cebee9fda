"""The judge's use of the device: taking turns on it, noticing other users, and measuring its matrix rate."""

import fcntl
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from warpwright.errors import MachineError
from warpwright.evaluator import driver, memory
from warpwright.evaluator.processes import ForkServer
from warpwright.records import Hardware

# A probe must outlast the driver's time slice, of about 2 ms, to meet another process.
_PROBE_MS = 5.0
_BUSY_SLOWDOWN = 1.25


class Device:
    def __init__(self, hardware: Hardware, server: ForkServer) -> None:
        self.gpu = hardware.kind != "cpu" and hardware.present
        self.kind, self.name = hardware.kind, "cuda" if self.gpu else "cpu"  # PyTorch calls AMD's GPUs "cuda" too
        self.held_seconds = self._quiet_at = 0.0
        # Making or ending a context stalls the driver, so both wait until the next candidate has loaded its kernels.
        self.head_start_seconds = 0.08 if self.gpu else 0.0
        self._server = server
        self._lock = threading.Lock()
        if self.gpu:
            name = f"warpwright-{os.getuid()}-{torch.cuda.get_device_properties(0).uuid}.lock"
            self._turns = os.open(Path(tempfile.gettempdir(), name), os.O_CREAT | os.O_NOFOLLOW, 0o600)
            self._probe = torch.zeros(4096, hardware.l2_bytes // 4096, device="cuda")
            self._probe_ms = min(self._elapsed_ms(self._read, 4) for _ in range(12)) / 4

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock, self._among_judges() if self.gpu else self._server.paused():
            started = time.monotonic()
            try:
                yield
            finally:
                self.held_seconds += time.monotonic() - started

    @contextmanager
    def _among_judges(self) -> Iterator[None]:
        """One user's searches on one GPU take turns, rather than each finding it busy."""
        fcntl.flock(self._turns, fcntl.LOCK_EX)
        try:
            yield
        finally:
            memory.give_back()
            fcntl.flock(self._turns, fcntl.LOCK_UN)

    def hand_over(self) -> None:
        """Finish writing a runner's inputs, and take away any claim of theirs on L2."""
        if self.gpu:
            torch.cuda.synchronize()
            if self.kind == "cuda":
                driver.call("CtxResetPersistingL2Cache")

    def _read(self) -> None:
        self._probe.sum(1)

    def _elapsed_ms(self, work: Callable[[], object], repeats: int) -> float:
        if not self.gpu:
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            return (time.perf_counter() - started) * 1000
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        work()  # keeps the device busy while the rest is queued
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def busy(self) -> bool:
        """Whether another process is taking turns on the GPU. Unlike the driver's list, this works in a container."""
        if not self.gpu:
            return False
        repeats = max(2, int(_PROBE_MS / self._probe_ms))
        # One slow probe may only mean that a runner of ours is starting or ending.
        if all(self._elapsed_ms(self._read, repeats) > _BUSY_SLOWDOWN * repeats * self._probe_ms for _ in range(8)):
            return True
        self._quiet_at = time.monotonic()
        return False

    def wait_until_quiet(self, seconds: float) -> None:
        if time.monotonic() < self._quiet_at + 0.1 or not self.busy():
            return
        print(f"Another process is using the GPU. Waiting up to {seconds:g} s for it.", file=sys.stderr)
        deadline = time.monotonic() + seconds
        while self.busy():
            if time.monotonic() > deadline:
                raise MachineError("another process is using the GPU, so no timing on it can be trusted")
            time.sleep(0.2)

    def matrix_flops_per_us(self, dtype: torch.dtype) -> float:
        """The best rate that a library reaches in `dtype`, or in a wider type where the device lacks it."""
        size = 8192 if self.gpu else 768
        a = torch.randn(size, size, device=self.name)
        has_fp8 = self.gpu and torch.cuda.get_device_capability() >= ((9, 5) if torch.version.hip else (8, 9))
        if has_fp8 and dtype.itemsize == 1:
            narrow, one = a.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
            scaled = lambda: torch._scaled_mm(narrow, narrow.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)  # noqa: E731
            best_ms = min(self._elapsed_ms(scaled, 1) for _ in range(4))
        else:
            a = a.to(dtype if dtype.itemsize > 1 else torch.bfloat16) if self.gpu else a
            best_ms = min(self._elapsed_ms(lambda: a @ a.T, 1) for _ in range(4))
            # A CPU multiplies four bytes, or two halves, in the place of one float.
            best_ms /= 1 if self.gpu else max(1, 4 // dtype.itemsize)
        return 2 * size**3 / (best_ms * 1000)
