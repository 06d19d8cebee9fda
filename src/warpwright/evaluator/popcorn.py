"""Times candidates on GPU MODE's machines, through the user's own `popcorn-cli` and in benchmark mode only."""

import logging
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from warpwright import problems
from warpwright.candidates import gpumode
from warpwright.errors import MachineError, UsageError
from warpwright.evaluator import venue_report
from warpwright.records import VENUE_TIMER, Duel, Hardware, Knobs, Setup, Source, Trial, Verdict, Yardstick

_PROGRAMS = ("popcorn-cli", "popcorn")
# These releases submit a benchmark and then print only whether it passed.
_WITHOUT_TIMES = ((1, 3, 16), (1, 3, 23))
_ADVICE = "use release 1.3.15, or another that prints a time for each shape in benchmark mode"
_LIMIT_S = 3900.0  # the program itself waits an hour for the venue's queue
_RATE_LIMITED_TRIES = 3
_NOISE = 0.02  # two submissions may land on different machines, and the venue prints three digits


class Popcorn:
    """One submission at a time. Nothing of a candidate runs on this machine."""

    devices = 1

    def __init__(self, problem: str, gpu: str, *, data: str | None = None, timeout: float = 180.0) -> None:
        """`timeout` is not used: the venue keeps its own limits, and most of the wait is its queue."""
        if not re.fullmatch(r"\w+", gpu):
            raise UsageError("name the venue's GPU after the colon, as in --target popcorn:B200")
        if data not in (None, "venue"):
            raise UsageError(f"GPU MODE times its own data, so --data cannot be {data!r} with a popcorn target")
        self._program, version = _program()
        brief = problems.load(problem).brief("cuda")
        if brief.venue is None or brief.venue.name != "gpumode":
            raise UsageError(f"{brief.name} has no GPU MODE leaderboard, so popcorn-cli cannot time it")
        self._venue = brief.venue.model_copy(update={"gpu": gpumode.offered(brief.venue, gpu)})
        libraries = {"popcorn-cli": version, "leaderboard": self._venue.leaderboard}
        hardware = _hardware(str(self._venue.gpu))
        self.setup = Setup(brief=brief, hardware=hardware, data="venue", timer=VENUE_TIMER, libraries=libraries)
        self.device_seconds = 0.0
        self._scores: dict[str, float] = {}
        self._turn, self._starting, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    def yardsticks(self) -> list[Yardstick]:
        return []

    def may_run(self, source: Source) -> bool:
        return True

    def evaluate(self, source: Source, best: Verdict | None = None) -> Verdict:
        try:
            text = gpumode.render(source, self._venue)
        except UsageError as error:
            return Verdict(status="invalid", message=f"not submitted: {error}")
        with self._turn:
            for _ in range(_RATE_LIMITED_TRIES):
                started = time.monotonic()
                code, output, errors = self._submit(text)
                self.device_seconds += (seconds := time.monotonic() - started)
                if not code or (wait := venue_report.retry_after(errors)) is None:
                    break
                logging.getLogger(__name__).warning("GPU MODE's rate limit is reached: waiting %d s.", wait)
                self._closed.wait(wait)
        verdict = venue_report.refusal(errors) if code else venue_report.verdict(output, self.setup.brief.ranking)
        if verdict is None:
            raise MachineError(f"popcorn-cli printed no times for this submission: {_ADVICE}")
        if verdict.score_us:
            self._scores[source.hash] = verdict.score_us
        return verdict.model_copy(update={"seconds": seconds})

    def duel(self, challenger: Source, best: Source | None, *, inspect: bool = True) -> Duel:
        """A second submission. The best is submitted again only if this evaluator has not timed it yet."""
        verdict = self.evaluate(challenger)
        if verdict.score_us is None or best is None:
            return Duel(verdict=verdict, won=verdict.score_us is not None)
        if best.hash not in self._scores and (again := self.evaluate(best)).status != "ok":
            return Duel(verdict=verdict, won=True, best_verdict=again)
        best_us = self._scores[best.hash]
        return Duel(verdict=verdict, won=verdict.score_us < best_us * (1 - _NOISE), best_us=best_us, noise=_NOISE)

    def sweep(self, source: Source, configurations: Sequence[Knobs]) -> list[Trial]:
        nothing = [None] * len(self.setup.brief.benchmarks)
        message = "a sweep would cost one submission for each configuration"
        return [Trial(knobs=knobs, times_us=[*nothing], keys=[*nothing], message=message) for knobs in configurations]

    def _submit(self, text: str) -> tuple[int, str, str]:
        with tempfile.TemporaryDirectory(prefix="warpwright-popcorn-") as folder:
            Path(folder, "submission.py").write_text(text, encoding="utf-8")
            command = [self._program, *gpumode.submit_arguments(Path("submission.py"), self._venue, "benchmark")]
            with self._starting:
                self._require_open()
                pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
                process = self._process = subprocess.Popen(
                    command, cwd=folder, stdin=nothing, stdout=pipe, stderr=pipe, start_new_session=True
                )
            with process:
                try:
                    output, errors = process.communicate(timeout=_LIMIT_S)
                except subprocess.TimeoutExpired:
                    raise MachineError(f"popcorn-cli gave no answer in {_LIMIT_S:.0f} s") from None
                finally:
                    self._kill()
        self._require_open()
        return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace")

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise MachineError("the evaluator has stopped")

    def _kill(self) -> None:
        with self._starting, suppress(ProcessLookupError):
            if self._process and self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._closed.set()
        self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _program() -> tuple[str, str]:
    """The user's executable and its release."""
    found = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if found is None:
        raise UsageError("popcorn-cli is not on PATH: install it, and run `popcorn-cli register discord` once")
    program = os.path.abspath(found)
    try:
        said = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MachineError(f"{program} does not run: {error}") from error
    release = re.search(r"\d{1,4}\.\d{1,4}\.\d{1,4}", said.decode(errors="replace"))
    if release and _WITHOUT_TIMES[0] <= tuple(map(int, release[0].split("."))) <= _WITHOUT_TIMES[1]:
        raise UsageError(f"popcorn-cli {release[0]} prints no times for a benchmark: {_ADVICE}")
    return program, release[0] if release else "unknown"


def _hardware(gpu: str) -> Hardware:
    from warpwright.evaluator import hardware

    card = gpumode.card(gpu)
    found = hardware.find({"MI300": "mi300x"}.get(card, card))
    if found.kind == "cpu":
        raise UsageError("name one of the venue's GPUs, as in --target popcorn:B200")
    return found.model_copy(update={"name": f"{gpu if card in gpu else card} at GPU MODE", "present": True})
