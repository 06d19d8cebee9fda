"""Candidates, which are attempts; their sources, which are stored once; and their parents."""

import json
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from warpwright.db.connection import Connection
from warpwright.errors import UsageError
from warpwright.records import Source, Status

IDEA_CHARACTERS = 200
MESSAGE_CHARACTERS = 300


class Candidate(NamedTuple):
    """An attempt, without its files and timings, so that a whole board is quick to list."""

    id: str
    parents: tuple[str, ...]  # the first is the primary one
    seq: int  # grows with every candidate in the store
    board: str
    run: int | None
    source: str  # the hash
    origin: str  # shipped, user, patch, rewrite, crossover, repair, tuned, composed
    idea: str
    call: str | None
    created_at: float
    evaluation: int | None  # None until it has a verdict, as is `status`
    status: Status | None
    score_us: float | None
    message: str  # the start of the verdict's


class Candidates:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def add(
        self,
        board: str,
        source: Source,
        origin: str,
        idea: str = "",
        parents: Sequence[str] = (),
        *,
        run: int | None = None,
        call: str | None = None,
    ) -> Candidate:
        """Store a candidate that has no verdict yet, and mark its `call` as applied, in one transaction."""
        hash, now = source.hash, time.time()
        with self._db.transaction():
            id = self._db.new_id("candidates")
            self._db.insert("sources", if_new=True, hash=hash, files=json.dumps(source.files))
            self._db.insert(
                "candidates",
                id=id,
                board=board,
                run=run,
                source=hash,
                origin=origin,
                idea=" ".join(idea.split())[:IDEA_CHARACTERS],
                call=call,
                created_at=now,
            )
            for position, parent in enumerate(dict.fromkeys(parents)):
                self._db.insert("parents", candidate=id, position=position, parent=parent)
            if call:
                self._db.update("calls", call, outcome="applied")
            self._db.update("boards", board, used_at=now)
            return self.get(id)

    def get(self, id: str) -> Candidate:
        return self.select("where c.id = ?", id)[0]

    def find(self, prefix: str) -> Candidate:
        """The one candidate whose ID starts with `prefix`."""
        digits = prefix.strip().lower()
        is_hex = re.fullmatch("[0-9a-f]+", digits)
        found = self.select("where c.id >= ? and c.id < ? limit 4", digits, digits + "g") if is_hex else []
        if not found:
            raise UsageError(f"no candidate's ID starts with {prefix!r} in {self._db.path}")
        if len(found) > 1:
            raise UsageError(f"several IDs start with {prefix!r}, among them {', '.join(c.id for c in found)}")
        return found[0]

    def source(self, hash: str) -> Source:
        return Source(files=json.loads(self.files_json(hash)))

    def files_json(self, hash: str) -> str:
        return str(self._db.value("select files from sources where hash = ?", hash))

    def with_source(self, board: str, hash: str) -> Candidate | None:
        """The board's latest candidate that has this source."""
        clause = "where c.source = ? and +c.board = ? order by c.seq desc limit 1"
        return next(iter(self.select(clause, hash, board)), None)

    def of_board(self, board: str, after: int = 0) -> list[Candidate]:
        """Oldest first; only those whose `seq` is above `after`."""
        return self.select("where c.board = ? and c.seq > ? order by c.seq", board, after)

    def unevaluated(self, run: int) -> list[Candidate]:
        return self.select("where c.run = ? and c.evaluation is null order by c.seq", run)

    def ranked(self, board: str, limit: int | None = None) -> list[Candidate]:
        """Lowest score first, then those with no score, newest first."""
        clause = """where c.seq in (
                        select c.seq from candidates c left join evaluations e on e.id = c.evaluation
                        where c.board = ? order by e.score_us nulls last, iif(e.score_us, c.seq, -c.seq) limit ?)
                    order by e.score_us nulls last, iif(e.score_us, c.seq, -c.seq)"""
        return self.select(clause, board, -1 if limit is None else limit)

    def lineage(self, id: str) -> list[Candidate]:
        """The line of primary parents, root first."""
        clause = """where c.id in (
                        with recursive line (id) as (
                            values (?) union all
                            select parent from parents join line on candidate = line.id and position = 0)
                        select id from line)
                    order by c.seq"""
        return self.select(clause, id)

    def select(self, clause: str, *parameters: object) -> list[Candidate]:
        """For this package's queries. In `clause`, `c` is the candidate and `e` its evaluation."""
        sql = f"""select c.id,
                         (select group_concat(parent, ' ')
                          from (select parent from parents where candidate = c.id order by position)),
                         c.seq, c.board, c.run, c.source, c.origin, c.idea, c.call, c.created_at, c.evaluation,
                         e.status, e.score_us, coalesce(substr(e.message, 1, {MESSAGE_CHARACTERS}), '')
                  from candidates c left join evaluations e on e.id = c.evaluation {clause}"""
        return [
            Candidate(id, tuple(parents.split()) if parents else (), *rest)
            for id, parents, *rest in self._db.query(sql, *parameters)
        ]
