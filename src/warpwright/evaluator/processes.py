"""The judge's handles on the fork server and on the sandboxed processes that it starts. No torch."""

import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from warpwright.candidates.files import TASK_NAME, TASK_TEXT
from warpwright.errors import MachineError
from warpwright.evaluator import sandbox
from warpwright.evaluator.channel import HEADER, MAGIC, frame
from warpwright.evaluator.failure import CandidateFailure
from warpwright.records import Source

MAX_REPLY_BYTES = 64 << 20
MAX_MESSAGE_CHARS = 6000
OUTPUT_TAIL_BYTES = 4000
_LIBRARY_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",  # or importing NumPy starts threads, which a fork would lose
    "TEARDOWN_CUPTI": "0",  # the profiler stays ready between recordings
    "GOMP_SPINCOUNT": "2000",  # threads that spin for long turn a 100 us call into 8 ms when one core is taken
}

Reply = TypeVar("Reply", bound=BaseModel)


class _Failed(BaseModel):
    failure: Literal["compile_error", "runtime_error", "wrong", "invalid"]
    message: str


class Workspace:
    """A candidate's scratch folder, with its files and compile caches. It is removed when the last user lets go."""

    def __init__(self, root: Path, source: Source, support: Mapping[str, str], timeout: float) -> None:
        self._folder = tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True)
        weakref.finalize(self, self._folder.cleanup)
        self.path = Path(self._folder.name)
        self.source, self.timeout = source, timeout
        kit = files("warpwright.candidates").joinpath("warpkit.py").read_text()
        for name, text in {"warpkit.py": kit, TASK_NAME: TASK_TEXT, **support, **source.files}.items():
            try:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).write_text(text, encoding="utf-8")
            except (UnicodeError, NotADirectoryError, FileExistsError) as error:
                raise CandidateFailure("compile_error", f"{name} cannot be written as a text file: {error}") from None


