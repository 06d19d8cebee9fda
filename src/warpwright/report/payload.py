"""The page's data: what it needs of a board and of every candidate before one is selected."""

from typing import Any

from warpwright.api.history import History, Step
from warpwright.records import VENUE_TIMER, ranking_name
from warpwright.report import chunks


def board(history: History, processes: int) -> dict[str, Any]:
    """What app.js calls a board."""
    steps, found = history.steps, history.board
    position = {step.candidate.id: index for index, step in enumerate(steps)}
    return {
        "id": found.id,
        "problem": found.brief.name,
        "version": found.brief.version,
        "baseline": found.brief.baseline,
        "ranking": found.brief.ranking,
        "ranking_name": ranking_name(found.brief.ranking),
        "tests": len(found.brief.tests),
        "hardware": found.hardware,
        "data": found.data,
        "timer": found.timer,
        "by_venue": found.timer == VENUE_TIMER,
        # A run's settings stay out: they can hold a private server's address.
        "runs": [run.model_dump(exclude={"settings"}) for run in history.runs],
        "winners": [position[id] for id in history.winners],
        "candidates": [_row(step, position) for step in steps],
        "chunk": chunks.SIZE,
        "chunks": chunks.packed(history, processes),
    }


def _row(step: Step, position: dict[str, int]) -> list[Any]:
    candidate = step.candidate
    parents = [position[id] for id in candidate.parents if id in position]
    about = [candidate.status, candidate.score_us, candidate.origin, candidate.idea, candidate.run]
    return [candidate.id, parents, *about, round(step.seconds, 3), step.tokens, step.cost]
