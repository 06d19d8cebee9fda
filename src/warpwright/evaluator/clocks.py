"""Timing one call, inside the runner. The judge turns these readings into times and cross-checks them."""

import json
import time
from collections.abc import Callable
from typing import Any

import torch

from warpwright.records import Hardware

# Bound before the candidate is imported, so that patching the modules changes nothing here.
_now, _sleep = time.perf_counter_ns, time.sleep


class CpuClock:
    def time(self, call: Callable[[], Any], finish: Callable[[Any], Any], spin_us: float) -> dict[str, Any]:
        """`finish` describes the output. Any device work that it needs is part of the call."""
        started = _now()
        output = call()
        return {"launch_us": (_now() - started) / 1000, "output": finish(output)}

    def deliver(self, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for destination, source in copies:
            destination.copy_(source)

    def settle(self) -> None:
        """Wait for the device."""

    def start(self) -> None:
        """Begin to record the device's activity."""

    def stop(self) -> list[Any]:
        return []


class GpuClock(CpuClock):
    """Everything that we launch goes to a stream of our own, so the rest of the trace is the candidate's.

    Our part of a call is: a flush, a spin that the call queues behind, a mark when the caller's stream is done, a mark
    when the whole device is done, and the copies of the output.
    """

    def __init__(self, hardware: Hardware) -> None:
        from torch._C import _autograd

        self._own = torch.cuda.Stream(priority=-100)
        self._spun, self._done = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._flush = torch.zeros(4096, 4 * hardware.l2_bytes // 4096 // 4, device="cuda")
        self._sums = torch.empty(4096, device="cuda")
        self._sum, self._spin, self._synchronize = torch.sum, torch._C._cuda_sleep, torch._C._cuda_synchronize
        self._current, self._select = torch.cuda.current_stream, torch.cuda.set_stream
        details = vars(torch._C._profiler)["_ExperimentalConfig"](expose_kineto_event_metadata=True)
        profile = torch.autograd.profiler.profile(
            use_device="cuda", use_cpu=False, use_kineto=True, experimental_config=details
        )
        self._settings = (profile.config(), profile.kineto_activities)
        self._profiler = (_autograd._prepare_profiler, _autograd._enable_profiler, _autograd._disable_profiler)
        # The first use of the profiler and of each of our kernels is slow. Here it does not hold the device.
        self.start()
        self.time(list, len, 0)
        self.deliver([(self._sums[:1], self._sums[1:2])])
        self.stop()

    def _ours(self, work: Callable[..., object], *args: Any, **keywords: Any) -> None:
        callers = self._current()
        self._select(self._own)
        work(*args, **keywords)
        self._select(callers)

    def time(self, call: Callable[[], Any], finish: Callable[[Any], Any], spin_us: float) -> dict[str, Any]:
        # Reading leaves no dirty lines behind. Waiting keeps a side stream from starting while L2 is still warm.
        self._ours(self._sum, self._flush, 1, out=self._sums)
        self._synchronize()
        self._ours(self._spin, int(spin_us * 2000))
        self._spun.record(self._own)
        self._spun.wait(self._current())
        reading = super().time(call, finish, spin_us)
        self._done.record(self._current())
        self._done.wait(self._own)
        self._ours(self._spin, 0)
        ahead = not self._spun.query()
        self._synchronize()
        self._ours(self._spin, 0)
        return reading | {"ahead": ahead, "rough_us": max(0, 1000 * self._spun.elapsed_time(self._done))}

    def deliver(self, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._ours(super().deliver, copies)
        self._synchronize()

    def settle(self) -> None:
        self._synchronize()

    def start(self) -> None:
        prepare, enable, _ = self._profiler
        prepare(*self._settings)
        enable(*self._settings)
        _sleep(0.001)  # the profiler drops what its clocks place outside the recording
        self._ours(self._spin, 0)
        self._synchronize()

    def stop(self) -> list[Any]:
        self._synchronize()
        _sleep(0.001)
        events = [event for event in self._profiler[2]().events() if event.device_type().name == "CUDA"]
        origin = min((event.start_ns() for event in events), default=0)
        return [
            (e.name(), e.device_resource_id(), (e.start_ns() - origin) / 1000, e.duration_ns() / 1000, _resources(e))
            for e in events
            if not e.is_user_annotation()
        ]


def _resources(event: Any) -> dict[str, Any]:
    if "spin_kernel" in event.name():
        return {}
    found = json.loads("{" + event.metadata_json() + "}")
    names = {"grid": "grid", "block": "block", "registers per thread": "registers", "shared memory": "shared_bytes"}
    resources = {ours: found[theirs] for theirs, ours in names.items() if theirs in found}
    if found.get("est. achieved occupancy %"):  # 0 for a kernel with more than 48 KiB of shared memory
        resources["occupancy"] = found["est. achieved occupancy %"] / 100
    return resources
