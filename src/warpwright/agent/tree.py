"""The lineage in memory, and the choice of what to try next on which parent."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from warpwright.db import Call, Candidate
from warpwright.records import PASSING

Move = Literal["patch", "rewrite", "crossover", "repair"]
MOVES: tuple[Move, ...] = ("patch", "rewrite", "crossover", "repair")

WIDTH = 48  # only this many of the fastest can be parents, so a choice costs the same in any store
EXPLORATION = 0.35
GAIN = 0.99  # a score must be below this share of another to count as better
MAX_REPAIRS = 2  # of one idea
PLATEAU = 4  # results without a gain, after which every other proposal is a rewrite
CROSSOVER_EVERY = 5
CLOSE = 1.5  # within this factor of the best, a kernel is worth tuning, crossing or repairing


@dataclass(eq=False)
class Node:
    """One design. Its tuned versions share the node, so that they share its history."""

    original: Candidate
    parent: "Node | None"
    versions: dict[str, Candidate] = field(default_factory=dict)
    visits: int = 0  # prompts written on it, answered or not
    tried: list["Node | str"] = field(default_factory=list)  # children, and why a reply gave none
    best_child_us: float = math.inf
    barren: int = 0  # results since a child last beat it
    too_long: bool = False  # the server refuses even its shortest prompt
    candidate: Candidate = field(init=False)  # the best version
    score: float = math.inf

    @property
    def passes(self) -> bool:
        return self.candidate.status in PASSING

    @property
    def rank(self) -> tuple[float, int]:
        """Where nothing is timed, the newest comes first."""
        return self.score, self.original.seq if self.score < math.inf else -self.original.seq

    def ancestors(self, limit: int = 64) -> Iterator["Node"]:
        node = self.parent
        while node and (limit := limit - 1) >= 0:
            yield node
            node = node.parent

    @property
    def attempt(self) -> "Node":
        """The proposal that this one repairs, through any number of repairs; otherwise itself."""
        return self.parent.attempt if self.original.origin == "repair" and self.parent else self


@dataclass(frozen=True)
class Proposal:
    move: Move
    parents: tuple[Node, ...]  # empty when there is nothing to start from
    turn: int  # how many proposals of this kind came before


class Tree:
    def __init__(self, run: int) -> None:
        self.run = run
        self.nodes: dict[str, Node] = {}
        self.sources: dict[str, str] = {}  # hash to candidate, evaluated or not
        self.ranked: list[Node] = []  # those that pass, fastest first
        self.failures: list[Node] = []
        self.repaired: list[Node] = []
        self.stale = 0  # this run's replies since the best score last improved
        self._broken: list[Node] = []
        self._crossed: set[frozenset[Node]] = set()
        self._turns: Counter[str] = Counter()
        self._recent: list[str] = []

    @property
    def best_us(self) -> float:
        return self.ranked[0].score if self.ranked else math.inf

    def add(self, candidate: Candidate) -> None:
        """Take in a candidate, or a later verdict on one."""
        self.sources.setdefault(candidate.source, candidate.id)
        if candidate.status is None:
            return
        before = self.best_us
        parent = self.nodes.get(candidate.parents[0]) if candidate.parents else None
        known = self.nodes.get(candidate.id) or (parent if candidate.origin == "tuned" else None)
        node = self.nodes[candidate.id] = known or Node(candidate, parent)
        if known and known.passes:
            del self.ranked[bisect.bisect_left(self.ranked, node.rank, key=lambda other: other.rank)]
        node.versions[candidate.id] = candidate
        node.candidate = min(node.versions.values(), key=lambda c: (c.score_us or math.inf, c.status not in PASSING))
        node.score = node.candidate.score_us or math.inf
        if node.passes:
            bisect.insort(self.ranked, node, key=lambda other: other.rank)
        if not known:
            self._link(node)
        if candidate.origin != "composed" and (base := node.attempt.parent):
            base.best_child_us = min(base.best_child_us, node.score)
            if node.score < base.score * GAIN:
                base.barren = 0
        if self.best_us < before * GAIN:
            self.stale = 0

    def _link(self, node: Node) -> None:
        candidate = node.original
        if not node.passes:
            self.failures.append(node)
            if candidate.run == self.run and candidate.origin in (*MOVES, "user"):
                self._broken.append(node)
        elif candidate.origin == "repair":
            self.repaired.append(node)
        if candidate.origin in MOVES:
            self._count(node.attempt.parent, node, candidate.run)

    def _count(self, parent: Node | None, result: Node | str, run: int | None) -> None:
        self.stale += run == self.run
        if parent:
            parent.tried.append(result)
            parent.barren += 1

    def asked(self, call: Call) -> None:
        """A prompt counts as a visit at once, which steers concurrent prompts to other parents."""
        parents = [self.nodes[id] for id in call.parents if id in self.nodes]
        if parents:
            parents[0].visits += 1
        if call.kind == "crossover":
            self._crossed.add(frozenset(parents))
        self._turns[call.kind] += 1
        self._recent = [*self._recent[-CROSSOVER_EVERY + 2 :], call.kind]

    def unanswered(self, call: Call) -> None:
        """No reply will come, so a broken kernel is still owed its repair."""
        if call.parents and (node := self.nodes.get(call.parents[0])):
            node.visits -= 1
            if call.kind == "repair":
                self._broken.append(node)

    def wasted(self, call: Call, reason: str) -> None:
        """The reply gave no new candidate."""
        self._count(self.nodes.get(call.parents[0]) if call.parents else None, reason, call.run)

    def designs(self, limit: int) -> list[Node]:
        """The fastest, without the dispatchers that are composed of them."""
        return [node for node in self.ranked[: 2 * limit + 8] if node.original.origin != "composed"][:limit]

    def propose(self, is_plain: Callable[[Node], bool]) -> Proposal:
        """The next move. A parent that `is_plain` is only a statement of the problem, and is rewritten."""
        leaders = [node for node in self.designs(WIDTH) if not node.too_long]
        if (self._recent[-2:] != ["repair"] * 2 or not leaders) and (broken := self._next_broken()):
            return self._proposal("repair", broken)
        if not leaders:
            return self._proposal("rewrite")
        due = len(self._recent) == CROSSOVER_EVERY - 1 and "crossover" not in self._recent
        if due and not is_plain(leaders[0]) and (mate := self._mate(leaders)):
            return self._proposal("crossover", leaders[0], mate)
        parent = self._select(leaders)
        plateau = max(parent.barren, self.stale // 2) >= PLATEAU and self._recent[-1:] != ["rewrite"]
        return self._proposal("rewrite" if plateau or is_plain(parent) else "patch", parent)

    def _proposal(self, move: Move, *parents: Node) -> Proposal:
        return Proposal(move, parents, self._turns[move])

    def _select(self, leaders: list[Node]) -> Node:
        """PUCT: speed relative to the best, some credit for the best child, and a prior that falls with rank."""
        best = leaders[0].score
        scale = EXPLORATION * math.sqrt(1 + sum(node.visits for node in leaders))
        scale /= sum(1 / rank for rank in range(1, len(leaders) + 1))

        def value(rank: int) -> float:
            node = leaders[rank]
            worth = 0.0
            if best < math.inf:
                worth = 0.8 * best / node.score + 0.2 * best / max(best, min(node.score, node.best_child_us))
            return worth + scale / (1 + rank) / (1 + node.visits)

        return leaders[max(range(len(leaders)), key=value)]

    def _next_broken(self) -> Node | None:
        while self._broken:
            node = self._broken[-1]
            attempt = node.attempt
            repairs = sum(n.original.origin == "repair" for n in (node, *node.ancestors(MAX_REPAIRS - 1)))
            outrun = (
                attempt.original.origin == "patch" and attempt.parent and attempt.parent.score > self.best_us * CLOSE
            )
            if not (node.visits or node.passes or node.too_long or outrun) and repairs < MAX_REPAIRS:
                return node
            self._broken.pop()
        return None

    def _mate(self, leaders: list[Node]) -> Node | None:
        """The fastest kernel that is close to the best, on another branch, and not yet crossed with it."""
        best, line = leaders[0], set(leaders[0].ancestors())
        for node in leaders[1:]:
            related = node in line or best in node.ancestors()
            if node.score <= best.score * CLOSE and not related and frozenset((best, node)) not in self._crossed:
                return node
        return None
