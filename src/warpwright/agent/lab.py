"""The part of a run that needs the evaluator: verdicts, tuning and composition."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from warpwright.agent import compose, knobs, tuner
from warpwright.agent.bench import Bench
from warpwright.agent.jobs import Jobs
from warpwright.agent.prompt import languages
from warpwright.agent.session import Session, starts
from warpwright.agent.settings import Steering
from warpwright.agent.tree import CLOSE, WIDTH
from warpwright.db import Call, Candidate
from warpwright.evaluator.interface import AnyEvaluator
from warpwright.records import Source

Open = Callable[[str, str | None, str | None], AnyEvaluator]  # given the problem, the target and the kind of data

TUNED_LEADERS = 4
PROGRESS_SECONDS = 0.1
COMPOSE_SECONDS = 120.0  # composing waits for the tuner to fall idle, but no longer than this


def run_settings(bench: Bench, mode: str, steering: Steering) -> dict[str, Any]:
    """What a run stores so that it can be taken up again, with or without an evaluator."""
    board = bench.store.boards.get(bench.board)
    languages(steering, board.hardware)
    # A timed start brings the floors with it.
    shipped = any(start.origin == "shipped" for start in starts(board, steering))
    floors = [] if shipped else bench.evaluator.yardsticks()
    return {"mode": mode, "steering": steering.model_dump(), "yardsticks": [floor.model_dump() for floor in floors]}


@contextmanager
def recording_the_end(session: Session) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        session.end("Interrupted." if isinstance(error, KeyboardInterrupt) else f"Failed: {error}")
        raise


class Lab:
    def __init__(self, session: Session, bench: Bench) -> None:
        self.session, self.bench, self.jobs = session, bench, Jobs()
        self.polished = 0  # candidates made by tuning and composing
        store, own = session.store, session.run if session.steering.starter_only else None
        self._store = store
        self._tuned = store.tunings.sources(bench.board, own)
        self._unseen = [node.candidate for node in session.tree.designs(WIDTH)]
        self._contenders: dict[str, list[float]] = {}  # the times of candidates that may win a shape
        self._plans: set[tuple[str, ...]] = set()
        self._keys: list[Hashable] = []
        self._composed_at, self._reported_at = time.monotonic(), -math.inf

    def catch_up(self) -> None:
        """Evaluate the starting kernels, then start on whatever a stopped run left unfinished."""
        session, store = self.session, self._store
        for candidate in [session.enrol(start) for start in starts(session.board, session.steering)]:
            self.jobs.start("start", partial(self.evaluate, candidate))
        self.drain()
        for candidate in store.candidates.unevaluated(session.run):
            self.jobs.start("proposal", partial(self.evaluate, candidate))
        for call in store.calls.of_run(session.run, "replied"):
            self.jobs.start("proposal", partial(self.tell, call))

    def wait(self, seconds: float = 1.0) -> None:
        session, evaluator = self.session, self.bench.evaluator
        if time.monotonic() > self._reported_at + PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            session.progress(len(self.jobs))
        self.jobs.wait(min(seconds, 1.0))
        session.devices, session.device_seconds = max(session.devices, evaluator.devices), evaluator.device_seconds

    def drain(self) -> None:
        while self.jobs:
            self.wait()

    def tell(self, call: Call) -> None:
        if candidate := self.session.accept(call):
            self.evaluate(candidate)

    def evaluate(self, candidate: Candidate) -> None:
        candidate = self.bench.evaluate(candidate)
        with self.session.lock:
            self.session.judged(candidate)
            if candidate.origin != "composed":
                self._unseen.append(candidate)

    def polish(self, deadline: float = math.inf) -> None:
        """Start the next tuning or composition, on at most half of the devices. Sweeps end by `deadline`."""
        running, late = self.jobs.running["polish"], time.monotonic() > deadline
        if running >= max(1, self.bench.evaluator.devices // 2):
            return
        with self.session.lock:
            overdue = time.monotonic() > self._composed_at + COMPOSE_SECONDS
            job = self._composition() if overdue else None
            job = job or (None if late else self._tuning(deadline))
            if job := job or (None if running else self._composition()):
                self.jobs.start("polish", job)

    def _source(self, candidate: Candidate) -> Source:
        return self._store.candidates.source(candidate.source)

    def _tuning(self, deadline: float) -> Callable[[], None] | None:
        tree = self.session.tree
        for node in tree.designs(TUNED_LEADERS):
            candidate = node.original
            if node.score < tree.best_us * CLOSE and candidate.source not in self._tuned:
                self._tuned.add(candidate.source)
                if knobs.size(knobs.space(source := self._source(candidate))) > 1:
                    return partial(self._tune, candidate, source, deadline)
        return None

    def _tune(self, candidate: Candidate, source: Source, deadline: float) -> None:
        session, child = self.session, None
        session.note(f"Tuning {candidate.id}.")
        tuning = tuner.tune(source, self.bench.evaluator.sweep, tuner.effort_for(session.board.hardware), deadline)
        with session.lock, self._store.transaction():
            self._store.tunings.add(self.bench.board, candidate.source, tuning.trials, run=session.run)
            if tuning.source and tuning.source.hash not in session.tree.sources:
                child = session.add(tuning.source, "tuned", tuning.summary, [candidate.id])
        if child:
            self.polished += 1
            self.evaluate(child)
        else:
            session.note(f"Nothing beat {candidate.id} as it stands: {tuning.summary}.")

    def _composition(self) -> Callable[[], None] | None:
        tree, brief = self.session.tree, self.session.board.brief
        unseen, self._unseen = [candidate for candidate in self._unseen if candidate.score_us], []
        if not unseen or len(brief.benchmarks) < 2 or not (leaders := tree.designs(1)) or leaders[0].score == math.inf:
            return None
        lead = leaders[0].candidate
        times: dict[str, list[float]] = {lead.id: [], **self._contenders}
        for candidate in (lead, *unseen):
            if not times.get(candidate.id) and (verdict := self._store.evaluations.of(candidate)):
                times[candidate.id] = [shape.time_us for shape in verdict.shapes]
        times = {id: row for id, row in times.items() if tree.nodes[id].versions[id].score_us}
        winners = {min(times, key=lambda id: times[id][shape]) for shape in range(len(brief.benchmarks))}
        self._contenders = times = {id: row for id, row in times.items() if id in winners or id == lead.id}
        picks = compose.plan(times, brief.ranking, tree.best_us)
        if picks is None or tuple(picks) in self._plans:
            return None
        self._plans.add(tuple(picks))
        self._composed_at = time.monotonic()
        return partial(self._compose, lead.id, picks, times)

    def _compose(self, lead: str, picks: list[str], times: Mapping[str, list[float]]) -> None:
        session = self.session
        sources: dict[str, Source] = {}
        for id in dict.fromkeys([lead, *picks]):
            source = self._source(self._store.candidates.get(id))
            if compose.compatible([*sources.values(), source]):
                sources[id] = source
        if not self.bench.evaluator.may_run(probe := compose.probe(sources[lead])):
            return
        if not self._keys:
            [trial] = self.bench.evaluator.sweep(probe, [{}])
            boxes = list(filter(None, map(knobs.parse_key, trial.keys)))
            if len(boxes) < len(picks):
                session.note(f"Not composing: the shapes cannot be told apart by their inputs. {trial.message[:200]}")
                return
            self._keys = [box[0] for box in boxes]
        table = compose.route([id if id in sources else lead for id in picks], self._keys, times)
        parents = list(dict.fromkeys([lead, *table.values()]))
        source = compose.dispatcher(sources[lead], {key: sources[id] for key, id in table.items()})
        if len(set(table.values())) > 1 and source.hash not in session.tree.sources:
            self.polished += 1
            self.evaluate(session.add(source, "composed", f"the fastest of {len(parents)} on each shape", parents))
