"""One run as the store knows it: its tree, its next prompt, and what a reply becomes. It needs no evaluator."""

import heapq
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten

from warpwright.agent import knobs
from warpwright.agent.gist import gist
from warpwright.agent.ledger import Ledger
from warpwright.agent.profile import BEYOND_FLOOR, NEAR_FLOOR, figure
from warpwright.agent.prompt import SIZE, Prompter
from warpwright.agent.settings import Budget, Event, Notify, Outcome, Price, Reason, Steering
from warpwright.agent.tree import Node, Proposal, Tree
from warpwright.candidates import edits
from warpwright.candidates.shipped_kernels import shelf, shipped
from warpwright.db import Board, Call, Candidate, Run, Store
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source, Yardstick, aggregate

_STARTER = "starter"


@dataclass(frozen=True)
class Start:
    source: Source
    origin: str
    idea: str


def starts(board: Board, steering: Steering) -> list[Start]:
    found = [
        Start(source, "shipped", _described(name, source))
        for name, source in shipped(shelf(board.brief), board.hardware.kind, board.hardware.arch).items()
        if name.startswith(_STARTER) or not steering.starter_only
    ]
    # The idea goes into prompts and reports, which need not know the user's folders.
    own = [(os.path.basename(os.path.abspath(name)), source) for name, source in steering.starts.items()]
    found += [Start(source, "user", _described(name, source)) for name, source in own]
    return list({start.source.hash: start for start in reversed(found)}.values())[::-1]


def _described(name: str, source: Source) -> str:
    docstring = re.match(r'\s*r?"""(.+?)(?:[.:]\s|\n\n|""")', source.files[ENTRY][:1000], re.S)
    return shorten(f"{name}: {docstring[1]}", 160) if docstring else name


def _is_plain(node: Node) -> bool:
    return node.original.origin == "shipped" and node.original.idea.startswith(_STARTER)


