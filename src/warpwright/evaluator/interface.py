"""What the search and the API need of an evaluator, wherever its devices are."""

from collections.abc import Sequence
from typing import Protocol, Self

from warpwright.records import Duel, Knobs, Setup, Source, Trial, Verdict, Yardstick


class AnyEvaluator(Protocol):
    """Measures for one problem on one board. Its methods block, and many threads may call them at once.

    A bad kernel is a result. Bad input raises `UsageError`, and a fault of ours or of a machine `MachineError`.
    """

    @property
    def setup(self) -> Setup: ...

    @property
    def devices(self) -> int:
        """How many candidates can be timed at the same moment. It may change."""

    @property
    def device_seconds(self) -> float:
        """How long candidates have held a device so far, summed over all devices."""

    def yardsticks(self) -> list[Yardstick]:
        """The baseline and floor of each benchmark shape; empty where they cannot be measured."""

    def may_run(self, source: Source) -> bool:
        """False for code that we did not ship, on a machine that cannot confine it."""

    def evaluate(self, source: Source, best: Verdict | None = None) -> Verdict:
        """Build, verify and time. Timing may stop early on shapes where the candidate is far behind `best`."""

    def duel(self, challenger: Source, best: Source | None, *, inspect: bool = True) -> Duel:
        """The second run that decides whether `challenger` becomes the best. `inspect` adds NVIDIA's tools."""

    def sweep(self, source: Source, configurations: Sequence[Knobs]) -> list[Trial]:
        """Check and time many knob settings of one source, on the benchmark shapes only."""

    def close(self) -> None:
        """End everything that it started. Calls in flight raise `MachineError`."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...
