"""The trusted side: owns the seeds, inputs, reference, comparison and statistics, and never imports a candidate."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import TypeVar

import psutil
import torch

from warpwright import problems
from warpwright.errors import MachineError
from warpwright.evaluator import binaries, hardware, sandbox, timing
from warpwright.evaluator.calibration import Calibration, calibrate
from warpwright.evaluator.device import Device
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.forms import call_form
from warpwright.evaluator.inputs import Inputs
from warpwright.evaluator.layout import describe
from warpwright.evaluator.processes import ForkServer, Workspace
from warpwright.evaluator.protocol import (
    MIN_CALLS,
    EarlyStop,
    Plan,
    Supply,
    allow_for_baseline,
    check_tests,
    never,
    time_shapes,
)
from warpwright.evaluator.session import Session
from warpwright.evaluator.timing import Sample
from warpwright.evaluator.workshop import Built, Workshop
from warpwright.problems.audit import audit
from warpwright.records import Binary, Setup, ShapeResult, Source, Verdict, aggregate, shape_label

# Changes whenever a stored verdict would no longer be given.
VERSION = "1"
CALLS = 9
# A shape is not repeated further once a call is this far behind the best's.
_HOPELESS_RATIO = 1.5
_RETIMINGS = 3

T = TypeVar("T")


class Disturbed(Exception):
    """A turn must be taken again: the GPU was shared, or the judge's cache left it short of memory."""


