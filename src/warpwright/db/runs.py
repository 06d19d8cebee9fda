"""Runs: one search each, however often it is resumed."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warpwright.db.connection import Connection

SILENT_SECONDS = 90.0  # a search saves its time every second, unless it waits for the store's lock


@dataclass(frozen=True)
class Run:
    id: int
    board: str
    settings: dict[str, Any]
    budget: dict[str, Any]
    started_at: float
    updated_at: float
    elapsed_s: float
    ending: str | None  # why it stopped; None while it runs, or if it was killed

    @property
    def running(self) -> bool:
        return self.ending is None and time.time() - self.updated_at < SILENT_SECONDS


class Runs:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def start(self, board: str, settings: Mapping[str, Any], budget: Mapping[str, Any]) -> Run:
        """`settings` and `budget` are JSON values, and must hold no key."""
        now = time.time()
        plan = _plan(settings, budget)
        return self.get(self._db.insert("runs", if_new=False, board=board, started_at=now, updated_at=now, **plan))

    def resume(self, id: int, settings: Mapping[str, Any], budget: Mapping[str, Any]) -> Run:
        self._db.update("runs", id, ending=None, updated_at=time.time(), **_plan(settings, budget))
        return self.get(id)

    def update(self, id: int, elapsed_s: float, ending: str | None = None) -> None:
        """Save the time used so far and, at the end, why the run stopped."""
        self._db.update("runs", id, elapsed_s=elapsed_s, ending=ending, updated_at=time.time())

    def get(self, id: int) -> Run:
        return self._select("where id = ?", id)[0]

    def all(self, board: str | None = None) -> list[Run]:
        """Oldest first."""
        return self._select("where board = coalesce(?, board) order by id", board)

    def _select(self, clause: str, *parameters: object) -> list[Run]:
        sql = f"select id, board, settings, budget, started_at, updated_at, elapsed_s, ending from runs {clause}"
        return [
            Run(id, board, json.loads(settings), json.loads(budget), *rest)
            for id, board, settings, budget, *rest in self._db.query(sql, *parameters)
        ]


def _plan(settings: Mapping[str, Any], budget: Mapping[str, Any]) -> dict[str, str]:
    return {"settings": json.dumps(dict(settings)), "budget": json.dumps(dict(budget))}
