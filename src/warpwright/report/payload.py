"""The page's data: a light index of every candidate, and compressed chunks that the page opens on demand."""

import base64
import gzip
import json
from collections import defaultdict
from concurrent.futures import Executor, Future
from itertools import count
from typing import Any

from pydantic_core import to_json

from warpwright.api.history import Dossier, History, Step
from warpwright.records import VENUE_TIMER, ranking_name

CHUNK = 200  # candidates

_IN_THE_PROFILE: Any = {"binaries": True, "shapes": {"__all__": {"launches"}}}


def board(history: History, packer: Executor) -> dict[str, Any]:
    """What app.js calls a board. Compressing, which needs no interpreter lock, overlaps reading the next chunk."""
    steps, found = history.steps, history.board
    position = {step.candidate.id: index for index, step in enumerate(steps)}
    chunks: list[Future[str]] = [
        packer.submit(_packed, _chunk(history, steps[start : start + CHUNK])) for start in range(0, len(steps), CHUNK)
    ]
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
        "chunk": CHUNK,
        "chunks": [chunk.result() for chunk in chunks],
    }


def _row(step: Step, position: dict[str, int]) -> list[Any]:
    candidate = step.candidate
    parents = [position[id] for id in candidate.parents if id in position]
    about = [candidate.status, candidate.score_us, candidate.origin, candidate.idea, candidate.run]
    return [candidate.id, parents, *about, round(step.seconds, 3), step.tokens, step.cost]


def _chunk(history: History, steps: list[Step]) -> bytes:
    """Prompts repeat the brief and their parents' sources, so a text is a list of paragraphs that are stored once."""
    numbers: defaultdict[str, int] = defaultdict(count().__next__)

    def shared(encoded: str) -> list[int]:
        return list(map(numbers.__getitem__, encoded.split(r"\n\n")))

    def entry(dossier: Dossier) -> dict[str, Any]:
        call, texts = dossier.call, (dossier.files_json, dossier.prompt_json, json.dumps(dossier.reply))
        return {
            "verdict": dossier.verdict and dossier.verdict.model_dump(exclude=_IN_THE_PROFILE),
            "duel": dossier.duel,
            "rival": dossier.rival,
            "profile": dossier.profile,
            "call": call and {"model": call.model, "usage": vars(call.usage)},
            "texts": [shared(text) for text in texts],
        }

    dossiers = [entry(history.dossier(step.candidate)) for step in steps]
    # JSON as it is stored has no line break of its own.
    return b"\n".join([to_json(dossiers), "\n".join(numbers).encode()])


def _packed(chunk: bytes) -> str:
    return base64.b64encode(gzip.compress(chunk, compresslevel=1, mtime=0)).decode()
