"""Boards, on which scores are ranked together, and the environments that measured them."""

import json
import re
import time
from dataclasses import dataclass

from warpwright.db.connection import Connection
from warpwright.records import VENUE_TIMER, Brief, Hardware, Setup


@dataclass(frozen=True)
class Board:
    id: str
    brief: Brief
    hardware: Hardware
    data: str
    timer: str
    location: str | None  # the problem's name or absolute path, as last given to an evaluator
    target: str | None  # as last given to an evaluator

    def is_on(self, target: str) -> bool:
        """Whether `target`, such as `cpu`, `gpu`, `h100` or `mi300`, names this board's hardware."""
        wanted = target.lower()
        if self.timer == VENUE_TIMER:
            return wanted == (self.target or "").lower()
        if self.hardware.kind == "cpu":
            return wanted == "cpu"
        if wanted == "gpu":
            return self.hardware.present
        return re.search(rf"\b{re.escape(wanted)}x?\b", self.hardware.name.lower()) is not None


class Boards:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def add(self, setup: Setup) -> None:
        """Record the board and the environment if they are new, and mark the board as the one last used."""
        latest = {
            "brief": setup.brief.model_dump_json(),
            "hardware": setup.hardware.model_dump_json(),
            "used_at": time.time(),
        }
        fixed = {"id": setup.board, "problem": setup.brief.name, "data": setup.data, "timer": setup.timer}
        libraries = json.dumps(setup.libraries)
        with self._db.transaction():
            self._db.insert("boards", if_new=True, **fixed, **latest)
            self._db.update("boards", setup.board, **latest)
            self._db.insert("environments", if_new=True, id=setup.key, board=setup.board, libraries=libraries)

    def locate(self, board: str, location: str, target: str | None) -> None:
        """Keep what it takes to start this board's evaluator again."""
        self._db.update("boards", board, location=location, target=target)

    def get(self, id: str) -> Board:
        return self._select("where id = ?", id)[0]

    def find(self, problem: str | None, target: str | None = None, data: str | None = None) -> list[Board]:
        """The boards of the problem with this location, or else this name; with None, of all. The last used first."""
        boards = self._select("where ? is null or location = ? order by used_at desc", problem, problem)
        boards = boards or self._select("where problem = ? order by used_at desc", problem)
        return [
            board
            for board in boards
            if data in (None, board.data) and (target is None or target == board.target or board.is_on(target))
        ]

    def problems(self) -> list[str]:
        return [name for (name,) in self._db.query("select distinct problem from boards order by problem")]

    def _select(self, clause: str, *parameters: object) -> list[Board]:
        sql = f"select id, brief, hardware, data, timer, location, target from boards {clause}"
        return [
            Board(id, Brief.model_validate_json(brief), Hardware.model_validate_json(hardware), *rest)
            for id, brief, hardware, *rest in self._db.query(sql, *parameters)
        ]
