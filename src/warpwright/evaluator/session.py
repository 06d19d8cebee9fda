"""The judge's side of one runner: writes an input set, has the candidate called, and checks what came of it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import cloudpickle
import torch
from pydantic import BaseModel, Field

from warpwright.errors import MachineError
from warpwright.evaluator import memory, timing
from warpwright.evaluator.arena import Arena
from warpwright.evaluator.device import Device
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.inputs import InputSet
from warpwright.evaluator.layout import Layout, unflatten
from warpwright.evaluator.processes import Child
from warpwright.evaluator.timing import Activity, Sample
from warpwright.problems.base import Problem
from warpwright.records import Knobs, Shape, Source, Status, shape_label

# How far inputs are moved to catch a candidate that keeps their addresses. It keeps PyTorch's alignment.
_MOVE_BYTES = (1 << 20) + 512
_MAX_SPIN_US = 20_000
# On a problem this large, a runner may need the memory that the judge or the last runner holds.
_LARGE_BYTES = 1 << 30
_START_LIMIT_S = 120.0
# A call that keeps the host this long may launch more kernels than a trace holds, and events time it as well.
_MAX_TRACED_LAUNCH_US = 30_000

_Microseconds = Annotated[float, Field(ge=0, le=1e12)]


class _Done(BaseModel, extra="forbid"):
    pass


class _Launched(BaseModel, extra="forbid"):
    launch_us: _Microseconds


class _Called(_Launched):
    output: Any
    ahead: bool = False
    rough_us: _Microseconds = 0
    interpreted: bool
    key: str = Field(max_length=2000)


class _Trace(BaseModel, extra="forbid"):
    activities: list[tuple[str, int, _Microseconds, _Microseconds, dict[str, Any]]]


class Session:
    """The runner is frozen except while it answers, so nothing of the candidate's can work between calls."""

    def __init__(self, child: Child, device: Device, problem: Problem | None) -> None:
        """With no `problem`, outputs are not checked: that is for the baseline and the floor."""
        self.child, self._device, self._problem = child, device, problem
        self.call_limit: float | None = None
        self.interpreted = False
        self.key = ""
        self.launch_us: dict[str, float] = {}
        self._spins_us: dict[str, float] = {}
        self._arena: Arena | None = None
        self._placed: tuple[Layout, int] | None = None
        self._recorded: list[Sample] | None = None

    def prepare(self, *, inspected: bool = False) -> None:
        """Start the runner's use of the device. No code of the candidate's has run yet, so a failure is ours."""
        assert self.child.workspace
        self.child.allow(_START_LIMIT_S)
        try:
            self._ask("prepare", inspected, doing="starting the runner")
        except CandidateFailure as failure:
            cause = self.child.output().strip().rpartition("\n")[2]
            raise MachineError(f"{failure.message} {cause}".strip()) from None
        self.child.allow(self.child.workspace.timeout)

    def load(self, source: Source, knobs: Knobs | None = None) -> None:
        self._ask("load", list(source.files), knobs or {}, doing="importing the candidate")

    def adopt(self, function: Any) -> None:
        self._ask("adopt", cloudpickle.dumps(function), doing="loading the baseline")

    def _ask(self, verb: str, *arguments: Any, doing: str, reply: Any = _Done, **options: Any) -> Any:
        self.child.thaw()
        try:
            return self.child.ask((verb, arguments), reply, doing, **options)
        finally:
            self.child.freeze()

    def reserve(self, size: int) -> None:
        """Share enough memory for input sets whose image and output take `size` bytes."""
        if self._arena is None or self._arena.size < size + _MOVE_BYTES:
            self._release()
            self._arena = arena = Arena(self._device.name, size + _MOVE_BYTES)
            self._ask("attach", arena.size, doing="sharing memory", descriptors=[arena.descriptor])

    def call(self, inputs: InputSet, what: str = "", *, moved: bool = False, spin_us: float = 0) -> Sample:
        self.reserve(len(inputs.image) + inputs.output_room)
        assert self._arena is not None
        start = _MOVE_BYTES if moved else 0
        shared = self._arena.bytes[start : start + len(inputs.image)]
        shared.copy_(inputs.image)
        layout = None if self._placed == (inputs.layout, start) and not moved else inputs.layout
        self._placed = (inputs.layout, start)
        doing = f"at {shape_label(inputs.shape)}{what}"
        if self._device.gpu and self._arena.size > _LARGE_BYTES:
            memory.make_room()
        self._device.hand_over()
        started = time.perf_counter_ns()
        called = self._ask("call", layout, start, spin_us, doing=doing, reply=_Called, limit=self.call_limit)
        wall_us = (time.perf_counter_ns() - started) / 1000
        self.interpreted |= called.interpreted
        self.key = called.key
        if self._problem:
            with self._blamed():
                output = unflatten(called.output, self._arena.bytes[start + len(inputs.image) :])
                _require_untouched(shared, inputs, doing)
                pristine = inputs.layout.over(inputs.layout.storages(shared))
                if complaint := self._problem.check(pristine, output, inputs.expected, inputs.bound):
                    raise CandidateFailure("wrong", f"{doing}: {complaint}")
        host_us = max(called.launch_us, 0.01)
        sample = Sample(wall_us, host_us, called.ahead, called.rough_us, host_us, host_us)
        if self._recorded is not None:
            self._recorded.append(sample)
        return sample

    def warm_up(self, inputs: InputSet, what: str) -> None:
        """A checked call, and on a GPU a few unchecked repeats of it that show how long the host takes to launch."""
        self.call(inputs, what)
        if self._device.gpu:
            label = shape_label(inputs.shape)
            reply = self._ask("launch_time", doing=f"at {label}", reply=_Launched, limit=self.call_limit)
            self.launch_us[label] = reply.launch_us
            # A runner that has just been woken launches several times more slowly.
            self._spins_us[label] = min(250 + 5 * reply.launch_us, _MAX_SPIN_US)

    def counted_us(self, time_us: float, shape: Shape, samples: list[Sample], problem: Problem) -> float:
        """With the launch time, where the problem counts it."""
        if not (problem.counts_launch and self._device.gpu):
            return time_us
        return timing.with_launch_us(time_us, self.launch_us[shape_label(shape)], samples)

    def traceable(self, shape: Shape) -> bool:
        return self.launch_us.get(shape_label(shape), 0) < _MAX_TRACED_LAUNCH_US

    def time(self, inputs: InputSet, what: str) -> Sample:
        label = shape_label(inputs.shape)
        if not self.traceable(inputs.shape):
            # A candidate could claim to be slow to escape the trace. It is held to that, with no spin to hide in.
            sample = self.call(inputs, what, spin_us=1)
            sample.time_us, sample.visit_us = max(sample.rough_us, _MAX_TRACED_LAUNCH_US), sample.rough_us
            return sample
        sample = self.call(inputs, what, spin_us=self._spins_us.get(label, 1))
        if self._device.gpu and not sample.ahead:
            # No spin is long enough for a candidate that waits for the device, so it does not grow without end.
            self._spins_us[label] = min(2 * self._spins_us[label], 2000 + 5 * self.launch_us[label], _MAX_SPIN_US)
        return sample

    @contextmanager
    def recording(self) -> Iterator[None]:
        """On leaving, the calls made inside have their times on the device."""
        if not self._device.gpu:
            yield
            return
        self._ask("start", doing="starting the profiler", limit=self.call_limit)
        samples = self._recorded = []
        try:
            yield
        finally:
            self._recorded = None
        trace = self._ask("stop", doing="reading the profiler", reply=_Trace, limit=self.call_limit)
        with self._blamed():
            timing.attribute([Activity(*activity) for activity in trace.activities], samples)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except CandidateFailure as failure:
            raise self.child.blame(failure) from None

    def failure(self, status: Status, message: str) -> CandidateFailure:
        return self.child.blame(CandidateFailure(status, message))

    def _release(self) -> None:
        if self._arena is not None:
            self._arena.close()
        self._arena = self._placed = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A wrong answer has been delivered whole. Any other failure may have left a kernel running.
        self.close(wait=error is not None and getattr(error, "status", None) not in ("wrong", "compile_error"))

    def close(self, *, wait: bool = False) -> None:
        """With `wait`, return only when a kernel that it may have left running has stopped."""
        if wait or (self._arena is not None and self._arena.size > _LARGE_BYTES):
            self.child.kill()
        self.child.close(self._device.head_start_seconds)
        self._release()


def _require_untouched(shared: torch.Tensor, inputs: InputSet, doing: str) -> None:
    regions: Sequence[Any] = inputs.layout.regions
    for region in regions:
        if region.role == "writable":
            shared[region.bytes] = inputs.image[region.bytes]
    if torch.equal(shared.view(torch.int64), inputs.image.view(torch.int64)):
        return
    first = int((shared != inputs.image).view(torch.uint8).argmax())
    nearest = min(regions, key=lambda region: max(region.start - first, first - region.bytes.stop + 1))
    number, view = next((n, v) for n, v in enumerate(inputs.layout.views) if regions[v.region] is nearest)
    name, offset = (
        f"input tensor {number} ({str(view.dtype).removeprefix('torch.')}, {view.shape})",
        first - nearest.start,
    )
    if 0 <= offset < nearest.size:
        raise CandidateFailure("invalid", f"{doing}: overwrote {name} at byte {offset}; it is not writable")
    raise CandidateFailure("invalid", f"{doing}: wrote out of bounds, at byte {offset} of the {nearest.size} of {name}")
