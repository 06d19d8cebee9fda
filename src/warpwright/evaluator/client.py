"""The evaluator as its callers see it. The judge runs in another process, so this imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from warpwright.candidates.shipped_kernels import is_shipped
from warpwright.errors import UsageError
from warpwright.evaluator import launch, parcel
from warpwright.evaluator import sandbox as confinement
from warpwright.evaluator.link import Link, Pipe, result
from warpwright.problems import BUILT_IN
from warpwright.records import Duel, Knobs, Setup, Source, Trial, Verdict, Yardstick

INTERRUPTED_SECONDS = 0.3  # how long Ctrl-C waits for a judge, which cleans up after itself in any case


@dataclass(frozen=True)
class Job:
    """What a judge is started for. `private` paths are hidden from candidates."""

    problem: str
    target: str | None = None
    data: str | None = None
    timeout: float = 180.0
    sandbox: bool = True
    private: Sequence[Path] = ()

    @cached_property
    def files(self) -> parcel.Parcel | None:
        """Read once, so that a judge that starts hours later gets the same problem."""
        return None if self.problem in BUILT_IN else parcel.pack(Path(self.problem))


def local() -> Pipe:
    return Pipe(launch.SERVER, launch.environment())


class Client:
    """A running judge at the end of a link. Its methods block, and many threads may call them at once."""

    devices = 1

    def __init__(self, link: Link, job: Job, card: str | None = None) -> None:
        """Wait until the judge has loaded the problem. Without `card`, it takes the first GPU that fits the target."""
        self.device_seconds = 0.0  # how long candidates have held the device so far
        self._link = link
        try:
            no_sandbox = self._greet() if link.remote else confinement.unavailable()
            self.no_sandbox = no_sandbox if job.sandbox else None
            opened = self._call(
                "open",
                problem=job.problem,
                files=job.files if link.remote else None,
                target=job.target,
                card=card,
                data=job.data,
                timeout=job.timeout,
                confine=job.sandbox and not no_sandbox,
                private=[f"{path.resolve()}{suffix}" for path in job.private for suffix in ("", "-wal", "-shm")],
            )
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self.setup = Setup(**opened["setup"])
        self.cards: list[str] = opened["cards"]  # its own GPU, and the others of that model on its machine

    def _greet(self) -> str | None:
        hello = self._call("hello")
        if (theirs := hello["version"]) != (ours := parcel.version()):
            raise UsageError(f"the other machine has Warpwright {theirs} and this one {ours}: install the same on both")
        no_sandbox: str | None = hello["no_sandbox"]
        return no_sandbox

    def yardsticks(self) -> list[Yardstick]:
        """The baseline and floor of each benchmark shape; empty if the GPU is absent."""
        return [Yardstick(**item) for item in self._call("yardsticks")] if self.setup.hardware.present else []

    def may_run(self, source: Source) -> bool:
        """False for code that we did not ship, on a machine that cannot confine it."""
        return not self.no_sandbox or is_shipped(source)

    def evaluate(self, source: Source, best: Verdict | None = None) -> Verdict:
        """Build, verify and time. Timing stops early on shapes where the candidate is far behind `best`."""
        return Verdict(**self._call("evaluate", source=source, best=best))

    def duel(self, challenger: Source, best: Source | None, *, inspect: bool = True) -> Duel:
        """The second run that decides whether `challenger` becomes the best. `inspect` adds NVIDIA's tools."""
        return Duel(**self._call("duel", source=challenger, best=best, inspect=inspect))

    def sweep(self, source: Source, configurations: Sequence[Knobs]) -> list[Trial]:
        """Check and time many knob settings of one source, on the benchmark shapes only."""
        return [Trial(**trial) for trial in self._call("sweep", source=source, configurations=list(configurations))]

    def _call(self, verb: str, **arguments: Any) -> Any:
        if not all(self.may_run(value) for value in arguments.values() if isinstance(value, Source)):
            raise UsageError(
                f"{'the other' if self._link.remote else 'this'} machine cannot confine a candidate "
                f"({self.no_sandbox}); pass --no-sandbox to run it with your own rights"
            )
        reply = self._link.exchange(verb, arguments)
        self.device_seconds = max(self.device_seconds, reply.get("device_seconds", 0.0))
        return result(reply)

    def close(self) -> None:
        """End every process and remove every scratch folder. Calls in flight raise `MachineError`."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._link.close(INTERRUPTED_SECONDS if KeyboardInterrupt in exception else None)


class Evaluator(Client):
    """One judge on this machine, for one problem and target."""

    def __init__(
        self,
        problem: str,
        target: str | None = None,
        *,
        data: str | None = None,
        timeout: float = 180.0,
        sandbox: bool = True,
        private: Sequence[Path] = (),
    ) -> None:
        """Start the judge and wait until it has loaded the problem. `private` paths are hidden from candidates."""
        super().__init__(local(), Job(problem, target, data, timeout, sandbox, private))
