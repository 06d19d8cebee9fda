"""The store as its callers see it."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from warpwright.db.boards import Boards
from warpwright.db.calls import Calls
from warpwright.db.candidates import Candidates
from warpwright.db.connection import Connection
from warpwright.db.duels import Duels
from warpwright.db.evaluations import Evaluations
from warpwright.db.runs import Runs
from warpwright.db.tunings import Tunings


class Store:
    """One file that many threads and processes may use at once. Each write is committed as it returns."""

    def __init__(self, path: Path | str, *, create: bool = True) -> None:
        self.path = Path(path)
        self.db = Connection(self.path, create=create)
        self.boards = Boards(self.db)
        self.runs = Runs(self.db)
        self.calls = Calls(self.db)
        self.candidates = Candidates(self.db)
        self.evaluations = Evaluations(self.db)
        self.duels = Duels(self.db, self.candidates, self.evaluations)
        self.tunings = Tunings(self.db)

    def transaction(self) -> AbstractContextManager[None]:
        """Group writes. Other writers wait, so keep it short."""
        return self.db.transaction()

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
