"""Requests and replies as JSON lines, many at a time, between two processes that may be on different machines."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from pydantic_core import to_json

from warpwright.errors import MachineError, UsageError, WarpwrightError

Message = dict[str, Any]

HEARTBEAT_SECONDS = 15
SILENCE_SECONDS = 120  # after which a server that has had heartbeats takes its caller for gone


class LostError(MachineError):
    """The other side has gone, so a request may or may not have been carried out."""


class Link(Protocol):
    @property
    def remote(self) -> bool:
        """Whether the other side may have other files, and another version of this package."""

    def exchange(self, verb: str, arguments: Mapping[str, Any]) -> Message:
        """The reply, for `result` to read. Raises `LostError`."""

    def close(self, seconds: float | None = None) -> None:
        """Hang up, and wait at most this long for the other side to clean up."""


def result(reply: Message) -> Any:
    if "error" not in reply:
        return reply["result"]
    error = (UsageError if reply["exit_code"] == UsageError.exit_code else MachineError)(reply["error"])
    error.add_note(reply.get("traceback", ""))
    raise error


class Pipe:
    """A link to a command that runs `serve`."""

    remote = False

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.answered = False
        self._cause = "the evaluator has stopped"
        self._waiting: dict[int, Future[Message]] | None = {}
        self._numbers, self._lock, self._writing = itertools.count(), threading.Lock(), threading.Lock()
        self._complaints: deque[str] = deque(maxlen=20)
        self._closed = threading.Event()
        # Its own session keeps Ctrl-C away: it ends when its input closes, even if this process is killed.
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
        self._relay = threading.Thread(target=self._pass_on_errors, daemon=True)
        self._relay.start()
        threading.Thread(target=self._listen, daemon=True).start()

    def exchange(self, verb: str, arguments: Mapping[str, Any]) -> Message:
        reply: Future[Message] = Future()
        with self._lock:
            if self._waiting is None or self._closed.is_set():
                raise LostError(self._cause)
            self._waiting[number := next(self._numbers)] = reply
        self._write(to_json({"id": number, "verb": verb, "arguments": arguments}))
        return reply.result()

    def _write(self, line: bytes) -> None:
        assert self.process.stdin
        with self._writing, suppress(BrokenPipeError, ValueError):  # the listener reports it
            self.process.stdin.write(line + b"\n")
            self.process.stdin.flush()

    def keep_alive(self) -> None:
        """Send heartbeats, so that the other side frees its device if the connection goes silent."""

        def beat() -> None:
            while not self._closed.wait(HEARTBEAT_SECONDS):
                self._write(b"")

        threading.Thread(target=beat, daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdout and self._waiting is not None
        try:
            with self.process.stdout as lines:
                # A login script may print something first.
                for line in (line for line in lines if line.startswith(b'{"id":') and line.endswith(b"\n")):
                    reply, self.answered = json.loads(line), True
                    self._waiting.pop(reply["id"]).set_result(reply)
            self._relay.join(0.5)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        finally:
            with self._lock:
                abandoned, self._waiting = self._waiting, None
                self._cause = self.explain(self.process.returncode, self._complaints[-1] if self._complaints else "")
            for waiting in abandoned.values():
                waiting.set_exception(LostError(self._cause))

    def explain(self, code: int | None, complaint: str) -> str:
        """Why the link broke, given the command's exit code and its last line of errors."""
        return f"the evaluator has stopped (exit code {code}){f': {complaint}' if complaint else ''}"

    def _pass_on_errors(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in (line.decode(errors="replace").rstrip() for line in lines):
                if line:
                    self._complaints.append(line[:500])
                self.overhear(line)

    def overhear(self, line: str) -> None:
        """A line of the command's standard error."""
        note(line)

    def close(self, seconds: float | None = None) -> None:
        assert self.process.stdin
        self._closed.set()
        if self.remote:  # a stalled connection would block the last write; hanging up has the same effect there
            self.process.terminate()
        with self._writing, suppress(BrokenPipeError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)


def note(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(text + "\n")


def serve(act: Callable[[str, Message], Any], status: Callable[[], Message] = dict) -> None:
    """Answer each line of standard input in a thread of its own, until that closes. `status` goes with each reply."""
    # A problem may print, so the replies get a descriptor of their own.
    replies, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def answer(request: Message) -> None:
        reply: Message = {"id": request["id"]}
        try:
            reply["result"] = act(request["verb"], request["arguments"])
        except WarpwrightError as error:
            reply |= {"error": str(error), "exit_code": error.exit_code}
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(place.filename)}:{place.lineno}"
            reply |= {"error": f"the evaluator failed at {where}: {error!r}", "exit_code": MachineError.exit_code}
            reply["traceback"] = traceback.format_exc()
        with lock, suppress(BrokenPipeError):
            replies.write(b"\n" + to_json(reply | status()) + b"\n")
            replies.flush()

    for line in sys.stdin.buffer:
        if line == b"\n":
            signal.alarm(SILENCE_SECONDS)
        elif line.endswith(b"\n"):
            threading.Thread(target=answer, args=[json.loads(line)], daemon=True).start()
