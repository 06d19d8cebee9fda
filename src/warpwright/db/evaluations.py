"""Verdicts, each of one source in one environment. They are only ever added."""

import json
import time
from collections.abc import Collection
from typing import NamedTuple

from pydantic_core import from_json

from warpwright.db.candidates import Candidate
from warpwright.db.connection import Connection
from warpwright.records import PASSING, Verdict

_SHAPE_COLUMNS = (
    *("shape", "bytes", "flops", "baseline_us", "floor_us"),
    *("time_us", "spread_us", "launch_us", "calls", "launches"),
)
_JSON_COLUMNS = ("shape", "launches")


class Timings(NamedTuple):
    """A verdict's main figures, by shape. They are much quicker to read than the verdict."""

    shapes_json: tuple[str, ...] = ()
    time_us: tuple[float, ...] = ()
    baseline_us: tuple[float, ...] = ()
    floor_us: tuple[float, ...] = ()
    launch_us: tuple[float, ...] = ()
    calls: tuple[int, ...] = ()


class Evaluations:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def record(self, candidate: Candidate, environment: str, verdict: Verdict) -> None:
        """Give a candidate a new verdict. A source that fails once has failed for its other candidates too."""
        with self._db.transaction():
            id = self.add(candidate.source, environment, verdict)
            self.assign(candidate, id)
            if verdict.status not in (*PASSING, "timeout"):  # a timeout may only mean a shorter limit
                self.overrule(candidate, id, environment)

    def add(self, source: str, environment: str, verdict: Verdict, *, in_duel: bool = False) -> int:
        fields = verdict.model_dump()
        with self._db.transaction():
            id = self._db.insert(
                "evaluations",
                source=source,
                environment=environment,
                in_duel=in_duel,
                created_at=time.time(),
                binaries=json.dumps(fields["binaries"]),
                **{name: fields[name] for name in ("status", "score_us", "seconds", "message", "output")},
            )
            for position, result in enumerate(fields["shapes"]):
                columns = {c: json.dumps(result[c]) if c in _JSON_COLUMNS else result[c] for c in _SHAPE_COLUMNS}
                self._db.insert("shape_results", if_new=False, evaluation=id, position=position, **columns)
            return id

    def assign(self, candidate: Candidate, evaluation: int) -> None:
        self._db.update("candidates", candidate.id, evaluation=evaluation)

    def overrule(self, candidate: Candidate, failure: int, environment: str | None = None) -> None:
        """Put `failure` in place of every pass of this source on its board; if given, only those in `environment`."""
        self._db.query(
            f"""update candidates set evaluation = ? where source = ? and +board = ? and exists (
                    select 1 from evaluations e
                    where e.id = evaluation and status in {PASSING} and environment = coalesce(?, environment))""",
            failure,
            candidate.source,
            candidate.board,
            environment,
        )

    def reusable(self, source: str, environment: str) -> int | None:
        """The evaluation that stands for this source: its latest, or its failure in a duel since.

        Never a timeout. Nor an error in a first run, whose cause may have been a missing library or the sandbox.
        """
        rows = self._db.query(
            """select id, status, in_duel from evaluations
               where source = ? and environment = ? and not (in_duel and status = 'ok') order by id desc limit 1""",
            source,
            environment,
        )
        id, status, in_duel = rows[0] if rows else (None, None, False)
        return None if status == "timeout" or (status in ("compile_error", "runtime_error") and not in_duel) else id

    def of(self, candidate: Candidate) -> Verdict | None:
        return None if candidate.evaluation is None else self.verdict(candidate.evaluation)

    def timings(self, id: int) -> Timings:
        sql = """select shape, time_us, baseline_us, floor_us, launch_us, calls
                 from shape_results where evaluation = ? order by position"""
        return Timings(*zip(*self._db.query(sql, id), strict=True))

    def verdict(self, id: int, positions: Collection[int] | None = None) -> Verdict:
        """With `positions`, it has only those of its shapes."""
        [(status, message, score_us, binaries, output, seconds)] = self._db.query(
            "select status, message, score_us, binaries, output, seconds from evaluations where id = ?", id
        )
        only = "" if positions is None else f"and position in ({', '.join('?' * len(positions))})"
        sql = f"select {', '.join(_SHAPE_COLUMNS)} from shape_results where evaluation = ? {only} order by position"
        shapes = [
            dict(zip(_SHAPE_COLUMNS, row, strict=True), shape=from_json(row[0]), launches=from_json(row[-1]))
            for row in self._db.query(sql, id, *positions or ())
        ]
        fields = {"status": status, "message": message, "score_us": score_us, "output": output, "seconds": seconds}
        return Verdict.model_validate(fields | {"shapes": shapes, "binaries": from_json(binaries)})

    def judged_at(self, board: str) -> dict[str, float]:
        """When each of a board's candidates got its verdict; for one that has none, when it was proposed."""
        sql = """select c.id, max(c.created_at, coalesce(e.created_at, 0))
                 from candidates c left join evaluations e on e.id = c.evaluation where c.board = ?"""
        return dict(self._db.query(sql, board))

    def libraries(self, id: int) -> dict[str, str]:
        sql = "select libraries from environments where id = (select environment from evaluations where id = ?)"
        return dict(json.loads(self._db.value(sql, id)))
