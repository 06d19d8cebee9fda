"""Duels, and the title that they decide: a board's best is its last winner that has not failed since."""

import json
import time

from warpwright.db.candidates import Candidate, Candidates
from warpwright.db.connection import Connection
from warpwright.db.evaluations import Evaluations
from warpwright.records import Duel

# The source of `c` has held the title, or has lost to a candidate that still stands. Another try would reward luck.
_HAD_ITS_DUEL = """exists (
    select 1 from candidates twin
    cross join duels d on d.challenger = twin.id
    join evaluations own on own.id = twin.evaluation and own.status = 'ok'
    left join candidates rival on rival.id = d.best
    left join evaluations rivals on rivals.id = rival.evaluation
    where twin.source = c.source and +twin.board = c.board
      and (d.crowned or not d.won and coalesce(rivals.status, 'ok') = 'ok'))"""


class Duels:
    def __init__(self, db: Connection, candidates: Candidates, evaluations: Evaluations) -> None:
        self._db = db
        self._candidates = candidates
        self._evaluations = evaluations

    def best(self, board: str, run: int | None = None) -> Candidate | None:
        """With `run`, only that run's candidates count."""
        clause = """where c.id = (
            select d.challenger from duels d
            cross join candidates c on c.id = d.challenger cross join evaluations e on e.id = c.evaluation
            where d.board = ? and d.crowned = 1 and e.status = 'ok' and c.run is coalesce(?, c.run)
            order by d.id desc limit 1)"""
        return next(iter(self._candidates.select(clause, board, run)), None)

    def winners(self, board: str) -> list[str]:
        """The candidates that have held the title and have not failed since, in the order in which they took it."""
        sql = """select d.challenger from duels d
                 cross join candidates c on c.id = d.challenger cross join evaluations e on e.id = c.evaluation
                 where d.board = ? and d.crowned = 1 and e.status = 'ok' order by d.id"""
        return [id for (id,) in self._db.query(sql, board)]

    def fought(self, board: str) -> set[str]:
        """The sources that have been a challenger."""
        sql = "select c.source from duels d cross join candidates c on c.id = d.challenger where d.board = ?"
        return {source for (source,) in self._db.query(sql, board)}

    def had_duel(self, candidate: Candidate) -> bool:
        return bool(self._db.value(f"select {_HAD_ITS_DUEL} from candidates c where c.id = ?", candidate.id))

    def contender(self, board: str) -> Candidate | None:
        """The fastest candidate that scores below the best and is still owed a duel."""
        best = self.best(board)
        clause = f"where c.board = ? and e.score_us < ? and not {_HAD_ITS_DUEL} order by e.score_us, c.seq limit 1"
        return next(iter(self._candidates.select(clause, board, best.score_us if best else float("inf"))), None)

    def record(self, challenger: Candidate, best: Candidate | None, environment: str, duel: Duel) -> bool:
        """Store a duel with its consequences. False if another process changed the title meanwhile."""
        evaluations = self._evaluations
        with self._db.transaction():
            holder = self.best(challenger.board)
            current = (holder and holder.id) == (best and best.id)
            second = evaluations.add(challenger.source, environment, duel.verdict, in_duel=True)
            if duel.verdict.status != "ok":
                evaluations.overrule(challenger, second)
            failure = None
            if best and duel.best_verdict:
                failure = evaluations.add(best.source, environment, duel.best_verdict, in_duel=True)
                evaluations.overrule(best, failure)
            self._db.insert(
                "duels",
                board=challenger.board,
                challenger=challenger.id,
                best=best and best.id,
                evaluation=second,
                best_evaluation=failure,
                won=duel.won,
                crowned=duel.won and current,
                best_us=duel.best_us,
                noise=duel.noise,
                sanitizer=duel.sanitizer,
                counters=json.dumps(duel.counters),
                created_at=time.time(),
            )
            return current

    def latest(self, candidate: Candidate) -> tuple[Duel, str | None] | None:
        """The last duel that this candidate's source fought as the challenger, and the ID of its rival."""
        rows = self._db.query(
            """select d.best, d.evaluation, d.best_evaluation, d.won, d.best_us, d.noise, d.sanitizer, d.counters
               from candidates c cross join duels d on d.challenger = c.id
               where c.source = ? and +c.board = ? order by d.id desc limit 1""",
            candidate.source,
            candidate.board,
        )
        if not rows:
            return None
        rival, second, failure, won, best_us, noise, sanitizer, counters = rows[0]
        duel = Duel(
            verdict=self._evaluations.verdict(second),
            won=won,
            best_us=best_us,
            best_verdict=self._evaluations.verdict(failure) if failure else None,
            noise=noise,
            sanitizer=sanitizer,
            counters=json.loads(counters),
        )
        return duel, rival
