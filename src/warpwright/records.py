"""The records that the parts exchange. No torch."""

import hashlib
import json
from pathlib import PurePosixPath
from statistics import fmean, geometric_mean
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

Status = Literal["ok", "checked", "compiled", "compile_error", "runtime_error", "wrong", "invalid", "timeout"]
PASSING: tuple[Status, ...] = ("ok", "checked", "compiled")

Shape = dict[str, int | str | bool]
Knobs = dict[str, int | float | str | bool]
Ranking = Literal["geom", "mean", "last"] | tuple[float, ...]  # a tuple weights each benchmark shape in a mean
SanitizerResult = Literal["clean", "faulty", "inconclusive", "absent", "skipped"]

ENTRY = "kernel.py"
# GPU MODE's own check and clock. They give no bytes, FLOPs, baseline, floor or launch time: those are then 0.
VENUE_TIMER = "popcorn"


def digest(*parts: object) -> str:
    """A hash of JSON values; the encoding keeps the parts apart."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def shape_label(shape: Shape) -> str:
    return " ".join(f"{name}={value}" for name, value in shape.items())


def aggregate(times_us: list[float], ranking: Ranking) -> float:
    """One score from the benchmark shapes' times."""
    if isinstance(ranking, tuple):
        return fmean(times_us, ranking)
    if ranking == "last":
        return times_us[-1]
    return geometric_mean(times_us) if ranking == "geom" else sum(times_us) / len(times_us)


def ranking_name(ranking: Ranking) -> str:
    if isinstance(ranking, tuple):
        return "weighted mean"
    return {"geom": "geometric mean", "mean": "mean", "last": "last shape"}[ranking]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Source(Record):
    """A candidate's text files. `kernel.py` defines `custom_kernel(data)`."""

    files: dict[str, str]

    @model_validator(mode="after")
    def _names_stay_inside(self) -> Self:
        if ENTRY not in self.files:
            raise ValueError(f"a candidate needs a file named {ENTRY}")
        for name in self.files:
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or str(path) != name or not path.parts or "\0" in name:
                raise ValueError(f"{name!r} is not a plain relative file name")
            if any(str(parent) in self.files for parent in path.parents):
                raise ValueError(f"{name!r} lies inside another file")
        return self

    @property
    def hash(self) -> str:
        return digest(self.files)


class Venue(Record):
    """Where a problem is ranked in public."""

    name: Literal["gpumode", "flashinfer", "sol", "kernelbench"]
    leaderboard: str
    gpu: str | None = None
    details: dict[str, Any] = {}  # what an export needs of the venue's own definition, as JSON


class Brief(Record):
    """All that is known of a problem without running it: enough to prompt, show and export."""

    name: str
    version: str
    description: str
    tests: list[Shape]
    benchmarks: list[Shape]
    ranking: Ranking = "geom"
    baseline: str
    venue: Venue | None = None
    forms: list[dict[str, Any]] = []  # each shape's input and output tensors, once an evaluator has made them


class Hardware(Record):
    """A target as the evaluator found it, or as its maker specifies it when it is not `present`."""

    kind: Literal["cpu", "cuda", "hip"]
    name: str
    arch: str  # sm_90, gfx950, x86_64
    present: bool = True
    cores: int  # multiprocessors, compute units or CPU cores
    l2_bytes: int = 0
    shared_bytes: int = 0  # the most shared memory that one block may have
    features: list[str] = []  # a CPU's vector extensions


class Setup(Record):
    """What a running evaluator measures with."""

    brief: Brief
    hardware: Hardware
    data: str  # the kind of data that is timed: "full" or "venue"
    timer: str
    libraries: dict[str, str]  # versions, the evaluator's own among them

    @property
    def board(self) -> str:
        """Scores are ranked together only where this is equal."""
        hardware = self.hardware
        where = (hardware.name, hardware.present, hardware.cores)
        return digest(self.brief.name, self.brief.version, where, self.data, self.timer)

    @property
    def key(self) -> str:
        """A verdict is reused only where this and the source are equal."""
        return digest(self.board, self.libraries)


class Yardstick(Record):
    """What one benchmark shape costs at best, measured by the evaluator that timed the candidate."""

    shape: Shape
    bytes: int
    flops: int
    baseline_us: float
    floor_us: float  # the slower of only reading `bytes`, and doing `flops` at the device's best matrix rate


class Launch(Record):
    """One kernel or copy of a call, with its median time."""

    name: str
    time_us: float
    count: int = 1
    grid: list[int] | None = None
    block: list[int] | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = None  # 0 to 1


class ShapeResult(Yardstick):
    time_us: float
    spread_us: float  # the interquartile range of the calls
    launch_us: float  # the host's time in `custom_kernel`
    calls: int
    launches: list[Launch] = []


class Binary(Record):
    """One device function as it was compiled."""

    name: str
    arch: str
    registers: int | None = None
    spill_bytes: int | None = None
    instructions: dict[str, int] = {}  # matrix, load and store instructions, by how often they occur


class Verdict(Record):
    status: Status
    message: str = ""
    score_us: float | None = None
    shapes: list[ShapeResult] = []
    binaries: list[Binary] = []
    output: str = ""  # the end of what the candidate printed
    seconds: float = 0.0  # wall time in the evaluator

    @model_validator(mode="after")
    def _timed_only_if_ok(self) -> Self:
        if not (self.status == "ok") == (self.score_us is not None) == bool(self.shapes):
            raise ValueError("a verdict has a score and timings exactly when it is ok")
        return self


class Duel(Record):
    """A challenger's second run: fresh processes and new seeds, alternating with the best so far, if any."""

    verdict: Verdict  # the challenger's; a failure here overrules its first verdict
    won: bool
    best_us: float | None = None  # the best's score in this run; None if there is none, or if it failed
    best_verdict: Verdict | None = None  # set only if the best failed, which takes its title away
    noise: float = 0.0  # the gain, as a fraction, that the challenger had to exceed
    sanitizer: SanitizerResult = "skipped"
    counters: dict[
        str, float
    ] = {}  # Nsight Compute's, for a winner's longest kernel on the shape furthest from its floor


class Trial(Record):
    """One configuration in a tuner's sweep. Its times never rank."""

    knobs: Knobs
    times_us: list[float | None]  # by benchmark shape; None where it failed
    keys: list[str | None]  # by benchmark shape: the `repr` of the key given to `warpkit.choose`
    message: str = ""
