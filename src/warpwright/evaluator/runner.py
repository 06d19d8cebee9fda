"""The sandboxed process that calls a candidate, on one input set at a time."""

import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from warpwright.evaluator import entry
from warpwright.evaluator.arena import Arena
from warpwright.evaluator.channel import Channel
from warpwright.evaluator.clocks import CpuClock, GpuClock
from warpwright.evaluator.diagnose import diagnose
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.layout import Layout, aligned, flatten
from warpwright.records import Hardware, Knobs

# The rest of the device's memory is for the judge's input sets and for the runners that wait.
_MEMORY_SHARE = 0.55


def serve(channel: Channel, hardware: Hardware) -> None:
    runner, folder = Runner(hardware), Path.cwd()
    while True:
        (verb, arguments), descriptors = channel.receive()
        try:
            reply = getattr(runner, verb)(*arguments, *descriptors) or {}
        except BaseException as error:
            reply = diagnose(error, folder, runner.names)
        channel.send(reply)


def _move_to_first_core() -> None:
    """OpenMP's other threads are bound to the rest. This one stays free, for a kernel with threads of its own."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    os.sched_setaffinity(0, cores)


class Runner:
    def __init__(self, hardware: Hardware) -> None:
        self.names: list[str] = []
        self._hardware = hardware
        self._device = "cpu" if hardware.kind == "cpu" else "cuda"
        self._clock = CpuClock()
        self._function: Callable[[Any], Any]
        self._inputs: tuple[Layout, int, Any] | None = None
        self._interpreted = False

    def prepare(self, inspected: bool) -> None:
        """Everything slow that needs neither the candidate nor the device to itself."""
        self._inspected = inspected
        if self._device == "cpu":
            self._notice_interpreter()
            return
        torch.cuda.set_per_process_memory_fraction(_MEMORY_SHARE)
        if inspected:  # a tool that inspects the process takes the profiler's place
            torch.zeros(1, device="cuda")
            self._clock.settle = torch.cuda.synchronize  # type: ignore[method-assign]
        else:
            self._clock = GpuClock(self._hardware)
            sys.modules["triton"].runtime.driver.active.get_current_target()
            # The allocator keeps these blocks, so a candidate's first outputs do not wait for the driver.
            for size in (1, 64 << 20):
                torch.empty(size, dtype=torch.uint8, device="cuda")

    def _notice_interpreter(self) -> None:
        from triton.runtime.interpreter import InterpretedFunction

        run = InterpretedFunction.run

        def noticed(*args: Any, **keywords: Any) -> Any:
            self._interpreted = True
            return run(*args, **keywords)

        InterpretedFunction.run = noticed

    def load(self, names: list[str], knobs: Knobs) -> None:
        self.names = names
        self._function = entry.load(names, knobs)
        self._clock.settle()

    def adopt(self, function: bytes) -> None:
        """Take a function of the problem's own, such as its baseline, in the place of a candidate."""
        self._function = pickle.loads(function)

    def attach(self, size: int, descriptor: int) -> None:
        self._arena, self._inputs = Arena(self._device, size, descriptor), None

    def start(self) -> None:
        self._clock.start()

    def stop(self) -> dict[str, Any]:
        return {"activities": self._clock.stop()}

    def launch_time(self) -> dict[str, Any]:
        """The host's time in a call when calls follow each other, as in use. A woken process is much slower."""
        assert self._inputs is not None
        function, inputs = self._function, self._inputs[2]
        times: list[float] = []
        started = time.monotonic()
        while not times or (len(times) < 3 and time.monotonic() < started + 0.002):
            times.append(CpuClock().time(lambda: function(inputs), type, 0)["launch_us"])
            self._clock.settle()
        return {"launch_us": min(times)}

    def call(self, layout: Layout | None, start: int, spin_us: float) -> dict[str, Any]:
        """Call the candidate on the inputs at `start`, and put its output after them. None means the last layout."""
        if layout is not None:
            storages = layout.storages(self._arena.bytes[start:])
            # A memory checker sees an overrun only if each input is an allocation of its own.
            self._inputs = (layout, start, layout.over([s.clone() for s in storages] if self._inspected else storages))
        assert self._inputs is not None
        layout, start, inputs = self._inputs
        parts: list[torch.Tensor] = []
        if self._inspected:
            torch.cuda.profiler.start()
        function, device = self._function, self._device
        if device == "cpu":
            _move_to_first_core()
        reading = self._clock.time(lambda: function(inputs), lambda output: flatten(output, device, parts), spin_us)
        self._clock.settle()
        copies, end = [], start + layout.size
        for part in parts:
            if end + len(part) > self._arena.size:
                raise CandidateFailure("wrong", f"the output is far larger than the reference's: {reading['output']}")
            copies.append((self._arena.bytes[end : end + len(part)], part))
            end += aligned(len(part))
        if self._inspected:
            torch.cuda.profiler.stop()
        self._clock.deliver(copies)
        self._clock.settle()
        key = getattr(sys.modules.get("warpkit"), "last_key", None)
        return reading | {"interpreted": self._interpreted, "key": repr(key)}
