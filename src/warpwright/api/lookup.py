"""From what a user types to a store, a board and a candidate, without starting an evaluator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warpwright.db import Board, Candidate, Store
from warpwright.errors import NoResultError, UsageError
from warpwright.problems import BUILT_IN, resolve
from warpwright.records import PASSING

StorePath = Path | str | None


def store_path(db: StorePath) -> Path:
    return Path(os.path.expanduser(db or os.environ.get("WARPWRIGHT_DB") or "warpwright.db"))


def open_store(db: StorePath, *, create: bool = False) -> Store:
    return Store(store_path(db), create=create)


@contextmanager
def open_boards(
    db: StorePath, problem: str, target: str | None = None, data: str | None = None
) -> Iterator[tuple[Store, list[Board]]]:
    """The store and the problem's boards, the one last used first. The problem's path need not exist any more."""
    try:
        store = open_store(db)
    except NoResultError:
        resolve(problem)  # a misspelt problem is the more useful thing to report
        raise
    with store:
        names = [problem] if problem in BUILT_IN else [os.path.realpath(problem), problem]
        name = next((name for name in names if store.boards.find(name)), None)
        if name is None:
            resolve(problem)
            known = ", ".join(store.boards.problems()) or "none"
            raise NoResultError(f"{store.path} has no results for {problem}; the problems in it: {known}")
        boards = store.boards.find(name, target, data)
        if not boards:
            known = "; ".join(dict.fromkeys(f"{b.hardware.name}, {b.data} data" for b in store.boards.find(name)))
            raise NoResultError(f"{store.path} has no results for {problem} on that target and data, only on: {known}")
        yield store, boards


def best_of(store: Store, boards: list[Board]) -> Candidate:
    """The best of the first board that has one. An earlier version of the problem does not count."""
    latest = boards[0]
    for board in boards:
        if board.brief.version == latest.brief.version and (best := store.duels.best(board.id)):
            return best
    untimed = next((c for c in store.candidates.ranked(latest.id, 100) if c.status in PASSING), None)
    hint = f"; {untimed.id} is {untimed.status}, and `export --id` takes it" if untimed else ""
    raise NoResultError(f"{latest.brief.name} has no timed and confirmed candidate on {latest.hardware.name}{hint}")


def candidate_of(store: Store, boards: list[Board], id: str) -> Candidate:
    candidate = store.candidates.find(id)
    if candidate.board not in [board.id for board in boards]:
        board = store.boards.get(candidate.board)
        where = f"{board.brief.name} on {board.hardware.name}, {board.data} data"
        raise UsageError(f"{candidate.id} belongs to another problem, target or kind of data: {where}")
    return candidate
