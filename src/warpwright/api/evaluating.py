"""Evaluating a user's solution."""

from pathlib import Path

from warpwright.api.lookup import StorePath, open_store
from warpwright.api.targets import HERE, Where
from warpwright.api.views import Shown
from warpwright.api.workbench import Workbench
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
) -> Shown:
    """`Workbench.evaluate` on an evaluator of its own. Bad input is refused before that takes seconds to start."""
    from warpwright.candidates.files import read

    resolve(problem)
    if not isinstance(candidate, Source):
        read(candidate)
    if parent is not None:
        with open_store(db, create=True) as store:
            store.candidates.find(parent)
    with Workbench(problem, where, db=db) as workbench:
        return workbench.evaluate(candidate, parent=parent, idea=idea or "", again=again)