class Child:
    """One sandboxed process group. Nothing that it sends is trusted, and its time counts only while it is thawed."""

    def __init__(self, workspace: Workspace, connection: socket.socket, log: int, status: int) -> None:
        self.workspace: Workspace | None = workspace
        self._socket, self._log, self._timeout = connection, log, workspace.timeout
        self._status = os.fdopen(status, "rb", buffering=0)
        self._ending: dict[str, Any] | None = None
        self._lock = threading.RLock()
        self._spent, self._frozen = 0.0, False
        if not (line := self._status.readline()):
            raise MachineError("the evaluator's fork server has stopped")
        self.pid: int = json.loads(line)["pid"]

    def allow(self, seconds: float) -> None:
        """Allow this long, counting from now, in place of what was left."""
        self._spent, self._timeout = 0.0, seconds

    def extend(self, seconds: float) -> None:
        self._timeout += seconds

    def freeze(self) -> None:
        self._frozen = True
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._frozen = False
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        with self._lock, suppress(ProcessLookupError):
            if self._ending is None and not _ready(self._status.fileno(), 0):
                os.killpg(self.pid, number)

    def ask(
        self, request: Any, reply: type[Reply], doing: str, limit: float | None = None, descriptors: Sequence[int] = ()
    ) -> Reply:
        """Send a request and wait for its reply. `doing` completes the sentence that reports a hang or a crash."""
        try:
            return self._exchange(request, reply, doing, limit, descriptors)
        except CandidateFailure as failure:
            raise self.blame(failure) from None

    def _exchange(
        self, request: Any, reply: type[Reply], doing: str, limit: float | None, descriptors: Sequence[int]
    ) -> Reply:
        deadline = min(self._timeout, self._spent + (limit or self._timeout))
        allowed = self._timeout if deadline == self._timeout else limit
        message = frame(pickle.dumps(request))
        try:
            self._socket.settimeout(self._timeout)
            sent = socket.send_fds(self._socket, [message[:4096]], descriptors) if descriptors else 0
            if sent < len(message):
                self._socket.sendall(message[sent:])
            magic, size = HEADER.unpack(self._read(HEADER.size, deadline))
            if magic != MAGIC or size > MAX_REPLY_BYTES:
                raise ValueError
            answer = json.loads(self._read(size, deadline))
            if "failure" not in answer:
                return reply.model_validate(answer)
            failed = _Failed.model_validate(answer)
        except TimeoutError:
            raise CandidateFailure("timeout", f"no result within {allowed:g} s, {doing}") from None
        except (EOFError, ConnectionError):
            raise CandidateFailure("runtime_error", f"{self._death()}, {doing}") from None
        except (ValueError, TypeError, RecursionError, ValidationError):
            raise CandidateFailure("invalid", f"the candidate wrote to the evaluator's channel, {doing}") from None
        raise CandidateFailure(failed.failure, f"{doing}:\n{failed.message[:MAX_MESSAGE_CHARS]}")

    def _read(self, size: int, deadline: float) -> bytes:
        data = bytearray()
        while len(data) < size:
            started = time.monotonic()
            if _ready(self._socket.fileno(), 0.05):
                if not (chunk := self._socket.recv(min(size - len(data), 1 << 20))):
                    raise EOFError
                data += chunk
            self._spent += 0 if self._frozen else time.monotonic() - started
            if self._spent > deadline:
                raise TimeoutError
        return bytes(data)

    def _death(self) -> str:
        _ready(self._status.fileno(), 2)
        ending = self.kill()
        if ending["reason"]:
            return f"the candidate {ending['reason']}"
        if ending["code"] < 0:
            return f"the process died of signal {-ending['code']} ({signal.strsignal(-ending['code'])})"
        return f"the process exited with code {ending['code']}"

    def blame(self, failure: CandidateFailure) -> CandidateFailure:
        failure.workspace, failure.output = self.workspace, self.output()
        return failure

    def output(self, size: int = OUTPUT_TAIL_BYTES) -> str:
        start = max(0, os.fstat(self._log).st_size - size)
        return os.pread(self._log, size, start).decode(errors="replace")

    def finish(self, seconds: float) -> None:
        """Let it end by itself, so that a tool wrapped around it prints its report."""
        self.thaw()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        if self._ending is None:
            _ready(self._status.fileno(), seconds)

    def kill(self) -> dict[str, Any]:
        """End the group, and wait until it has released the device."""
        with self._lock:
            if self._ending is None:
                self._signal(signal.SIGKILL)
                if not _ready(self._status.fileno(), 60):
                    raise MachineError("a killed candidate has not ended after 60 s: the GPU may need a reset")
                if not (line := self._status.readline()):
                    raise MachineError("the evaluator's fork server has stopped")
                self._ending = json.loads(line)
            assert self._ending is not None
            return self._ending

    def close(self, delay: float = 0.0) -> None:
        """End the group without waiting: tearing down a GPU context takes longer than the next candidate's start."""
        self._signal(signal.SIGSTOP if delay else signal.SIGKILL)
        threading.Timer(delay, self._release).start()

    def _release(self) -> None:
        with suppress(MachineError):
            self.kill()
        self._ending = self._ending or {}
        self._socket.close()
        self._status.close()
        os.close(self._log)
        self.workspace = None


def _ready(descriptor: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


class ForkServer:
    def __init__(self) -> None:
        """Start importing PyTorch in the server. Call this first, so that the judge's own import runs beside it."""
        self.root = Path(tempfile.mkdtemp(prefix="warpwright-")).resolve()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "warpwright.evaluator.forkserver", str(theirs.fileno()), self.root],
                env=sandbox.environment() | _LIBRARY_SETTINGS,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._helpers: weakref.WeakSet[Child] = weakref.WeakSet()
        self._paused = False
        self._lock = threading.Lock()

    def configure(self, settings: Mapping[str, Any]) -> None:
        self._socket.send(json.dumps(settings).encode())

    def start(
        self, role: str, workspace: Workspace, wrapper: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> Child:
        job = {"role": role, "scratch": str(workspace.path), "wrapper": wrapper, "environment": environment or {}}
        ours, theirs = socket.socketpair()
        status, reporter = os.pipe()
        with theirs, tempfile.TemporaryFile("a+b", dir=self.root) as log:
            try:
                socket.send_fds(self._socket, [json.dumps(job).encode()], [theirs.fileno(), log.fileno(), reporter])
            except ConnectionError:
                raise MachineError("the evaluator's fork server has stopped") from None
            finally:
                os.close(reporter)
            child = Child(workspace, ours, os.dup(log.fileno()), status)
        if role != "run":
            with self._lock:
                self._helpers.add(child)
                if self._paused:
                    child.freeze()
        return child

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop all builds for a while, because the CPU is what is being timed."""
        self._pause(True)
        try:
            yield
        finally:
            self._pause(False)

    def _pause(self, paused: bool) -> None:
        with self._lock:
            self._paused = paused
            for child in self._helpers:
                child.freeze() if paused else child.thaw()

    def close(self) -> None:
        self._socket.close()
        self._process.wait()
