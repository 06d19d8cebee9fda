"""One problem with a warm evaluator, for an author who tries kernel after kernel."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

from warpwright.api.describe import shown
from warpwright.api.exporting import export
from warpwright.api.lookup import StorePath, candidate_of, open_store
from warpwright.api.targets import HERE, Where, opener
from warpwright.api.views import Briefing, Export, Shown
from warpwright.db import Candidate
from warpwright.errors import NoResultError, UsageError
from warpwright.problems import resolve
from warpwright.records import PASSING, Source


class Workbench:
    """It holds its evaluator and its store until it is closed. Many threads may call it at once."""

    def __init__(self, problem: str, where: Where = HERE, *, db: StorePath = None) -> None:
        from warpwright.agent.bench import Bench

        self._problem, self._where = resolve(problem), where
        with ExitStack() as stack:
            self._store = stack.enter_context(open_store(db, create=True))
            evaluator = stack.enter_context(opener(self._store, where)(problem, where.target, where.data))
            self._bench = Bench(self._store, evaluator)
            self._board = self._store.boards.get(self._bench.board)
            self._resources = stack.pop_all()

    def brief(self) -> Briefing:
        """What the search tells its model, and a kernel to build on. Shipped kernels are evaluated if they are new."""
        from warpwright.agent.prompt import Prompter
        from warpwright.agent.session import starts
        from warpwright.agent.settings import Steering
        from warpwright.agent.tree import Tree

        store, bench, board = self._store, self._bench, self._board
        for start in starts(board, Steering()):
            known = store.candidates.with_source(board.id, start.source.hash)
            if not (known and known.status):
                bench.evaluate(known or bench.add(start.source, start.origin, start.idea))
        lead = bench.best() or next((c for c in store.candidates.ranked(board.id, 100) if c.status in PASSING), None)
        found = shown(store, lead) if lead else None
        floors = found.shapes if found and found.shapes else bench.evaluator.yardsticks()
        text = Prompter(store, board, Tree(0), Steering(), floors).brief
        return Briefing(problem=board.brief.name, target=board.hardware.name, text=text, start=found)

    def evaluate(
        self, candidate: Path | str | Source, *, parent: str | None = None, idea: str = "", again: bool = False
    ) -> Shown:
        """Verify, time and record a source or any venue's solution. A stored verdict is reused unless `again`."""
        from warpwright.candidates.adapters import adapt
        from warpwright.candidates.files import read

        parents = [] if parent is None else [self._find(parent).id]
        if not isinstance(candidate, Source):
            idea = idea or Path(candidate).resolve().name
            found = read(candidate)
            candidate = found if isinstance(found, Source) else adapt(found, self._board.brief.venue)
        return shown(self._store, self._bench.evaluate(self._bench.add(candidate, "user", idea, parents), again=again))

    def tune(self, id: str) -> Shown:
        """Sweep a candidate's `KNOBS`, and evaluate the best values for each shape as its child."""
        from warpwright.agent import knobs, tuner

        store, bench, candidate = self._store, self._bench, self._find(id)
        source = store.candidates.source(candidate.source)
        if candidate.status != "ok":
            raise UsageError(f"{candidate.id} cannot be tuned: its status is {candidate.status or 'pending'}")
        if knobs.size(knobs.space(source)) < 2:
            raise UsageError(f"{candidate.id} cannot be tuned: it declares no KNOBS with a choice of values")
        tuning = tuner.tune(source, bench.evaluator.sweep, tuner.effort_for(self._board.hardware))
        store.tunings.add(bench.board, candidate.source, tuning.trials)
        if tuning.source is None:
            raise NoResultError(f"nothing beat {candidate.id} as it stands: {tuning.summary}")
        return shown(store, bench.evaluate(bench.add(tuning.source, "tuned", tuning.summary, [candidate.id])))

    def export(self, format: str, output: Path | str, *, id: str | None = None, force: bool = False) -> Export:
        """As `api.export`, with the file evaluated by this evaluator."""
        warm, db = self._bench.evaluator, self._store.path
        return export(self._problem, format, output, self._where, id=id, force=force, warm=warm, db=db)

    def _find(self, id: str) -> Candidate:
        return candidate_of(self._store, [self._board], id)

    def close(self) -> None:
        """Calls in flight raise `MachineError`."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
