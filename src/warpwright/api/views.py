"""What the verbs return. With `--json`, the commands print these."""

from pathlib import Path
from typing import Any, Literal

from warpwright.db import Call, Spend
from warpwright.records import Binary, Brief, Duel, Hardware, Ranking, Record, Shape, ShapeResult, Status, Verdict


class Result(Record):
    """A candidate and its verdict."""

    id: str
    status: Status | None  # None while it waits for a verdict
    score_us: float | None
    message: str
    shapes: list[ShapeResult]
    baseline_us: float | None  # over the shapes, by the same rule as the score
    floor_us: float | None
    best: bool
    problem: str
    target: str
    origin: str
    idea: str
    parents: list[str]
    gain: float | None  # the score of its nearest timed ancestor, over its own
    run: int | None
    created_at: float


class Detail(Result):
    """A result, with how it was measured and verified and what it cost."""

    hardware: Hardware
    data: str
    timer: str
    ranking: Ranking
    baseline: str
    test_shapes: int
    libraries: dict[str, str]
    binaries: list[Binary]
    output: str
    seconds: float
    duel: Duel | None  # its second run, if it has challenged the best
    rival: str | None
    call: Call | None
    spend: Spend | None  # what its run had used when it was proposed
    found_s: float | None  # how long its run had lasted by then, at most


class Shown(Detail):
    files: dict[str, str]
    profile: list[str]
    prompt: list[dict[str, str]] | None
    reply: str | None


class Briefing(Record):
    problem: str
    target: str
    text: str  # Markdown: the problem, its floors, the hardware, how to write a candidate, and the rules
    start: Shown | None  # the best, or where nothing is timed the newest candidate that passes


class Check(Record):
    """One thing that `doctor` looked at. Only `failed` stops a search; without what is `missing` it does less."""

    name: str
    state: Literal["ok", "missing", "failed"]
    found: str
    remedy: str


class Diff(Record):
    old: str | None
    new: str
    diff: str


class RunSummary(Record):
    id: int
    problem: str
    target: str
    started_at: float
    elapsed_s: float
    running: bool
    ending: str | None  # None while it runs, or if it was killed
    settings: dict[str, Any]
    budget: dict[str, Any]
    spend: Spend
    best: str | None  # the last of its candidates to take the title, unless it has failed since
    score_us: float | None


class Export(Record):
    id: str
    format: str
    path: Path
    verdict: Verdict | None  # of the file as written; None if it could not be evaluated here
    notes: list[str]
    command: str


class ProblemSummary(Record):
    name: str
    summary: str


class ProblemDetail(Brief):
    cpu_tests: list[Shape]
    cpu_benchmarks: list[Shape]
