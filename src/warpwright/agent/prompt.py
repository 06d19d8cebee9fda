"""Write the prompt for a proposal: what never changes first, so that providers can cache it."""

import functools
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import jinja2

from warpwright.agent.profile import compute_bound, figure, profile
from warpwright.agent.settings import Language, Steering
from warpwright.agent.tree import Node, Proposal, Tree
from warpwright.agent.tuner import effort_for
from warpwright.candidates.edits import labelled
from warpwright.db import Board, Candidate, Store
from warpwright.errors import UsageError
from warpwright.problems.text import fenced
from warpwright.records import PASSING, Hardware, Verdict, Yardstick, shape_label

T = TypeVar("T")

SIZE = 48_000  # characters; only the problem and the parents' sources can take a prompt beyond it

_FOLDER = Path(__file__).with_name("prompts")
_LANGUAGES: dict[str, dict[Language, str]] = {
    "cpu": {"cpp": "C++", "torch": "PyTorch"},
    "cuda": {"cuda": "CUDA", "triton": "Triton", "torch": "PyTorch"},
    "hip": {"triton": "Triton", "hip": "HIP", "torch": "PyTorch"},
}
_NOTES = {"sm_9": "hopper", "sm_1": "blackwell", "gfx95": "cdna4"}


@dataclass(frozen=True)
class _Detail:
    notes: bool
    reference: bool
    items: int  # in each list
    message: int  # characters of a failure


_DETAILS = (_Detail(True, True, 10, 4000), _Detail(True, False, 4, 2000), _Detail(False, False, 0, 800))


@dataclass(frozen=True)
class _Shown:
    files: dict[str, str]
    status: str
    failure: str
    profile: list[str]


def languages(steering: Steering, hardware: Hardware) -> list[str]:
    offered = _LANGUAGES[hardware.kind]
    if wrong := [language for language in steering.languages if language not in offered]:
        raise UsageError(f"{wrong[0]} is not timed on {hardware.name}: choose from {', '.join(offered)}")
    return [name for language, name in offered.items() if language in (steering.languages or offered)]