class Session:
    """Many threads may call it at once. Hold `lock` to read `tree` or `ledger`."""

    def __init__(self, store: Store, run: Run, notify: Notify, price: Price | None = None) -> None:
        self.store, self.run, self.board = store, run.id, store.boards.get(run.board)
        self.steering = Steering.model_validate(run.settings["steering"])
        self.lock = threading.RLock()
        self.tree = Tree(run.id)
        self.busy = self.devices = 0
        self.device_seconds = 0.0
        self.refused_size = math.inf  # characters; just under the shortest prompt that the server found too long
        self._measured = [Yardstick.model_validate(y) for y in run.settings["yardsticks"]]
        self._notify: Notify | None = notify
        self._floors: list[Yardstick] = []
        calls = store.calls.of_run(run.id)
        self.ledger = Ledger(Budget.model_validate(run.budget), price, run.elapsed_s, calls)
        self._load(calls if self.steering.starter_only else store.calls.of_board(run.board))
        self._best = self.best()

    def _load(self, calls: Sequence[Call]) -> None:
        candidates = self.store.candidates.of_board(self.board.id)
        if self.steering.starter_only:
            candidates = [candidate for candidate in candidates if candidate.run == self.run]
        history: Iterator[Call | Candidate] = heapq.merge(candidates, calls, key=lambda row: row.created_at)
        for row in history:
            if isinstance(row, Candidate):
                self.tree.add(row)
            elif row.outcome not in ("lost", "refused"):
                self.tree.asked(row)
                if row.outcome in ("unusable", "repeat"):
                    self.tree.wasted(row, row.reason)

    def enrol(self, start: Start) -> Candidate:
        """The candidate for a starting kernel, which is added unless the tree has it."""
        with self.lock:
            if known := self.tree.sources.get(start.source.hash):
                return self.store.candidates.get(known)
            return self.add(start.source, start.origin, start.idea)

    def add(
        self, source: Source, origin: str, idea: str, parents: Sequence[str] = (), call: str | None = None
    ) -> Candidate:
        with self.lock:
            candidate = self.store.candidates.add(self.board.id, source, origin, idea, parents, run=self.run, call=call)
            self.tree.add(candidate)
            return candidate

    def draft(self) -> tuple[Proposal, str]:
        """The next proposal and its prompt. Nothing is recorded until `reserve`."""
        with self.lock:
            while True:
                proposal = self.tree.propose(_is_plain)
                if any([self._refresh(node) for node in proposal.parents]):
                    continue
                prompt = self._prompter.write(proposal, int(min(SIZE, 0.7 * self.refused_size)))
                if len(prompt) < self.refused_size:
                    return proposal, prompt
                if not proposal.parents:
                    raise UsageError(
                        f"the model's context is too small for the shortest prompt, of {len(prompt):,} characters"
                    )
                proposal.parents[-1].too_long = True

    def reserve(
        self, proposal: Proposal, prompt: str, model: str | None = None, tokens: int = 0, cost: float | None = None
    ) -> Call:
        parents = [node.candidate.id for node in proposal.parents]
        messages = [{"role": "user", "content": prompt}]
        with self.lock:
            calls = self.store.calls
            call = calls.reserve(self.run, proposal.move, parents, messages, model=model, tokens=tokens, cost=cost)
            self.tree.asked(call)
            self.ledger.enter(call)
            return call

    def ended(self, id: str) -> Call:
        """Account for a call whose reply, or lack of one, has just been stored."""
        call = self.store.calls.get(id)
        assert call is not None
        with self.lock:
            self.ledger.enter(call)
            if call.outcome in ("lost", "refused"):
                self.tree.unanswered(call)
        return call

    def accept(self, call: Call) -> Candidate | None:
        """Turn a stored reply into a candidate, or record why it gives none."""
        candidates = self.store.candidates
        reply = self.store.calls.transcript(call.id)[1] or ""
        parents = [candidates.source(candidates.get(id).source) for id in call.parents]
        idea = edits.labelled(reply, "IDEA")
        try:
            if call.finish_reason == "length":  # even complete edits may be only the first of several
                raise edits.EditError("the reply was cut off at the output limit")
            source = edits.apply(reply, parents[0] if parents else Source(files={ENTRY: ""}))
        except edits.EditError as error:
            self._waste(call, False, f"{error} ({idea[:120]})" if idea else str(error))
            return None
        source = knobs.without_stale_tuning(source, parents)
        with self.lock:
            if twin := self.tree.sources.get(source.hash):
                self._waste(call, True, f"it repeats candidate {twin}")
                return None
            return self.add(source, call.kind, idea, call.parents, call.id)

    def _waste(self, call: Call, repeat: bool, reason: str) -> None:
        self.store.calls.settle(call.id, "repeat" if repeat else "unusable", reason)
        with self.lock:
            self.tree.wasted(call, reason)
            self.note(f"Reply {call.id} gave no candidate: {reason}.")

    def judged(self, candidate: Candidate) -> None:
        """Take in a verdict, and with it any that its duel has changed."""
        with self.lock:
            self.tree.add(candidate)
            for node in self.tree.ranked[:2]:
                self._refresh(node)
            best, before = self.best(), self._best
            self._best = best
            leads = best is not None and best.id == candidate.id and not (before and before.id == best.id)
            result = f"{figure(candidate.score_us)} µs" if candidate.score_us else candidate.status
            detail = candidate.idea if candidate.score_us else gist(candidate.message, 160)
            text = f"{candidate.id} {candidate.origin} {result}  {detail or candidate.idea}".rstrip()
            facts = {"id": candidate.id, "status": candidate.status, "score_us": candidate.score_us}
            self._emit(kind="best" if leads and candidate.score_us else "candidate", text=text, **facts)

    def _refresh(self, node: Node) -> bool:
        """Whether a duel, perhaps in another process, has changed the node's verdict."""
        current = self.store.candidates.get(node.candidate.id)
        if changed := current.evaluation != node.candidate.evaluation:
            self.tree.add(current)
        return changed

    def best(self) -> Candidate | None:
        """The board's best; but its own fastest, if a search from the starter alone does not hold the title."""
        crowned = self.store.duels.best(self.board.id)
        if crowned and (crowned.run == self.run or not self.steering.starter_only):
            return crowned
        return self.tree.ranked[0].candidate if self.tree.ranked else None

    def floors(self) -> list[Yardstick]:
        """Those of the oldest timed candidate, so that every prompt of a run starts with the same text."""
        if not self._floors and self.tree.best_us < math.inf:
            oldest = next(node for node in self.tree.nodes.values() if node.candidate.score_us)
            verdict = self.store.evaluations.of(oldest.candidate)
            self._floors = [shape for shape in verdict.shapes if shape.floor_us] if verdict else []
        return self._measured or self._floors

    @property
    def floor_us(self) -> float | None:
        floors = [shape.floor_us for shape in self.floors()]
        return aggregate(floors, self.board.brief.ranking) if floors and all(floors) else None

    def near_floor(self) -> bool:
        """A score well under the floor shows that the floor is no bound for this problem."""
        best, floor = self._best, self.floor_us
        return bool(best and best.score_us and floor and NEAR_FLOOR <= floor / best.score_us <= BEYOND_FLOOR)

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.store, self.board, self.tree, self.steering, self.floors())

    def note(self, text: str) -> None:
        self._emit(kind="note", text=text)

    def progress(self, busy: int) -> None:
        """Save the time used, which a crash would otherwise forget."""
        self.busy = busy
        self.store.runs.update(self.run, self.ledger.spend().seconds)
        self._emit(kind="progress")

    def _emit(self, **fields: object) -> None:
        with self.lock:
            if self._notify:
                state = {"best_us": self._best and self._best.score_us, "floor_us": self.floor_us, "busy": self.busy}
                self._notify(Event.model_validate(fields | state | {"spend": self.ledger.spend()}))

    def end(self, why: str) -> None:
        """Record why the run stopped. Threads that are still running fall silent."""
        self._notify = None
        self.store.runs.update(self.run, self.ledger.spend().seconds, why)

    def outcome(self, reason: Reason, message: str) -> Outcome:
        self.end(message)
        with self.lock:
            best = self.best()
            return Outcome(
                run=self.run,
                reason=reason,
                message=message,
                best=best and best.id,
                spend=self.ledger.spend(),
                devices=self.devices,
                device_seconds=self.device_seconds,
            )
