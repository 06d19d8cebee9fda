"""The page's data: a light index of every candidate, and compressed chunks that the page opens on demand."""

import base64
import gzip
from concurrent.futures import Executor, Future
from typing import Any

from pydantic_core import to_json

from warpwright.api.history import History, Step
from warpwright.records import VENUE_TIMER

CHUNK = 200  # candidates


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
    paragraphs: dict[str, int] = {}

    def shared(text: str) -> list[int]:
        return [paragraphs.setdefault(paragraph, len(paragraphs)) for paragraph in text.split("\n\n")]

    dossiers = [
        dossier._asdict()
        | {
            "files": [(name, shared(text)) for name, text in dossier.files.items()],
            "prompt": [(message.get("role"), shared(message.get("content", ""))) for message in dossier.prompt],
            "reply": None if dossier.reply is None else shared(dossier.reply),
        }
        for dossier in (history.dossier(step.candidate) for step in steps)
    ]
    # JSON can carry half of a surrogate pair, and UTF-8 cannot.
    texts = [text if text.isascii() else text.encode(errors="replace").decode() for text in paragraphs]
    return to_json({"paragraphs": texts, "dossiers": dossiers})


def _packed(chunk: bytes) -> str:
    return base64.b64encode(gzip.compress(chunk, compresslevel=1, mtime=0)).decode()
