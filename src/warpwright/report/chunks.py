"""Candidates' verdicts and texts, in compressed chunks that the page opens on demand.

A large board is shared among processes, each of which runs `serve`.
"""

import base64
import gzip
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice, pairwise
from typing import Any

from pydantic_core import to_json

from warpwright.api.history import Dossier, History, dossiers
from warpwright.db import Candidate
from warpwright.errors import MachineError

SIZE = 200  # candidates
LEAST_SHARE = 5  # chunks; fewer take less time than a process takes to start

_IN_THE_PROFILE: Any = {"binaries": True, "shapes": {"__all__": {"launches"}}}


def packed(history: History, processes: int) -> list[str]:
    candidates = [step.candidate for step in history.steps]
    total = -(-len(candidates) // SIZE)
    shares = max(1, min(processes, total // LEAST_SHARE))
    bounds = pairwise(SIZE * (total * share // shares) for share in range(shares + 1))
    own, *others = [(str(history.store_path), history.board.id, candidates[start:end]) for start, end in bounds]
    with ThreadPoolExecutor(shares) as threads:
        rest = threads.map(_elsewhere, others)
        return _chunks(*own) + [chunk for share in rest for chunk in share]


def _elsewhere(share: object) -> list[str]:
    # Not multiprocessing, which would run the caller's script again or fork its threads.
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    done = subprocess.run(command, input=json.dumps(share), capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise MachineError(f"a process that was writing the report failed: {cause}")
    return done.stdout.split()


def serve() -> None:
    db, board, rows = json.load(sys.stdin)
    print(*_chunks(db, board, [Candidate(*row) for row in rows]))


def _chunks(db: str, board: str, candidates: list[Candidate]) -> list[str]:
    with closing(dossiers(board, candidates, db=db)) as found:
        return [_chunk(islice(found, SIZE)) for _ in range(0, len(candidates), SIZE)]


def _chunk(found: Iterable[Dossier]) -> str:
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

    entries = to_json(list(map(entry, found)))
    # JSON as it is stored has no line break of its own.
    text = b"\n".join([entries, "\n".join(numbers).encode()])
    return base64.b64encode(gzip.compress(text, compresslevel=1, mtime=0)).decode()
