"""The page's data: what it needs of a board and of every candidate before one is selected."""

from typing import Any

from pydantic_core import from_json, to_json

from warpwright.api.history import History, Step
from warpwright.api.views import RunSummary
from warpwright.records import VENUE_TIMER, ranking_name
from warpwright.report import chunks
from warpwright.report.privacy import local_folders, masker


def board(history: History, processes: int) -> dict[str, Any]:
    """What app.js calls a board."""
    steps, found = history.steps, history.board
    private = local_folders([found.location, str(history.store_path.absolute())])
    position = {step.candidate.id: index for index, step in enumerate(steps)}
    facts = {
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
        "runs": list(map(_run, history.runs)),
        "winners": [position[id] for id in history.winners],
        "candidates": [_row(step, position) for step in steps],
        "chunk": chunks.SIZE,
    }
    # The chunks are masked before they are compressed.
    return {**from_json(masker(private)(to_json(facts))), "chunks": chunks.packed(history, processes, private)}


def _run(run: RunSummary) -> dict[str, Any]:
    """Its settings and the cause of its failure stay out: they can name private servers and accounts."""
    failed = {"ending": "Failed: `warpwright runs` says why."} if (run.ending or "").startswith("Failed") else {}
    return run.model_dump(exclude={"settings"}) | failed


def _row(step: Step, position: dict[str, int]) -> list[Any]:
    candidate = step.candidate
    parents = [position[id] for id in candidate.parents if id in position]
    about = [candidate.status, candidate.score_us, candidate.origin, candidate.idea, candidate.run]
    return [candidate.id, parents, *about, round(step.seconds, 3), step.tokens, step.cost]
