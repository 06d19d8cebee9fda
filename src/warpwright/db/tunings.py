"""Which sources the tuner has swept, and what it saw."""

import json
import time
from collections.abc import Sequence

from warpwright.db.connection import Connection
from warpwright.records import Trial


class Tunings:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def add(self, board: str, source: str, trials: Sequence[Trial] = (), *, run: int | None = None) -> None:
        """Mark a stored source as tuned. Trials add to any that it has."""
        text = json.dumps([trial.model_dump() for trial in trials])
        self._db.insert("tunings", board=board, source=source, run=run, trials=text, created_at=time.time())

    def sources(self, board: str, run: int | None = None) -> set[str]:
        """Those swept on a board; with `run`, only in that run."""
        sql = "select source from tunings where board = ? and run is coalesce(?, run)"
        return {source for (source,) in self._db.query(sql, board, run)}

    def trials(self, board: str, source: str) -> list[Trial]:
        rows = self._db.query("select trials from tunings where board = ? and source = ? order by id", board, source)
        return [Trial.model_validate(trial) for (text,) in rows for trial in json.loads(text)]