class Prompter:
    def __init__(self, store: Store, board: Board, tree: Tree, steering: Steering, floors: Sequence[Yardstick]) -> None:
        self._store, self._hardware, self._tree = store, board.hardware, tree
        self._verdict = functools.lru_cache(256)(store.evaluations.verdict)
        self._rule = functools.lru_cache(64)(self._read_rule)
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_FOLDER),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        templates.filters |= {"shape": shape_label, "figure": figure, "fenced": _fenced}
        hardware, self._task = board.hardware, templates.get_template("task.md")
        notes = [{"cpu": "cpu", "cuda": "nvidia", "hip": "amd"}[hardware.kind]]
        notes += [note for prefix, note in _NOTES.items() if hardware.arch.startswith(prefix)]

        def stable(with_notes: bool, replying: bool) -> str:
            return templates.get_template("stable.md").render(
                replying=replying,
                brief=board.brief,
                hardware=hardware,
                cpu=hardware.kind == "cpu",
                yardsticks=floors,
                notes=notes if with_notes else [],
                languages=languages(steering, hardware),
                restricted=bool(steering.languages),
                configurations=effort_for(hardware).configurations,
                advice=steering.advice.strip(),
            )

        self._stable = {with_notes: stable(with_notes, True) for with_notes in (True, False)}
        self.brief = stable(True, False)  # for an author who has tools and writes no reply
        angles = tomllib.loads((_FOLDER / "angles.toml").read_text())["cpu" if hardware.kind == "cpu" else "gpu"]
        bounds = Counter("compute" if compute_bound(shape, hardware) else "memory" for shape in floors)
        self._angles = [angles[bound] for bound, _ in bounds.most_common()] or list(angles.values())

    def write(self, proposal: Proposal, size: int = SIZE) -> str:
        """The fullest prompt within `size` characters, or else the shortest."""
        for detail in _DETAILS:
            prompt = self._stable[detail.notes] + self._render(proposal, detail)
            if len(prompt) <= size:
                break
        return prompt

    def _render(self, proposal: Proposal, detail: _Detail) -> str:
        current, other = (*proposal.parents, None, None)[:2]
        leaders = [node for node in self._tree.designs(min(detail.items, 5)) if node.candidate.score_us]
        if proposal.move == "rewrite" and detail.reference and leaders and leaders[0] is not current:
            other = leaders[0]
        turn, kind = divmod(proposal.turn, len(self._angles))
        angles = self._angles[kind].get(proposal.move)
        return self._task.render(
            move=proposal.move,
            cpu=self._hardware.kind == "cpu",
            lessons=self._lessons(detail.items),
            leaders=[self._leader(node) for node in leaders] if len(leaders) > 1 else [],
            current=current and self._show(current.candidate, detail),
            other=other and self._show(other.candidate, detail),
            tried=[_attempt(result, current) for result in _last(current.tried, detail.items)] if current else [],
            intent=current and current.attempt.original.idea,
            angle=angles and angles[turn % len(angles)],
        )

    def _of(self, candidate: Candidate) -> Verdict:
        assert candidate.evaluation is not None
        return self._verdict(candidate.evaluation)

    def _show(self, candidate: Candidate, detail: _Detail) -> _Shown:
        files, verdict = self._store.candidates.source(candidate.source).files, self._of(candidate)
        if verdict.status not in PASSING:
            printed = f"\nIt printed:\n{verdict.output[-detail.message // 4 :]}" if verdict.output.strip() else ""
            return _Shown(files, verdict.status, _clip(verdict.message or verdict.status, detail.message) + printed, [])
        duel = self._store.duels.latest(candidate)
        lines = profile(verdict, self._hardware, duel[0].counters if duel else None)
        head = f"Its score is {figure(verdict.score_us)} µs." if verdict.score_us else f"It is `{verdict.status}`."
        return _Shown(files, verdict.status, "", [head, *lines])

    def _leader(self, node: Node) -> str:
        shapes = self._of(node.candidate).shapes
        times = f" ({', '.join(figure(shape.time_us) for shape in shapes)})" if 1 < len(shapes) <= 8 else ""
        return f"{figure(node.score)} µs{times}: {node.original.idea or 'no idea stated'}"

    def _lessons(self, count: int) -> list[str]:
        """Rules stated by repairs that worked, then the failures that keep coming back."""
        rules = [self._rule(node.original.call) for node in reversed(_last(self._tree.repaired, count))]
        errors = Counter(_gist(node.candidate) for node in self._tree.failures[-40:])
        common = [f"{n} kernels failed with {error}" for error, n in errors.most_common(count // 3) if n > 1]
        return list(dict.fromkeys(filter(None, rules))) + common

    def _read_rule(self, call: str | None) -> str:
        return labelled(self._store.calls.transcript(call)[1] or "", "RULE") if call else ""


def _last(items: Sequence[T], count: int) -> list[T]:
    return list(items[-count:]) if count else []


def _attempt(result: Node | str, parent: Node) -> str:
    if isinstance(result, str):
        return f"A reply was not usable: {result}"
    idea, candidate = result.original.idea or "No idea stated", result.candidate
    if candidate.score_us and parent.candidate.score_us:
        return f"{idea} -> {figure(result.score)} µs ({result.score / parent.score - 1:+.0%} time)"
    return f"{idea} -> {candidate.status if result.passes else _gist(candidate)}"


@functools.lru_cache(256)
def _gist(candidate: Candidate) -> str:
    """A failure in one line, without the position that makes each one unique."""
    lines = candidate.message.strip().splitlines() or [""]
    line = next((line for line in lines if "error" in line.lower()), lines[0])
    return f"{candidate.status}: " + re.sub(r"^\S*[:(]\d+\S*\s*", "", line.strip())[:160]


def _clip(text: str, size: int) -> str:
    """A compiler's first error and a traceback's last line both survive."""
    return text if len(text) <= size else f"{text[: size * 3 // 4]}\n[...]\n{text[-size // 4 :]}"


def _fenced(text: str, name: str = "") -> str:
    return fenced(text, "python" if name.endswith(".py") else "")
