"""Model calls. Each is stored before it is sent, so that one lost in a crash still counts as spent."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from warpwright.db.connection import Connection

Outcome = Literal[
    "pending",  # stored, and perhaps sent; counts as what it reserved
    "lost",  # no reply will come; counts as what it reserved
    "refused",  # the server did not take it; counts as nothing
    "replied",  # the reply is stored and not yet used
    "applied",  # the reply became a candidate
    "unusable",  # the reply held no edit that applied
    "repeat",  # the reply gave a source that the board already had
]

_TOKENS = "coalesce(input_tokens + output_tokens, reserved_tokens)"
_COST = "coalesce(cost, reserved_cost)"


@dataclass(frozen=True)
class Usage:
    """None stands for unknown."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None  # part of the input
    reasoning_tokens: int | None = None  # part of the output
    cost: float | None = None  # in dollars


@dataclass(frozen=True)
class Call:
    id: str
    run: int
    kind: str
    parents: tuple[str, ...]
    model: str | None
    reserved_tokens: int
    reserved_cost: float | None
    created_at: float
    finished_at: float | None
    finish_reason: str | None
    outcome: Outcome
    reason: str
    usage: Usage


@dataclass(frozen=True)
class Spend:
    """A call with no usage figures counts as what it reserved."""

    candidates: int
    calls: int
    tokens: int
    cost: float | None  # in dollars; None if any call's is unknown


class Calls:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def reserve(
        self,
        run: int,
        kind: str,
        parents: Sequence[str],
        messages: Sequence[Mapping[str, str]],
        *,
        model: str | None = None,
        tokens: int = 0,
        cost: float | None = None,
    ) -> Call:
        """Store a call, with its worst case, before it is sent."""
        with self._db.transaction():
            id = self._db.new_id("calls")
            self._db.insert(
                "calls",
                id=id,
                run=run,
                kind=kind,
                parents=json.dumps(list(parents)),
                model=model,
                reserved_tokens=tokens,
                reserved_cost=cost,
                created_at=time.time(),
                outcome="pending",
            )
            self._db.insert("transcripts", call=id, messages=json.dumps([dict(message) for message in messages]))
            return self._select("where id = ?", id)[0]

    def reply(self, id: str, text: str, finish_reason: str | None = None, usage: Usage | None = None) -> None:
        figures = asdict(usage or Usage())
        with self._db.transaction():
            self._db.query("update transcripts set reply = ? where call = ?", text, id)
            self._db.update(
                "calls", id, outcome="replied", finished_at=time.time(), finish_reason=finish_reason, **figures
            )

    def settle(self, id: str, outcome: Outcome, reason: str = "") -> None:
        """Say what became of a call that gave no candidate. `Candidates.add` settles the others."""
        self._db.update("calls", id, outcome=outcome, reason=reason)

    def get(self, id: str) -> Call | None:
        return next(iter(self._select("where id = ?", id)), None)

    def of_run(self, run: int, outcome: Outcome | None = None) -> list[Call]:
        """Oldest first."""
        return self._select("where run = ? and outcome = coalesce(?, outcome) order by seq", run, outcome)

    def of_board(self, board: str, outcome: Outcome | None = None) -> list[Call]:
        """Oldest first."""
        clause = "where run in (select id from runs where board = ?) and outcome = coalesce(?, outcome) order by seq"
        return self._select(clause, board, outcome)

    def bill(self, board: str) -> list[tuple[float, int, float | None]]:
        """The start, tokens and cost of each call that counts towards `spend`, oldest first."""
        return self._db.query(
            f"""select created_at, {_TOKENS}, {_COST} from calls
                where run in (select id from runs where board = ?) and outcome != 'refused' order by created_at""",
            board,
        )

    def transcript(self, id: str) -> tuple[list[dict[str, str]], str | None]:
        """The prompt's messages, and the reply if there is one."""
        messages, reply = self.transcript_json(id)
        return json.loads(messages), reply

    def transcript_json(self, id: str) -> tuple[str, str | None]:
        """As `transcript`, with the messages still in JSON."""
        [(messages, reply)] = self._db.query("select messages, reply from transcripts where call = ?", id)
        return messages, reply

    def spend(self, run: int, until: float = float("inf")) -> Spend:
        """What a run has used, calls in flight included; with `until`, what it had begun by that time."""
        [(calls, tokens, priced, cost)] = self._db.query(
            f"""select count(*), total({_TOKENS}), count({_COST}), total({_COST})
                from calls where run = ? and outcome != 'refused' and created_at <= ?""",
            run,
            until,
        )
        candidates = self._db.value("select count(*) from candidates where run = ? and created_at <= ?", run, until)
        return Spend(candidates, calls, int(tokens), cost if priced == calls else None)

    def _select(self, clause: str, *parameters: object) -> list[Call]:
        sql = f"""select id, run, kind, parents, model, reserved_tokens, reserved_cost, created_at, finished_at,
                         finish_reason, outcome, reason,
                         input_tokens, output_tokens, cached_tokens, reasoning_tokens, cost
                  from calls {clause}"""
        return [_call(list(row)) for row in self._db.query(sql, *parameters)]


def _call(fields: list[Any]) -> Call:
    fields[3] = tuple(json.loads(fields[3]))
    fields[12:] = [Usage(*fields[12:])]
    return Call(*fields)