class Judge:
    def __init__(
        self,
        server: ForkServer,
        problem: str,
        target: str | None,
        data: str | None,
        timeout: float,
        confine: bool,
        private: Sequence[str],
    ) -> None:
        self.hardware = hardware.find(target)
        settings = {
            "hardware": self.hardware.model_dump(),
            "confine": confine,
            "read": [str(path) for path in sandbox.readable(map(Path, private))],
            "max_memory": psutil.virtual_memory().total // 2,
        }
        server.configure(settings)
        self.device, self.timeout = Device(self.hardware, server), timeout
        loaded = problems.load(problem)
        with self.device.held():
            self.problem, data = audit(loaded, self.device.name, data)
        self.shop = Workshop(server, self.device, self.problem.support_files, timeout)
        brief = self.problem.brief("cpu" if self.hardware.kind == "cpu" else "cuda")
        timer = "cupti-span" if self.device.gpu else "host-clock" if self.hardware.present else "none"
        timer += "+launch" * (self.problem.counts_launch and self.device.gpu)
        libraries = hardware.libraries(self.hardware) | {"evaluator": VERSION}
        self.setup = Setup(brief=brief, hardware=self.hardware, data=data, timer=timer, libraries=libraries)
        shapes = {shape_label(shape): shape for shape in brief.tests + brief.benchmarks}
        if not self.hardware.present:
            self.layouts = {n: describe(self.problem.sketch(s, data), "cpu")[0] for n, s in shapes.items()}
            return
        self.inputs = Inputs(self.problem, self.device.name)
        self.layouts, sizes, forms = {}, {}, []
        with self.device.held():
            for label, shape in shapes.items():
                first = self.inputs.get(shape, data, 0)
                self.layouts[label], sizes[label] = first.layout, len(first.image) + first.output_room
                forms.append(call_form(first.layout, first.expected))
        self.setup = self.setup.model_copy(update={"brief": brief.model_copy(update={"forms": forms})})
        self.plan = Plan(brief.tests, brief.benchmarks, data, self.problem.data_kinds, sizes)
        self.calibration: Future[list[Calibration]] = self.shop.pool.submit(
            calibrate, self.shop, self.device, self.inputs, self.plan, timeout
        )

    def build(self, workspace: Workspace) -> "Future[Built]":
        return self.shop.pool.submit(self.shop.build, workspace, list(self.layouts.values()))

    def evaluate(self, source: Source, best: Verdict | None) -> Verdict:
        started = time.monotonic()
        try:
            workspace = self.shop.workspace(source)
            verdict = self._run(workspace, best) if self.hardware.present else self._compile(workspace)
        except CandidateFailure as failure:
            verdict = failed(failure)
        return verdict.model_copy(update={"seconds": time.monotonic() - started})

    def _compile(self, workspace: Workspace) -> Verdict:
        built = self.build(workspace).result()
        found = self.shop.disassemble(workspace).result()
        self._require_architecture(found)
        message = f"compiled for {self.hardware.name}, which is not here: it has not run"
        if built.stopped:
            message += f". Only what comes before this was compiled:\n{built.stopped[:2000]}"
        return Verdict(status="compiled", message=message, binaries=found)

    def _require_architecture(self, found: list[Binary]) -> None:
        if self.hardware.kind == "cuda" and (message := binaries.mismatch(found, self.hardware)):
            raise CandidateFailure("compile_error", message)

    def _run(self, workspace: Workspace, best: Verdict | None) -> Verdict:
        built = self.build(workspace)

        def disassemble() -> list[Binary]:
            return self.shop.disassemble(workspace).result() if self.device.gpu and not built.exception() else []

        found = self.shop.pool.submit(disassemble)
        try:
            verdict = self.undisturbed(lambda: self._measure(workspace, built, best))
        except CandidateFailure:
            self._require_architecture(found.result())
            raise
        if verdict.score_us and not (best and best.score_us and verdict.score_us >= best.score_us):
            self.shop.keep(workspace)
        return verdict.model_copy(update={"binaries": found.result()})

    def _measure(self, workspace: Workspace, built: "Future[Built]", best: Verdict | None) -> Verdict:
        def hopeless(index: int, samples: list[Sample]) -> bool:
            if not (best and best.shapes) or len(samples) < MIN_CALLS:
                return False
            return min(s.rough_us or s.time_us for s in samples) > _HOPELESS_RATIO * best.shapes[index].time_us + 20

        with self.turn([(workspace, built)]) as (session,):
            supply = Supply(self.inputs)
            check_tests(session, self.plan, supply)
            if session.interpreted:
                message = "right on the test shapes in Triton's interpreter; not timed"
                return Verdict(status="checked", message=message, output=session.child.output())
            (samples,) = self.timed([session], supply, CALLS, hopeless)
            return self.verdict(session, samples)

    def timed(
        self, sessions: list[Session], supply: Supply, calls: int, stop: EarlyStop = never
    ) -> list[list[list[Sample]]]:
        """The timed calls by session and shape. A stall of the machine is charged as hidden work is, but it passes."""
        samples = time_shapes(sessions, self.plan, supply, calls, stop)
        for index, calibration in enumerate(self.calibration.result()):
            plan = self.plan.only(index)
            before: list[float] = []
            for _ in range(_RETIMINGS):
                now = [calibration.cross_checked_us(own[index]) for own in samples]
                steady = before and all(abs(new / old - 1) < 0.05 for new, old in zip(now, before, strict=True))
                if steady or not any(calibration.charges(own[index]) for own in samples):
                    break
                before = now
                for own, again in zip(samples, time_shapes(sessions, plan, supply, calls, thorough=False), strict=True):
                    own[index] = again[0]
        return samples

    @contextmanager
    def turn(self, builds: Sequence[tuple[Workspace, "Future[Built]"]]) -> Iterator[list[Session]]:
        """Runners with their candidates imported, and the device to themselves."""
        with ExitStack() as waiting:
            sessions = [waiting.enter_context(self.shop.ready(w, self.problem, built)) for w, built in builds]
            baseline_us = [calibration.yardstick.baseline_us for calibration in self.calibration.result()]
            for session in sessions:
                allow_for_baseline(session, baseline_us)
            with self.device.held(), waiting.pop_all():
                self.device.wait_until_quiet(self.timeout)
                for session, (workspace, built) in zip(sessions, builds, strict=True):
                    if built.result().import_needs_device:
                        session.load(workspace.source)
                try:
                    yield sessions
                except torch.OutOfMemoryError:
                    raise self._out_of_memory(sessions) from None
                if self.device.busy():
                    raise Disturbed

    def _out_of_memory(self, sessions: list[Session]) -> Exception:
        for session in sessions:
            free = torch.cuda.mem_get_info()[0]
            session.child.kill()
            now, total = torch.cuda.mem_get_info()
            if now - free > total / 2:
                return session.failure("runtime_error", f"the candidate took {(now - free) >> 30} GiB of device memory")
        if self.inputs.shed():
            return Disturbed()
        return MachineError("the evaluator ran out of device memory while checking a candidate")

    def undisturbed(self, measure: Callable[[], T]) -> T:
        for _ in range(3):
            try:
                return measure()
            except Disturbed:
                continue
        with self.device.held():
            if self.device.busy():
                raise MachineError("another process keeps using the GPU, so no timing on it can be trusted")
        raise CandidateFailure("invalid", "the candidate keeps the GPU busy after its calls have ended")

    def verdict(self, session: Session, samples: list[list[Sample]]) -> Verdict:
        shapes = [self._result(session, *pair) for pair in zip(self.calibration.result(), samples, strict=True)]
        score_us = aggregate([shape.time_us for shape in shapes], self.problem.ranking)
        return Verdict(status="ok", score_us=score_us, shapes=shapes, output=session.child.output())

    def _result(self, session: Session, calibration: Calibration, samples: list[Sample]) -> ShapeResult:
        time_us, label = calibration.cross_checked_us(samples), shape_label(calibration.yardstick.shape)
        launch_us = session.launch_us.get(label, median(sample.launch_us for sample in samples))
        if time_us < calibration.least_us:
            raise session.failure(
                "invalid",
                f"at {label}: {time_us:.2f} us is less than the device can do; "
                f"the floor is {calibration.yardstick.floor_us:.2f} us",
            )
        return ShapeResult(
            **calibration.yardstick.model_dump(),
            time_us=session.counted_us(time_us, calibration.yardstick.shape, samples, self.problem),
            spread_us=timing.spread_us(samples),
            launch_us=launch_us,
            calls=len(samples),
            launches=timing.launches(samples),
        )


def failed(failure: CandidateFailure) -> Verdict:
    failure.release()
    return Verdict(status=failure.status, message=failure.message, output=failure.output)
