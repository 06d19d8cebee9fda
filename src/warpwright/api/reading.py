"""The verbs that only read the store. They work while a search is writing."""

import difflib
import io
from collections.abc import Iterator

from warpwright.api.describe import detail, results, shown, summary
from warpwright.api.lookup import StorePath, best_of, open_boards, open_store
from warpwright.api.views import Detail, Diff, Result, RunSummary, Shown


def best(problem: str, target: str | None = None, *, data: str | None = None, db: StorePath = None) -> Detail:
    """The last candidate to win its duel, on the board last used that has one."""
    with open_boards(db, problem, target, data) as (store, boards):
        return detail(store, best_of(store, boards))


def candidates(
    problem: str, target: str | None = None, *, data: str | None = None, limit: int | None = None, db: StorePath = None
) -> list[Result]:
    """The candidates of the board last used: fastest first, then those with no score, newest first."""
    with open_boards(db, problem, target, data) as (store, boards):
        return results(store, store.candidates.ranked(boards[0].id, limit))


def show(id: str, *, db: StorePath = None) -> Shown:
    with open_store(db) as store:
        return shown(store, store.candidates.find(id))


def lineage(id: str, *, db: StorePath = None) -> list[Result]:
    """The line of primary parents, root first."""
    with open_store(db) as store:
        return results(store, store.candidates.lineage(store.candidates.find(id).id))


def diff(id: str, other: str | None = None, *, db: StorePath = None) -> Diff:
    """From `id` to `other`; with one ID, from its primary parent to it."""
    with open_store(db) as store:
        new = store.candidates.find(id if other is None else other)
        old_id = next(iter(new.parents), None) if other is None else id
        old = None if old_id is None else store.candidates.find(old_id)
        before = store.candidates.source(old.source).files if old else {}
        after = store.candidates.source(new.source).files
    text = "".join(line for name in sorted(before | after) for line in _diff(name, before.get(name), after.get(name)))
    return Diff(old=old.id if old else None, new=new.id, diff=text)


def runs(*, db: StorePath = None) -> list[RunSummary]:
    """Oldest first."""
    with open_store(db) as store:
        return [summary(store, run) for run in store.runs.all()]


def _diff(name: str, before: str | None, after: str | None) -> Iterator[str]:
    old, new = ["/dev/null" if text is None else f"{side}/{name}" for side, text in (("a", before), ("b", after))]
    for line in difflib.unified_diff(list(io.StringIO(before)), list(io.StringIO(after)), old, new):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
