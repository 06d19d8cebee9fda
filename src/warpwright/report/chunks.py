"""Candidates' verdicts and texts, in compressed chunks that the page opens on demand.

A large board is shared among processes, each of which runs `serve`.
"""

import base64
import gzip
import json
import struct
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice, pairwise
from typing import Any

from pydantic_core import to_json

from warpwright.api.history import Dossier, History, dossiers
from warpwright.db import Candidate
from warpwright.errors import MachineError
from warpwright.report.privacy import masker

SIZE = 200  # candidates
LEAST_SHARE = 5  # chunks; fewer take less time than a process takes to start

_MEASUREMENTS = {"binaries", "shapes"}  # the page has them in the timings and the profile


def packed(history: History, processes: int, private: list[str]) -> list[str]:
    candidates = [step.candidate for step in history.steps]
    total = -(-len(candidates) // SIZE)
    shares = max(1, min(processes, total // LEAST_SHARE))
    bounds = pairwise(SIZE * (total * share // shares) for share in range(shares + 1))
    own, *others = [(str(history.store_path), history.board.id, private, candidates[a:b]) for a, b in bounds]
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
    db, board, private, rows = json.load(sys.stdin)
    print(*_chunks(db, board, private, [Candidate(*row) for row in rows]))


def _chunks(db: str, board: str, private: list[str], candidates: list[Candidate]) -> list[str]:
    mask = masker(private)
    with closing(dossiers(board, candidates, db=db)) as found:
        return [_chunk(islice(found, SIZE), mask) for _ in range(0, len(candidates), SIZE)]


def _chunk(found: Iterable[Dossier], mask: Callable[[bytes], bytes]) -> str:
    """Prompts repeat the brief and their parents' sources, so a text is a list of paragraphs that are stored once."""
    numbers: defaultdict[str, int] = defaultdict(count().__next__)

    def shared(encoded: str) -> list[int]:
        return list(map(numbers.__getitem__, encoded.split(r"\n\n")))

    def entry(dossier: Dossier) -> dict[str, Any]:
        call, timings = dossier.call, dossier.timings
        shapes = f"[{','.join(timings.shapes_json)}]"
        texts = dossier.files_json, dossier.prompt_json, json.dumps(dossier.reply), shapes
        figures = (*timings.time_us, *timings.baseline_us, *timings.floor_us, *timings.launch_us)
        return {
            "verdict": dossier.verdict and dossier.verdict.model_dump(exclude=_MEASUREMENTS),
            "figures": struct.pack(f"<{len(figures)}f", *figures).hex(),
            "calls": sum(timings.calls),
            "duel": dossier.duel and dossier.duel.model_dump(exclude={"verdict": _MEASUREMENTS}),
            "rival": dossier.rival,
            "profile": dossier.profile,
            "call": call and {"model": call.model, "usage": vars(call.usage)},
            "texts": [shared(text) for text in texts],
        }

    entries = to_json(list(map(entry, found)))
    # JSON as it is stored has no line break of its own.
    text = b"\n".join([entries, "\n".join(numbers).encode()])
    return base64.b64encode(gzip.compress(mask(text), compresslevel=1, mtime=0)).decode()
