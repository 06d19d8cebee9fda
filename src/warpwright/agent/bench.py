"""The one place that evaluates a candidate, records its verdict and decides whether it is the best."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

from warpwright.db import Candidate, Store
from warpwright.evaluator.interface import AnyEvaluator
from warpwright.records import Source


class Bench:
    """One board of a store, with the evaluator that measures for it. Many threads may call it at once."""

    def __init__(self, store: Store, evaluator: AnyEvaluator) -> None:
        """Blocks for any duel that a crash left unfought."""
        self.store = store
        self.evaluator = evaluator
        self.setup = evaluator.setup
        self.board = self.setup.board
        self._environment = self.setup.key
        self._source_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._registry_lock = threading.Lock()
        self._fighting: set[str] = set()  # the sources that are in a duel
        self._ring_free = threading.Condition()
        store.boards.add(self.setup)
        self._settle()

    def best(self) -> Candidate | None:
        return self.store.duels.best(self.board)

    def add(
        self,
        source: Source,
        origin: str,
        idea: str = "",
        parents: Sequence[str] = (),
        *,
        run: int | None = None,
        call: str | None = None,
    ) -> Candidate:
        """Store a candidate with no verdict yet. Its `call` becomes `applied` in the same transaction."""
        return self.store.candidates.add(self.board, source, origin, idea, parents, run=run, call=call)

    def evaluate(self, candidate: Candidate, *, again: bool = False) -> Candidate:
        """Give a stored candidate its verdict, and its duel if it earns one. `again` reuses nothing."""
        store = self.store
        with self._lock_for(candidate.source):
            stored = None if again else store.evaluations.reusable(candidate.source, self._environment)
            if stored is not None:
                store.evaluations.assign(candidate, stored)
            else:
                best = self.best()
                source = store.candidates.source(candidate.source)
                verdict = self.evaluator.evaluate(source, store.evaluations.of(best) if best else None)
                store.evaluations.record(candidate, self._environment, verdict)
                if best and best.source == candidate.source and verdict.status != "ok":
                    self._settle()
            # Still under the source's lock, so that a twin waits for the duel, which may overrule the verdict.
            self._challenge(store.candidates.get(candidate.id), again)
        return store.candidates.get(candidate.id)

    def _lock_for(self, source: str) -> threading.Lock:
        with self._registry_lock:
            return self._source_locks.setdefault(source, threading.Lock())

    def _challenge(self, candidate: Candidate, again: bool) -> None:
        """Fight until it holds the title, loses, or is overtaken. A win over a best that has since gone is no title."""
        while _leads(candidate, self.best()):  # most candidates need not wait for a duel in progress
            with self._ring(candidate.source):
                candidate, best = self.store.candidates.get(candidate.id), self.best()
                if not _leads(candidate, best) or (self.store.duels.had_duel(candidate) and not again):
                    return
                best_failed, again = self._duel(candidate, best), False
            if best_failed:
                self._settle()

    def _settle(self) -> None:
        """Fight every duel that is owed: after a crash, or the best's failure."""
        while candidate := self.store.duels.contender(self.board):
            with self._ring(candidate.source):
                if candidate == self.store.duels.contender(self.board):
                    self._duel(candidate, self.best())

    @contextmanager
    def _ring(self, source: str) -> Iterator[None]:
        """As many duels at once as there are devices. The store crowns only a winner over the present best."""
        fighting = self._fighting
        with self._ring_free:
            self._ring_free.wait_for(
                lambda: not fighting or (source not in fighting and len(fighting) < self.evaluator.devices)
            )
            fighting.add(source)
        try:
            yield
        finally:
            with self._ring_free:
                fighting.remove(source)
                self._ring_free.notify_all()

    def _duel(self, challenger: Candidate, best: Candidate | None) -> bool:
        """True if `best` failed, which takes its title away."""
        source = self.store.candidates.source
        duel = self.evaluator.duel(source(challenger.source), source(best.source) if best else None)
        self.store.duels.record(challenger, best, self._environment, duel)
        return duel.best_verdict is not None


def _leads(candidate: Candidate, best: Candidate | None) -> bool:
    if candidate.score_us is None:
        return False
    if best is None or best.score_us is None:
        return True
    return candidate.score_us < best.score_us and candidate.source != best.source
