"""What a run has spent, and whether it can afford the next call's worst case."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from warpwright.agent.settings import Budget, Price, Reason, Spend
from warpwright.db import Call

ABANDONED = "the search stopped before the reply came"
TEMPLATE_TOKENS = 200  # what a chat template may add to a prompt
LEAST_CAP = 4096  # a last call is not worth making with fewer output tokens than this


class _Charge(NamedTuple):
    candidates: int
    tokens: int
    cost: float | None


def most_tokens(prompt: str) -> int:
    """No tokenizer makes more than one token of a byte."""
    return len(prompt.encode()) + TEMPLATE_TOKENS


class Ledger:
    def __init__(self, budget: Budget, price: Price | None, elapsed_s: float, calls: Iterable[Call]) -> None:
        self.budget, self.price = budget, price
        self.started = time.monotonic() - elapsed_s
        self.deadline = self.started + (budget.seconds or math.inf)
        self._spent = _Charge(0, 0, 0.0)
        self._reserved: dict[str, _Charge] = {}
        for call in calls:
            self.enter(call)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def spend(self) -> Spend:
        """Without the calls in flight."""
        candidates, tokens, cost = self._spent
        return Spend(candidates=candidates, seconds=time.monotonic() - self.started, tokens=tokens, cost=cost)

    def enter(self, call: Call) -> None:
        """Enter a call when it is reserved, and once more when it has ended."""
        self._reserved.pop(call.id, None)
        if call.outcome == "pending":
            self._reserved[call.id] = self._charge(call)
        elif call.outcome != "refused":
            self._spent = _sum([self._spent, self._charge(call)])

    def has_room(self) -> bool:
        return self._spent.candidates + len(self._reserved) < (self.budget.candidates or math.inf)

    def allow(self, input_tokens: int, output_tokens: int) -> int | Reason:
        """The output tokens that a call may use, or the limit that forbids it."""
        budget, price = self.budget, self.price
        _, tokens, cost = _sum([self._spent, *self._reserved.values()])
        room: dict[Reason, float] = {"tokens": (budget.tokens or math.inf) - tokens - input_tokens}
        if budget.cost and price:
            dollars = budget.cost - (cost or 0.0) - price.cost(input_tokens, 0)
            room["cost"] = dollars * 1e6 / price.output if price.output else math.copysign(math.inf, dollars)
        limit = min(room, key=room.__getitem__)
        # Calls in flight will mostly cost less than they reserved, so wait for them before cutting a reply short.
        least = output_tokens if self._reserved else min(output_tokens, LEAST_CAP)
        return int(min(room[limit], output_tokens)) if room[limit] >= least else limit

    def _charge(self, call: Call) -> _Charge:
        usage, price = call.usage, self.price
        cost = call.reserved_cost if usage.cost is None else usage.cost
        if usage.input_tokens is not None and usage.output_tokens is not None:
            tokens = usage.input_tokens + usage.output_tokens
            priced = price.cost(usage.input_tokens, usage.output_tokens) if price else None
        else:
            tokens = call.reserved_tokens
            priced = max(price.cost(tokens, 0), price.cost(0, tokens)) if price else None
        # A server's silence may cost money, but must not use up an overnight run's candidates.
        silence = call.outcome == "lost" and call.reason != ABANDONED
        return _Charge(0 if silence else 1, tokens, priced if cost is None else cost)


def _sum(charges: list[_Charge]) -> _Charge:
    candidates, tokens, costs = zip(*charges, strict=True)
    return _Charge(sum(candidates), sum(tokens), None if None in costs else sum(costs))
