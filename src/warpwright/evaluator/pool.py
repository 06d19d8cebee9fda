"""Many judges as one evaluator. A judge that is lost is started again, and its work goes to another."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self, TypeVar

from warpwright.errors import MachineError, UsageError, WarpwrightError
from warpwright.evaluator.client import INTERRUPTED_SECONDS, Client, Job
from warpwright.evaluator.link import Link, LostError, note
from warpwright.records import Duel, Knobs, Source, Trial, Verdict, Yardstick

PATIENCE_SECONDS = 900.0  # how long work waits while there is no judge at all
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30.0
LOOK_SECONDS = 5.0  # between looks for seats that have come or gone
MOST_LOSSES = 5  # of judges, by one request
_HOMES = 4096
_SLOW_START_SECONDS = 60.0

# A machine that shuts down ends its processes one by one, and the judge may outlive a runner.
_KILLED = re.compile(r"the process died of signal (9|15) ")

T = TypeVar("T")


@dataclass(frozen=True)
class Seat:
    """A place for one judge."""

    connect: Callable[[], Link]
    card: str | None = None


@dataclass(eq=False)
class _Worker:
    name: str
    client: Client
    load: int = 0
    lost: threading.Event = field(default_factory=threading.Event)


def on_machine(connect: Callable[[], Link], machine: str, job: Job, *, every_device: bool) -> "Pool | Client":
    """Judges on one machine. Work begins on its first GPU while the others start."""
    first = Client(link := connect(), job)
    cards = first.cards if every_device else first.cards[:1]
    if len(cards) == 1 and not link.remote:
        return first
    seats = {f"GPU {card} of {machine}" if len(cards) > 1 else machine: Seat(connect, card) for card in cards}
    return Pool(job, lambda: seats, {next(iter(seats)): (link, first)})


class Pool:
    def __init__(
        self,
        job: Job,
        seats: Callable[[], Mapping[str, Seat]],
        running: Mapping[str, tuple[Link, Client]] | None = None,
        shared: Callable[[], None] = lambda: None,
    ) -> None:
        """Wait for the first judge, whose setup all others must have. `shared` closes what the seats have in common."""
        self._job, self._look, self._close_shared = job, seats, shared
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._seats: Mapping[str, Seat] = {}
        self._kept: set[str] = set()  # the seats that have a keeper, or that it has given up
        self._workers: list[_Worker] = []
        self._clients: list[Client] = []  # lost ones too
        self._links: dict[str, Link] = {name: link for name, (link, _) in (running or {}).items()}
        self._errors: dict[str, WarpwrightError] = {}
        self._homes: OrderedDict[str, _Worker] = OrderedDict()  # by source: the judge that has its build
        try:
            self._seat(seats(), {name: client for name, (_, client) in (running or {}).items()})
            threading.Thread(target=self._watch, daemon=True).start()
            with self._changed:
                if not self._changed.wait_for(lambda: self._workers or self._errors, _SLOW_START_SECONDS):
                    note("Still waiting for a device, which another job may hold.")
                self._wait_for_a_worker()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self.setup = self._clients[0].setup

    @property
    def devices(self) -> int:
        return max(1, len(self._workers))

    @property
    def device_seconds(self) -> float:
        return sum(client.device_seconds for client in self._clients)

    def yardsticks(self) -> list[Yardstick]:
        return self._run(None, Client.yardsticks)

    def may_run(self, source: Source) -> bool:
        return self._clients[0].may_run(source)

    def evaluate(self, source: Source, best: Verdict | None = None) -> Verdict:
        return self._run(source, lambda client: client.evaluate(source, best), lambda verdict: [verdict])

    def duel(self, challenger: Source, best: Source | None, *, inspect: bool = True) -> Duel:
        """One judge runs both sides, so they meet on the same device."""
        return self._run(
            challenger,
            lambda client: client.duel(challenger, best, inspect=inspect),
            lambda duel: [duel.verdict, duel.best_verdict],
        )

    def sweep(self, source: Source, configurations: Sequence[Knobs]) -> list[Trial]:
        """All sweeps of one source go to one device, since the tuner compares their times."""
        return self._run(source, lambda client: client.sweep(source, configurations))

    def _run(
        self,
        source: Source | None,
        work: Callable[[Client], T],
        verdicts: Callable[[T], Sequence[Verdict | None]] = lambda _: (),
    ) -> T:
        tried: list[_Worker] = []
        while True:
            worker = self._take(source.hash if source else None, tried)
            try:
                outcome = work(worker.client)
                if tried or not any(verdict and _KILLED.match(verdict.message) for verdict in verdicts(outcome)):
                    return outcome
            except LostError as error:
                self._lose(worker, error)
                if len(tried) + 1 >= MOST_LOSSES:
                    raise MachineError(f"{MOST_LOSSES} evaluators were lost over one candidate: {error}") from None
            except MachineError as error:
                # A device that is broken, or that another program has taken, must not end the work of the rest.
                if tried or not any(other is not worker for other in self._workers):
                    raise
                self._lose(worker, error)
            finally:
                with self._changed:
                    worker.load -= 1
            tried.append(worker)

    def _take(self, source: str | None, tried: Sequence[_Worker]) -> _Worker:
        with self._changed:
            self._wait_for_a_worker()
            home = self._homes.pop(source, None) if source else None
            worker = min(self._workers, key=lambda other: (other in tried, other is not home, other.load))
            worker.load += 1
            if source:
                self._homes[source] = worker
                if len(self._homes) > _HOMES:
                    self._homes.popitem(last=False)
            return worker

    def _wait_for_a_worker(self) -> None:
        def hopeless() -> bool:
            # A place that has never had a judge is more likely wrong than down.
            errors = [self._errors.get(name) for name in self._seats]
            return bool(errors) and all(isinstance(e, UsageError if self._clients else WarpwrightError) for e in errors)

        self._changed.wait_for(lambda: self._closed.is_set() or self._workers or hopeless(), PATIENCE_SECONDS)
        if self._closed.is_set():
            raise MachineError("the evaluator has stopped")
        if not self._workers:
            last = next(reversed(self._errors.values()), None)
            if last and hopeless():
                raise last
            raise MachineError(f"no evaluator has run for {PATIENCE_SECONDS:g} s: {last or 'no device became free'}")

    def _lose(self, worker: _Worker, error: MachineError) -> None:
        with self._changed:
            if worker in self._workers and not self._closed.is_set():
                self._workers.remove(worker)
                self._errors[worker.name] = error
                note(f"Lost {worker.name} ({error}). Its candidates will be tried again.")
            worker.lost.set()

    def _watch(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            with suppress(WarpwrightError):  # each keeper meets the same fault, and reports it
                self._seat(self._look(), {})

    def _seat(self, seats: Mapping[str, Seat], running: Mapping[str, Client]) -> None:
        with self._changed:
            self._seats = seats
            for name in [name for name in seats if name not in self._kept]:
                self._kept.add(name)
                worker = self._join(name, running[name]) if name in running else None
                threading.Thread(target=self._keep, args=[name, worker], daemon=True).start()

    def _keep(self, name: str, worker: _Worker | None) -> None:
        """Keep a judge in this seat for as long as the seat exists."""
        pause = FIRST_PAUSE_SECONDS
        while not self._closed.is_set() and (seat := self._seats.get(name)):
            started = time.monotonic()
            try:
                (worker or self._start(name, seat)).lost.wait()
            except Exception as error:  # nobody waits for this thread, so the callers must be told
                self._failed(name, error if isinstance(error, WarpwrightError) else MachineError(repr(error)))
                if isinstance(error, UsageError):
                    return
            finally:
                if not self._closed.is_set() and (link := self._links.pop(name, None)):
                    link.close(LONGEST_PAUSE_SECONDS)
            worker, lasted = None, time.monotonic() - started
            pause = FIRST_PAUSE_SECONDS if lasted > LONGEST_PAUSE_SECONDS else min(2 * pause, LONGEST_PAUSE_SECONDS)
            self._closed.wait(pause)
        with self._changed:
            self._kept.discard(name)

    def _start(self, name: str, seat: Seat) -> _Worker:
        link = self._links[name] = seat.connect()
        if self._closed.is_set():
            link.close(0)
        client = Client(link, self._job, seat.card)
        if self._workers:  # no candidate need wait for this device, which another program may be using
            self._require_alike(client)
            client.yardsticks()
        return self._join(name, client)

    def _require_alike(self, client: Client) -> None:
        first = self._clients[0]
        ours, theirs = _traits(first), _traits(client)
        if differences := [
            f"its {name} is {theirs.get(name)}, not {ours[name]}" for name in ours if theirs.get(name) != ours[name]
        ]:
            raise UsageError(f"its times cannot be ranked with the others': {'; '.join(differences)}")

    def _join(self, name: str, client: Client) -> _Worker:
        with self._changed:
            if self._clients:
                self._require_alike(client)
            self._clients.append(client)
            self._workers.append(worker := _Worker(name, client))
            if self._errors.pop(name, None):
                note(f"Evaluating on {name} again.")
            elif len(self._workers) > 1 and len(self._workers) + len(self._errors) >= len(self._seats):
                note(f"Evaluating on {len(self._workers)} devices.")
            if self._closed.is_set():
                worker.lost.set()
            self._changed.notify_all()
            return worker

    def _failed(self, name: str, error: WarpwrightError) -> None:
        with self._changed:
            final = isinstance(error, UsageError)
            if self._clients and not self._closed.is_set() and (final or name not in self._errors):
                note(f"Leaving out {name}{'' if final else ' for now'}: {error}")
            self._errors.pop(name, None)
            self._errors[name] = error
            self._changed.notify_all()

    def close(self, seconds: float | None = None) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            for worker in self._workers:
                worker.lost.set()
        links = list(self._links.values())
        self._close_shared()
        with ThreadPoolExecutor(len(links) or 1) as threads:
            list(threads.map(lambda link: link.close(seconds), links))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close(INTERRUPTED_SECONDS if KeyboardInterrupt in exception else None)


def _traits(client: Client) -> dict[str, object]:
    """All that a board or a stored verdict depends on."""
    setup, hardware = client.setup, client.setup.hardware
    return {
        "device": hardware.name if hardware.present else f"no {hardware.name}",
        "number of cores": hardware.cores,
        "timer": setup.timer,
        "problem": f"{setup.brief.name} {setup.brief.version} on {setup.data} data",
        "sandbox": "missing" if client.no_sandbox else "working",
    } | setup.libraries
