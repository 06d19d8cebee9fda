"""Starting an evaluator for a store, and evaluating a user's file."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from warpwright.api.describe import detail
from warpwright.api.lookup import StorePath, candidate_of, open_store
from warpwright.api.views import Detail
from warpwright.candidates.files import read_source
from warpwright.db import Store
from warpwright.problems import resolve
from warpwright.records import Record, Source

if TYPE_CHECKING:
    from warpwright.evaluator.client import Evaluator


class Where(Record):
    """Where and how candidates are evaluated."""

    target: str | None = None  # by default the GPU that is present, else the CPU
    data: str | None = None  # the kind of data that is timed; by default the problem's first
    timeout: PositiveFloat = 180.0  # seconds for one candidate
    sandbox: bool = True


HERE = Where()


def start_evaluator(store: Store, problem: str, where: Where) -> "Evaluator":
    from warpwright.evaluator.client import Evaluator

    return Evaluator(
        problem, where.target, data=where.data, timeout=where.timeout, sandbox=where.sandbox, private=[store.path]
    )


def opener(store: Store, where: Where) -> Callable[[str, str | None, str | None], "Evaluator"]:
    """A function that starts an evaluator for a problem, target and data, and records how to start it again."""

    def open_evaluator(problem: str, target: str | None, data: str | None) -> "Evaluator":
        location = resolve(problem)
        evaluator = start_evaluator(store, location, where.model_copy(update={"target": target, "data": data}))
        try:
            with store.transaction():
                store.boards.add(evaluator.setup)
                store.boards.locate(evaluator.setup.board, location, target)
        except BaseException:
            evaluator.close()
            raise
        return evaluator

    return open_evaluator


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
    """Verify, time and record a file, folder or source. A stored verdict is reused unless `again`."""
    from warpwright.agent.bench import Bench

    resolve(problem)
    if isinstance(candidate, Source):
        source, name = candidate, ""
    else:
        source, name = read_source(candidate), Path(candidate).resolve().name
    with open_store(db, create=True) as store:
        parents = [] if parent is None else [store.candidates.find(parent).id]
        with opener(store, where)(problem, where.target, where.data) as evaluator:
            bench = Bench(store, evaluator)
            for id in parents:
                candidate_of(store, [store.boards.get(bench.board)], id)
            return detail(store, bench.evaluate(bench.add(source, "user", idea or name, parents), again=again))
