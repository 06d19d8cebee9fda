"""Runs a leader under NVIDIA's tools, where they are installed: compute-sanitizer, and Nsight Compute."""

import csv
import re
import shutil
from contextlib import suppress

from warpwright.errors import MachineError
from warpwright.evaluator.device import Device
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.inputs import Inputs
from warpwright.evaluator.processes import ForkServer, Workspace
from warpwright.evaluator.protocol import Plan
from warpwright.evaluator.session import Session
from warpwright.records import SanitizerResult, Shape

_MAX_SHAPES = 8
_CALL_LIMIT_S = 15.0
_ONE_PROCESS = ("--target-processes", "application-only")  # following a compiler that the candidate starts hangs
_STALLS = (
    "long_scoreboard",
    "short_scoreboard",
    "barrier",
    "math_pipe_throttle",
    "mio_throttle",
    "lg_throttle",
    "wait",
)
_COUNTERS = (
    "gpu__time_duration.sum",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "dram__bytes_read.sum",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "lts__t_sector_hit_rate.pct",
    "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "sm__inst_executed_pipe_alu.avg.pct_of_peak_sustained_active",
    "sm__inst_executed_pipe_fma.avg.pct_of_peak_sustained_active",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
    "smsp__issue_active.avg.pct_of_peak_sustained_active",
    "launch__waves_per_multiprocessor",
    *(f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio" for reason in _STALLS),
)
_COMMANDS = {
    "compute-sanitizer": "--tool memcheck --report-api-errors no --print-limit 1 --show-backtrace device --padding 256",
    "ncu": "--profile-from-start off --clock-control none --launch-count 8 --csv --page raw --print-units base "
    f"--metrics {','.join(_COUNTERS)}",
}


def command(tool: str) -> list[str]:
    """What goes before the program that `tool` is to inspect."""
    return [tool, *_ONE_PROCESS, *_COMMANDS[tool].split()]


class Inspection:
    """Python starts under each tool at once, which takes seconds and leaves the device alone until it is asked."""

    def __init__(
        self, server: ForkServer, device: Device, workspace: Workspace, inputs: Inputs, plan: Plan, enabled: bool
    ) -> None:
        self._device, self._source, self._inputs, self._plan = device, workspace.source, inputs, plan
        self._enabled = enabled and device.kind == "cuda"
        self._sessions: dict[str, Session] = {}
        for tool in _COMMANDS:
            if self._enabled and shutil.which(tool):
                # The caching allocator would hide an overrun inside its large blocks.
                uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "compute-sanitizer" else {}
                child = server.start("run", workspace, command(tool), uncached)
                self._sessions[tool] = Session(child, device, None)

    def _run(self, tool: str, shapes: list[Shape]) -> tuple[bool, str]:
        """Whether the candidate ran to the end, and what the tool printed."""
        session, finished = self._sessions[tool], False
        with suppress(CandidateFailure, MachineError):
            session.prepare(inspected=True)
            session.call_limit = _CALL_LIMIT_S
            with self._device.held():
                try:
                    session.load(self._source)
                    for shape in shapes:
                        session.call(self._inputs.get(shape, self._plan.data, 0), moved=True)
                    finished = True
                except CandidateFailure as failure:
                    if failure.status == "timeout":
                        session.child.kill()
        session.child.finish(10)
        return finished, session.child.output(1 << 16)

    def sanitize(self) -> SanitizerResult:
        """Raises the candidate's failure if it touches memory that is not its own."""
        if "compute-sanitizer" not in self._sessions:
            return "absent" if self._enabled else "skipped"
        shapes = self._plan.by_size(self._plan.tests + self._plan.benchmarks)
        finished, report = self._run("compute-sanitizer", shapes[:: -(-len(shapes) // _MAX_SHAPES)])
        if fault := re.search(r"^=+ Invalid .*(?:\n=+ +\S.*){0,5}", report, re.MULTILINE):
            raise CandidateFailure("invalid", "compute-sanitizer: " + re.sub(r"(?m)^=+ ", "", fault[0]))
        return "clean" if finished else "inconclusive"

    def counters(self, shape: Shape) -> dict[str, float]:
        """Those of the longest kernel of a call."""
        if "ncu" not in self._sessions:
            return {}
        lines = [line for line in self._run("ncu", [shape])[1].splitlines() if line.startswith('"')]
        kernels = [
            {
                name: float(text)
                for name in _COUNTERS
                if re.fullmatch(r"\d{1,20}(\.\d+)?", text := _plain(row.get(name)))
            }
            for row in csv.DictReader(lines)
        ]
        return max(kernels, key=lambda kernel: kernel.get(_COUNTERS[0], 0), default={})

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()


def _plain(number: str | None) -> str:
    return (number or "").replace(",", "")
