"""The evaluator as its callers see it. The judge runs in another process, so this imports no torch."""

import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_json

from warpwright.candidates.shipped_kernels import is_shipped
from warpwright.errors import MachineError, UsageError
from warpwright.evaluator import sandbox as confinement
from warpwright.records import Duel, Knobs, Setup, Source, Trial, Verdict, Yardstick


class Evaluator:
    """A running judge for one problem and target. Its methods block, and many threads may call them at once."""

    setup: Setup
    device_seconds: float  # how long candidates have held the device so far
    devices = 1

    def __init__(
        self,
        problem: str,
        target: str | None = None,
        *,
        data: str | None = None,
        timeout: float = 180.0,
        sandbox: bool = True,
        private: Sequence[Path] = (),
    ) -> None:
        """Start the judge and wait until it has loaded the problem. `private` paths are hidden from candidates."""
        self.device_seconds = 0.0
        self._no_sandbox = confinement.unavailable() if sandbox else None
        self._waiting: dict[int, Future[Any]] | None = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        # Its own session keeps Ctrl-C away: it ends when its input closes, even if this process is killed.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "warpwright.evaluator.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Idle threads of the judge's must not spin on the cores that a CPU kernel is timed on.
            env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()
        beside = [f"{path.resolve()}{suffix}" for path in private for suffix in ("", "-wal", "-shm")]
        options = {"confine": sandbox and not self._no_sandbox, "private": [Path.home(), Path.cwd(), *beside]}
        try:
            self.setup = Setup(
                **self._call("open", problem=problem, target=target, data=data, timeout=timeout, **options)
            )
        except BaseException:
            self.close()
            raise

    def yardsticks(self) -> list[Yardstick]:
        """The baseline and floor of each benchmark shape; empty if the GPU is absent."""
        return [Yardstick(**item) for item in self._call("yardsticks")] if self.setup.hardware.present else []

    def may_run(self, source: Source) -> bool:
        """False for code that we did not ship, on a machine that cannot confine it."""
        return not self._no_sandbox or is_shipped(source)

    def evaluate(self, source: Source, best: Verdict | None = None) -> Verdict:
        """Build, verify and time. Timing stops early on shapes where the candidate is far behind `best`."""
        return Verdict(**self._call("evaluate", source=source, best=best))

    def duel(self, challenger: Source, best: Source | None, *, inspect: bool = True) -> Duel:
        """The second run that decides whether `challenger` becomes the best. `inspect` adds NVIDIA's tools."""
        return Duel(**self._call("duel", source=challenger, best=best, inspect=inspect))

    def sweep(self, source: Source, configurations: Sequence[Knobs]) -> list[Trial]:
        """Check and time many knob settings of one source, on the benchmark shapes only."""
        return [Trial(**trial) for trial in self._call("sweep", source=source, configurations=list(configurations))]

    def _call(self, verb: str, **arguments: Any) -> Any:
        if not all(self.may_run(value) for value in arguments.values() if isinstance(value, Source)):
            raise UsageError(
                f"this machine cannot confine a candidate ({self._no_sandbox}); "
                "pass --no-sandbox to run it with your own rights"
            )
        assert self._process.stdin
        reply: Future[Any] = Future()
        with self._lock:
            if self._waiting is None or self._process.stdin.closed:
                raise MachineError("the evaluator has stopped")
            self._waiting[number := next(self._numbers)] = reply
            with suppress(BrokenPipeError):  # the listener reports it
                self._process.stdin.write(to_json({"id": number, "verb": verb, "arguments": arguments}) + b"\n")
                self._process.stdin.flush()
        return reply.result()

    def _listen(self) -> None:
        assert self._process.stdout and self._waiting is not None
        with self._process.stdout as replies:
            for reply in (json.loads(line) for line in replies if line.endswith(b"\n")):
                self.device_seconds = reply["device_seconds"]
                waiting = self._waiting.pop(reply["id"])
                if "error" in reply:
                    error = (UsageError if reply["exit_code"] == UsageError.exit_code else MachineError)(reply["error"])
                    error.add_note(reply.get("traceback", ""))
                    waiting.set_exception(error)
                else:
                    waiting.set_result(reply["result"])
        with self._lock:
            abandoned, self._waiting = self._waiting, None
        for waiting in abandoned.values():
            waiting.set_exception(MachineError(f"the evaluator has stopped (exit code {self._process.wait()})"))

    def close(self) -> None:
        """End every process and remove every scratch folder. Calls in flight raise `MachineError`."""
        assert self._process.stdin
        with self._lock, suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
