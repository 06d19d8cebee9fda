"""Evaluating a user's solution."""

from pathlib import Path

from warpwright.api.describe import detail
from warpwright.api.lookup import StorePath, candidate_of, open_store
from warpwright.api.targets import HERE, Where, opener
from warpwright.api.views import Detail
from warpwright.problems import resolve
from warpwright.records import Source


def evaluate(
    problem: str,
    candidate: Path | str | Source,
    where: Where = HERE,
    *,
    again: bool = False,
    parent: str | None = None,
    idea: str | None = None,
    db: StorePath = None,
) -> Detail:
    """Verify, time and record a source or any venue's solution. A stored verdict is reused unless `again`."""
    from warpwright.agent.bench import Bench
    from warpwright.candidates.adapters import adapt
    from warpwright.candidates.files import read

    resolve(problem)
    found, name = (
        (candidate, "") if isinstance(candidate, Source) else (read(candidate), Path(candidate).resolve().name)
    )
    with open_store(db, create=True) as store:
        parents = [] if parent is None else [store.candidates.find(parent).id]
        with opener(store, where)(problem, where.target, where.data) as evaluator:
            source = found if isinstance(found, Source) else adapt(found, evaluator.setup.brief.venue)
            bench = Bench(store, evaluator)
            for id in parents:
                candidate_of(store, [store.boards.get(bench.board)], id)
            return detail(store, bench.evaluate(bench.add(source, "user", idea or name, parents), again=again))
