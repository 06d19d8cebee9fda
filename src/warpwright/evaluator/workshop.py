"""Gets a candidate from its source to a runner that holds the device, with as little as possible done in that turn."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from pydantic import BaseModel

from warpwright.errors import MachineError
from warpwright.evaluator.device import Device
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.layout import Layout
from warpwright.evaluator.processes import ForkServer, Workspace
from warpwright.evaluator.session import Session
from warpwright.problems.base import Problem
from warpwright.records import Binary, Knobs, Source

_KEPT_BUILDS = 8
_PROVEN_TIMEOUT_S = 600.0
# Each runner that waits for the device holds a context, of about half a gigabyte.
_WAITING_RUNNERS, _EARLY_RUNNERS = 4, 2


class Built(BaseModel, extra="forbid"):
    import_needs_device: bool = True
    stopped: str = "the build pass did not run"  # why tracing ended early, if it did


class _Binaries(BaseModel, extra="forbid"):
    binaries: list[Binary]


class Workshop:
    def __init__(self, server: ForkServer, device: Device, support: Mapping[str, str], timeout: float) -> None:
        self.server, self._device, self._support, self._timeout = server, device, support, timeout
        self.pool = ThreadPoolExecutor(256)
        self._cores = threading.Semaphore(len(os.sched_getaffinity(0)))
        self._waiting, self._early = threading.Semaphore(_WAITING_RUNNERS), threading.Semaphore(_EARLY_RUNNERS)
        self._kept: OrderedDict[str, Workspace] = OrderedDict()
        self._lock = threading.Lock()

    def workspace(self, source: Source, *, proven: bool = False) -> Workspace:
        """A short limit that was meant for a new candidate is not held against the baseline or the best."""
        return Workspace(self.server.root, source, self._support, max(self._timeout, _PROVEN_TIMEOUT_S * proven))

    def keep(self, workspace: Workspace) -> None:
        """Keep its compiled files for a duel. That uses new seeds, so nothing else left in the folder can help."""
        with self._lock:
            self._kept[workspace.source.hash] = workspace
            self._kept.move_to_end(workspace.source.hash)
            if len(self._kept) > _KEPT_BUILDS:
                del self._kept[list(self._kept)[0]]  # noqa: RUF015

    def kept(self, source: Source) -> Workspace:
        with self._lock:
            return self._kept.get(source.hash) or self.workspace(source, proven=True)

    def build(self, workspace: Workspace, layouts: list[Layout], knobs: Knobs | None = None) -> Built:
        with self._cores:
            child = self.server.start("build", workspace)
            try:
                return child.ask((list(workspace.source.files), knobs or {}, layouts), Built, "building")
            except CandidateFailure as failure:
                # Native code that is handed tensors without contents may crash, through no fault of its own.
                if failure.status == "runtime_error" and not child.kill()["reason"]:
                    return Built(stopped=failure.message)
                raise
            finally:
                child.close()

    def disassemble(self, workspace: Workspace) -> "Future[list[Binary]]":
        def read() -> list[Binary]:
            child = self.server.start("disassemble", workspace)
            try:
                return child.ask(None, _Binaries, "disassembling", limit=20).binaries[:32]
            except CandidateFailure:
                return []
            finally:
                child.close()

        return self.pool.submit(read)

    def session(self, workspace: Workspace, problem: Problem | None) -> Session:
        return Session(self.server.start("run", workspace), self._device, problem)

    @contextmanager
    def ready(self, workspace: Workspace, problem: Problem | None, built: "Future[Built]") -> Iterator[Session]:
        """A runner with its context made and, unless that would use the device, the candidate imported."""
        with ExitStack() as stack:
            # A few runners start while their build is still going. The rest wait, so slow builds cannot starve them.
            slots = self._early
            if not slots.acquire(blocking=False):
                built.result()
                (slots := self._waiting).acquire()
            stack.callback(threading.Timer(self._device.head_start_seconds, slots.release).start)
            try:
                session = stack.enter_context(self.session(workspace, problem))
                session.prepare()
            except MachineError:
                with self._device.held():  # the candidate that held it may have taken all of its memory
                    session = stack.enter_context(self.session(workspace, problem))
                    session.prepare()
            if not built.result().stopped:
                # Nothing is left to compile, so a call that takes this long is a hang, and others are waiting.
                session.call_limit = max(20.0, self._timeout / 6)
            if not built.result().import_needs_device:
                session.load(workspace.source)
            yield session
