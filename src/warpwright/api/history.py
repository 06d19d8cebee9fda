"""Everything that a store knows of a board, for a front end that shows it all at once."""

from bisect import bisect_right
from collections.abc import Generator, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from warpwright.agent.profile import profile, telling
from warpwright.api.describe import summary
from warpwright.api.lookup import StorePath, open_boards, open_store
from warpwright.db import Board, Call, Candidate, Store, Timings
from warpwright.errors import NoResultError
from warpwright.records import Duel, Verdict

PAUSE_SECONDS = 900.0  # a longer gap between two events is no part of the search's time


class Step(NamedTuple):
    """A candidate, and what the board's searches had used when it got its verdict."""

    candidate: Candidate
    seconds: float
    tokens: int
    cost: float | None  # None if any call so far has no price


class Dossier(NamedTuple):
    """The long texts stay in JSON, as stored: decoding them would take most of a report's time."""

    timings: Timings
    verdict: Verdict | None  # of many shapes it has only those that the diagnosis rests on, as has the profile
    duel: Duel | None
    rival: str | None
    profile: list[str]
    files_json: str  # from name to text
    call: Call | None
    prompt_json: str  # messages, each with a role and content
    reply: str | None


class History:
    """One board as it stood when this was made. `dossiers` reads the candidates' texts."""

    def __init__(self, store: Store, board: Board) -> None:
        self.store_path, self.board = store.path, board
        # A search may be writing, so each read covers all that the earlier ones refer to.
        self.runs = [summary(store, run) for run in store.runs.all(board.id)]
        self.winners = store.duels.winners(board.id)
        candidates = store.candidates.of_board(board.id)
        judged, bill = store.evaluations.judged_at(board.id), store.calls.bill(board.id)

        starts = [start for start, _, _ in bill]
        proposed = [candidate.created_at for candidate in candidates]
        clock = _clock([*(run.started_at for run in self.runs), *starts, *proposed, *judged.values()])
        tokens = [0, *accumulate(tokens for _, tokens, _ in bill)]
        costs: list[float | None] = [0.0]
        for _, _, cost in bill:
            costs.append(None if cost is None or costs[-1] is None else costs[-1] + cost)
        self.steps: list[Step] = []
        for candidate in candidates:
            calls = bisect_right(starts, judged[candidate.id])
            self.steps.append(Step(candidate, clock[judged[candidate.id]], tokens[calls], costs[calls]))


def dossiers(board: str, candidates: Iterable[Candidate], *, db: StorePath = None) -> Generator[Dossier]:
    """All that is stored of each of a board's candidates, read as it is asked for."""
    with open_store(db) as store:
        hardware, fought = store.boards.get(board).hardware, store.duels.fought(board)
        for candidate in candidates:
            timings, verdict = Timings(), None
            if candidate.evaluation is not None:
                timings = store.evaluations.timings(candidate.evaluation)
                verdict = store.evaluations.verdict(candidate.evaluation, telling(timings.time_us, timings.floor_us))
            call = store.calls.get(candidate.call) if candidate.call else None
            duel, rival = (candidate.source in fought and store.duels.latest(candidate)) or (None, None)
            prompt, reply = store.calls.transcript_json(call.id) if call else ("[]", None)
            lines = profile(verdict, hardware, duel.counters if duel else {}) if verdict else []
            files = store.candidates.files_json(candidate.source)
            yield Dossier(timings, verdict, duel, rival, lines, files, call, prompt, reply)


def histories(
    problem: str | None = None, target: str | None = None, *, data: str | None = None, db: StorePath = None
) -> list[History]:
    """The boards of one problem or of all, the one last used first."""
    if problem is not None:
        with open_boards(db, problem, target, data) as (store, boards):
            return [History(store, board) for board in boards]
    with open_store(db) as store:
        if not (boards := store.boards.find(None, target, data)):
            raise NoResultError(f"{store.path} has no results{' on that target and data' * bool(target or data)}")
        return [History(store, board) for board in boards]


def _clock(events: Sequence[float]) -> dict[float, float]:
    """From each event's time to the seconds since the first, without the pauses."""
    times = sorted(set(events))
    gaps = (later - earlier for earlier, later in pairwise(times))
    return dict(zip(times, accumulate((gap * (gap <= PAUSE_SECONDS) for gap in gaps), initial=0.0), strict=False))
