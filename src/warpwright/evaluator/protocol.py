"""Which calls a runner is given, in which order: the checks first, cheapest first, and then the timed calls."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import compress

from warpwright.evaluator.inputs import Inputs, InputSet
from warpwright.evaluator.session import Session
from warpwright.evaluator.timing import Sample
from warpwright.records import Shape, shape_label

MIN_CALLS = 3
_UNTIMED_CALLS = 3  # for each shape: at other addresses, to warm up, and for the launch time
_LATER = ", on a later call with new contents, at other addresses than the first"
# A shape stops being repeated once its calls have taken this long for each one that was wanted.
_BUDGET_US_PER_CALL = 20_000
_AHEAD_SECONDS, _AHEAD_BYTES = 1.0, 2 << 30

# Whether to stop repeating the benchmark shape with this index.
EarlyStop = Callable[[int, list[Sample]], bool]


@dataclass(frozen=True)
class Plan:
    tests: list[Shape]
    benchmarks: list[Shape]
    data: str  # the kind that is timed
    kinds: tuple[str, ...]
    sizes: dict[str, int]  # the shared memory that each shape needs

    def only(self, index: int) -> "Plan":
        """With one benchmark shape."""
        return replace(self, benchmarks=[self.benchmarks[index]])

    def by_size(self, shapes: list[Shape]) -> list[Shape]:
        return sorted({shape_label(s): s for s in shapes}.values(), key=lambda shape: self.sizes[shape_label(shape)])


class Supply:
    """Hands out input sets, never the same one twice: the shared ones in order, or else new ones."""

    def __init__(self, inputs: Inputs, *, fresh: bool = False) -> None:
        self._inputs, self._fresh = inputs, fresh
        self._used: dict[tuple[str, str], int] = {}

    def next(self, shape: Shape, data: str) -> InputSet:
        if self._fresh:
            return self._inputs.fresh(shape, data)
        index = self._used[shape_label(shape), data] = self._used.get((shape_label(shape), data), -1) + 1
        return self._inputs.get(shape, data, index)

    def ahead(self, shape: Shape, data: str, count: int) -> Iterator[InputSet]:
        """Endless sets, of which `count` are made first if that is cheap, since making one slows the next call."""
        made, deadline = deque[InputSet](), time.monotonic() + _AHEAD_SECONDS
        while len(made) < count and time.monotonic() < deadline and sum(len(s.image) for s in made) < _AHEAD_BYTES:
            made.append(self.next(shape, data))
        while True:
            yield made.popleft() if made else self.next(shape, data)


def allow_for_baseline(session: Session, baseline_us: list[float]) -> None:
    """Add twice the time that the baseline would need, so that a slow problem's limits still admit it."""
    session.child.extend(int(2 * (_UNTIMED_CALLS + MIN_CALLS) * sum(baseline_us) / 1e6))
    if session.call_limit:
        session.call_limit += int(2 * max(baseline_us) / 1e6)


def check_tests(session: Session, plan: Plan, supply: Supply) -> None:
    session.reserve(max(plan.sizes.values()))
    for shape in plan.by_size(plan.tests or plan.by_size(plan.benchmarks)[:1]):
        for kind in plan.kinds:
            session.call(supply.next(shape, kind), f", on {kind} data" * (len(plan.kinds) > 1))


def check_moved(session: Session, plan: Plan, supply: Supply, shape: Shape) -> None:
    """Untimed calls at other addresses than the timed ones, on the kinds of data that are not timed, if any."""
    for kind in [kind for kind in plan.kinds if kind != plan.data] or plan.kinds:
        what = f", on {kind} data" * (len(plan.kinds) > 1)
        session.call(supply.next(shape, kind), what, moved=True)


def never(index: int, samples: list[Sample]) -> bool:
    return False


def time_shapes(
    sessions: Sequence[Session],
    plan: Plan,
    supply: Supply,
    calls: int,
    stop: EarlyStop = never,
    *,
    thorough: bool = True,
) -> list[list[list[Sample]]]:
    """The timed calls by session and benchmark shape. Sessions take turns, on the same input sets."""
    for session in sessions:
        session.reserve(max(plan.sizes.values()))
    for shape in plan.by_size(plan.benchmarks):
        # These calls may compile or capture a graph, which the timed ones then need not.
        for session in sessions if thorough else ():
            check_moved(session, plan, supply, shape)
        inputs = supply.next(shape, plan.data)
        for session in sessions:
            session.warm_up(inputs, _LATER * thorough)
        del inputs  # a set may take a quarter of the device's memory
    samples: list[list[list[Sample]]] = [[[] for _ in plan.benchmarks] for _ in sessions]
    groups: dict[tuple[bool, ...], list[int]] = {}
    for index, shape in enumerate(plan.benchmarks):
        groups.setdefault(tuple(session.traceable(shape) for session in sessions), []).append(index)
    for traced, indices in groups.items():
        with ExitStack() as stack:
            for session in compress(sessions, traced):
                stack.enter_context(session.recording())
            for index in indices:
                own, sets = samples[0][index], supply.ahead(plan.benchmarks[index], plan.data, calls)
                while not own or not (_enough(own, calls) or stop(index, own)):
                    inputs = next(sets)
                    for number, session in list(enumerate(sessions))[:: 1 if len(own) % 2 else -1]:
                        samples[number][index].append(session.time(inputs, _LATER))
                    del inputs
    return samples


def _enough(samples: list[Sample], calls: int) -> bool:
    fastest_us = min(sample.wall_us for sample in samples)
    spent = len(samples) * fastest_us > calls * _BUDGET_US_PER_CALL
    return len(samples) >= (MIN_CALLS if spent else calls)
