"""The API as tools for a coding agent, on the official MCP SDK."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

from anyio import to_thread
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from warpwright import __version__, api
from warpwright.api.lookup import StorePath
from warpwright.api.targets import Where
from warpwright.api.views import Export
from warpwright.api.workbench import Workbench
from warpwright.candidates.files import MAX_BYTES
from warpwright.errors import MachineError, UsageError, WarpwrightError
from warpwright.problems import BUILT_IN, resolve
from warpwright.records import ENTRY, Record, Shape, Source, Status

T = TypeVar("T")

INSTRUCTIONS = """Warpwright verifies and times kernels, and keeps their lineage.
1. Call `brief`: it gives the problem, the rules and a kernel to build on.
2. Change one thing, and `evaluate` it with its `parent` and your `idea`. Read the profile's diagnosis, and repeat.
3. `tune` a promising kernel that declares KNOBS.
4. `export` the best. A candidate becomes the best only by winning a second run against it.
The problems: {problems}."""

Problem = Annotated[str | None, Field(description="The problem's name. Not needed if only one is served.")]
Id = Annotated[str, Field(description="A candidate's ID, or its first few digits.")]


class Timing(Record):
    shape: Shape
    time_us: float
    baseline_us: float
    floor_us: float


class Step(Record):
    id: str
    status: Status | None
    score_us: float | None
    gain: Annotated[float | None, Field(description="How many times faster than its nearest timed ancestor.")]
    best: Annotated[bool, Field(description="Whether it now holds the title.")]
    origin: str
    idea: str
    parents: list[str]


class Feedback(Step):
    """What an author needs of a verdict, in few tokens."""

    message: str
    baseline_us: float | None
    floor_us: float | None
    shapes: list[Timing]
    profile: list[str]
    output: str


class Kernel(Feedback):
    files: dict[str, str]


class Brief(Record):
    problem: str
    target: str
    text: str
    start: Annotated[Kernel | None, Field(description="The best so far. Give its ID as `parent` if you build on it.")]


class Lineage(Record):
    steps: list[Step]


R = TypeVar("R", bound=Record)


def _as(kind: type[R], result: Record) -> R:
    return kind.model_validate(result.model_dump(), extra="ignore")


class Tools:
    """A problem's file runs outside the sandbox, so the user names those that an agent may use."""

    def __init__(self, problems: Sequence[str], where: Where, folder: Path, db: StorePath) -> None:
        if not folder.is_dir():
            raise UsageError(f"there is no folder at {folder}")
        self.problems = {name: resolve(name) for name in problems or BUILT_IN}
        self._where, self._folder, self._db = where, folder.resolve(), db
        self._open: dict[str, Workbench] = {}
        self._opening = threading.Lock()

    def brief(self, problem: Problem = None) -> Brief:
        """The problem, its shapes and floors, the hardware, the rules, and the best kernel so far. Call this first."""
        with self._workbench(problem) as workbench:
            return _as(Brief, workbench.brief())

    def evaluate(
        self,
        problem: Problem = None,
        source: Annotated[str | None, Field(description="The text of kernel.py, with custom_kernel(data).")] = None,
        path: Annotated[str | None, Field(description="In place of `source`: a .py file, or a folder.")] = None,
        parent: Annotated[str | None, Field(description="The ID of the candidate that this was made from.")] = None,
        idea: Annotated[str, Field(description="What it changes and why that is faster, in one line.")] = "",
    ) -> Feedback:
        """Compile, verify and time a kernel in a sandbox, and record it. A failure comes back as its status."""
        if bool(source) == bool(path):  # some agents send an empty string for what they leave out
            raise UsageError("give either `source` or `path`")
        if source and len(source.encode()) > MAX_BYTES:
            raise UsageError(f"the source is too large: a candidate may have {MAX_BYTES:,} bytes")
        text = (source or "").removeprefix("\ufeff").replace("\r\n", "\n")
        candidate = self._inside(path) if path else Source(files={ENTRY: text})
        with self._workbench(problem) as workbench:
            return _as(Feedback, workbench.evaluate(candidate, parent=parent or None, idea=idea))

    def tune(self, id: Id, problem: Problem = None) -> Feedback:
        """Sweep a candidate's KNOBS for about a minute, and evaluate the best values for each shape as its child."""
        with self._workbench(problem) as workbench:
            return _as(Feedback, workbench.tune(id))

    def best(self, problem: Problem = None) -> Kernel:
        """The fastest confirmed kernel, with its times beside the baseline and the floor, and its files."""
        found = api.best(self._location(problem), self._where.target, data=self._where.data, db=self._db)
        return self.show(found.id)

    def show(self, id: Id) -> Kernel:
        """Any candidate's verdict, profile and files."""
        return _as(Kernel, api.show(id, db=self._db))

    def lineage(self, id: Id) -> Lineage:
        """The ideas and gains that led to a candidate, root first."""
        return Lineage(steps=[_as(Step, step) for step in api.lineage(id, db=self._db)])

    def export(
        self,
        problem: Problem = None,
        format: Annotated[str, Field(description="gpumode, flashinfer, sol, kernelbench or module.")] = "gpumode",
        path: Annotated[str, Field(description="A file or a folder.")] = ".",
        id: Annotated[str | None, Field(description="The candidate. Default: the best.")] = None,
        force: Annotated[bool, Field(description="Replace the file if it exists.")] = False,
    ) -> Export:
        """Write a candidate as a standalone file for a venue, and evaluate it as written. Nothing is submitted."""
        output = self._inside(path)
        if any(output.is_relative_to(served) for served in self.problems.values()):
            raise UsageError(f"{path} is part of a problem: export to another place")
        with self._workbench(problem) as workbench:
            return workbench.export(format, output, id=id or None, force=force)

    def _location(self, problem: str | None) -> str:
        if not problem and len(self.problems) == 1:
            return next(iter(self.problems.values()))
        for name, location in self.problems.items():
            if problem in (name, location, Path(location).stem):
                return location
        served = ", ".join(self.problems)
        raise UsageError(f"give `problem` as one of {served}; for another, the user starts `warpwright mcp PROBLEM`")

    def _inside(self, path: str) -> Path:
        if "\0" in path:
            raise UsageError(f"{path!r} is not a path")
        found = Path(os.path.realpath(self._folder / path))
        if not found.is_relative_to(self._folder):
            raise UsageError(f"{path} is outside {self._folder}, the folder that the server was given with --dir")
        return found

    @contextmanager
    def _workbench(self, problem: str | None) -> Iterator[Workbench]:
        location = self._location(problem)
        with self._opening:
            if location not in self._open:
                self._open[location] = Workbench(location, self._where, db=self._db)
            workbench = self._open[location]
        try:
            yield workbench
        except MachineError:  # the next call gets a new evaluator
            with self._opening:
                if self._open.get(location) is workbench:
                    self._open.pop(location).close()
            raise

    def warm(self) -> None:
        """Start the evaluator before the agent asks. A fault is reported by the first call that meets it again."""
        with suppress(WarpwrightError), self._workbench(None):
            pass

    def close(self) -> None:
        for workbench in list(self._open.values()):
            workbench.close()


def _threaded(tool: Callable[..., T]) -> Callable[..., Any]:
    """A call that the client gives up goes on in its thread, so that its verdict is stored for the next try."""

    @functools.wraps(tool)
    async def call(**arguments: Any) -> T:
        try:
            return await to_thread.run_sync(functools.partial(tool, **arguments), abandon_on_cancel=True)
        except WarpwrightError as error:
            raise ToolError(str(error)) from error

    return call


def serve(problems: Sequence[str], where: Where, folder: Path, db: StorePath) -> None:
    """Answer on standard input and output until the client closes them."""
    tools = Tools(problems, where, folder, db)
    instructions = INSTRUCTIONS.format(problems=", ".join(tools.problems))
    server = MCPServer("warpwright", instructions=instructions, version=__version__, log_level="ERROR")
    reading = (tools.best, tools.show, tools.lineage)
    for tool in (tools.brief, tools.evaluate, tools.tune, *reading, tools.export):
        hints = ToolAnnotations(read_only_hint=tool in reading, destructive_hint=tool == tools.export)
        server.add_tool(_threaded(tool), annotations=hints)
    threading.Thread(target=tools.warm, daemon=True).start()
    try:
        server.run()
    finally:
        tools.close()
