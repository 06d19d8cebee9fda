"""Reads what `popcorn-cli` prints. All of it is data: it gives numbers, and text that is only ever quoted."""

import re

from warpwright.errors import MachineError, UsageError
from warpwright.records import Ranking, Shape, ShapeResult, Status, Verdict, aggregate

CHECKED_BY_VENUE = "Checked by GPU MODE alone, once, on its own data: none of Warpwright's checks ran."
_QUOTED = 1500  # characters of the report, and as many of what the candidate printed
_MAX_WAIT_S = 3600
_MICROSECONDS = {"ns": 1e-3, "µs": 1.0, "ms": 1e3}
_NUMBER = r"\d{1,12}(?:\.\d+)?(?:e-\d+)?"
_TIMED = re.compile(rf"(?m)^(?:```)?(\w[^\n]*)\n ⏱ ({_NUMBER})(?: ± ({_NUMBER}))? (ns|µs|ms)$")
# What the candidate printed comes last, and may look like anything.
_PRINTED = re.compile(r"(?m)^## (?:Program|Compiler) std(?:out|err):$")


def verdict(output: str, ranking: Ranking) -> Verdict | None:
    """The verdict in a finished submission's report; None if it holds neither a failure nor times."""
    report = _PRINTED.split(output, maxsplit=1)[0]
    printed = output[len(report) :]
    if status := _failure(report, printed):
        cause = re.sub(r"Running on:\n(\* .*\n)*", "", report[max(report.find("❌"), 0) :])
        return Verdict(status=status, message=_quoted(cause[:_QUOTED] + printed[-_QUOTED:]))
    shapes = [
        ShapeResult(
            shape=_shape(case),
            time_us=float(mean) * _MICROSECONDS[unit],
            spread_us=float(error or 0) * _MICROSECONDS[unit],
            **dict.fromkeys(("bytes", "flops", "baseline_us", "floor_us", "launch_us", "calls"), 0),  # type: ignore[arg-type]
        )
        for case, mean, error, unit in _TIMED.findall(report)
    ]
    if not shapes or len(shapes) != report.count("⏱") or not all(shape.time_us for shape in shapes):
        return None
    score_us = aggregate([shape.time_us for shape in shapes], ranking)
    return Verdict(status="ok", score_us=score_us, shapes=shapes, message=CHECKED_BY_VENUE, output=printed[-2000:])


def _failure(report: str, printed: str) -> Status | None:
    if "Compilation failed" in report:
        return "compile_error"
    if "failed testing" in report or "Benchmarking failed" in report:
        return "wrong"
    if "**timed out**" in report or "(timeout)" in report:
        return "timeout"
    if "Running failed" in report or "Running benchmarks failed" in report:
        built = re.search("SyntaxError|ImportError|ModuleNotFoundError|CompilationError|Error building ext", printed)
        return "compile_error" if built else "runtime_error"
    return None


def retry_after(errors: str) -> int | None:
    """The seconds to wait, if the venue refused a submission for its rate limit."""
    message = _error(errors)
    if not re.search(r"(?i)rate limit|\b429\b", message):
        return None
    told = re.search(r"again in (\d{1,9})s", message)
    return min(int(told[1]) + 1 if told else 600, _MAX_WAIT_S)


def refusal(errors: str) -> Verdict:
    """For a submission that did not run. Unless the candidate is the cause, that is an error and not a verdict."""
    message = _error(errors)
    if re.search(r"\bhacked:|rejected by KernelGuard", message):
        return Verdict(status="invalid", message=_quoted(message))
    ours = re.search(r"(?i)\bregister\b|status(?: code)?:? 40[0134]\b", message) and retry_after(errors) is None
    raise (UsageError if ours else MachineError)(f"popcorn-cli failed: {' '.join(message.split())[:500]!r}")


def _error(errors: str) -> str:
    return errors.rpartition("Application error: ")[2].strip()


def _quoted(text: str) -> str:
    lines = "".join(c for c in text[: 2 * _QUOTED] if c.isprintable() or c == "\n").replace("```", "").split("\n")
    return "GPU MODE's report, quoted as data:\n" + "\n".join(f"> {line}" for line in lines if line.strip())


def _shape(case: str) -> Shape:
    pairs = re.findall(r"(\w{1,40}): ([\w\[\], .-]{1,200})(?:;|$)", case)
    return {name: int(value) if re.fullmatch("[0-9]+", value) else value for name, value in pairs if name != "seed"}
