"""The arguments and options that several commands share."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from warpwright.api.targets import Where

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def number(text: str) -> float:
    """A finite number that is not negative."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise typer.BadParameter(f"{text!r} is not a number from 0 up")
    return value


def amount(text: str) -> float:
    return _positive(number(text.removeprefix("$")))


def seconds(text: str | float) -> float:
    """90, 90s, 5m, 8h, 1h30m or 2d."""
    spelled = str(text).lower().replace(" ", "")
    if not re.fullmatch(r"(\d*\.?\d+[smhd])+|\d*\.?\d+", spelled):
        raise typer.BadParameter(f"{text!r} is not a time such as 90s, 5m or 8h")
    total = sum(float(value) * _UNITS[unit or "s"] for value, unit in re.findall(r"([\d.]+)(\w?)", spelled))
    if total > 365 * _UNITS["d"]:  # the system's timers overflow
        raise typer.BadParameter("it must be a year at most")
    return total


def time_limit(text: str | float) -> float:
    return _positive(seconds(text))


def _positive(value: float) -> float:
    if value <= 0:
        raise typer.BadParameter("it must be above 0")
    return value


Problem = Annotated[str, typer.Argument(metavar="PROBLEM", help="A built-in problem's name, or a path.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="A candidate's ID, or its first few digits.")]
Db = Annotated[
    Path | None, typer.Option("--db", metavar="PATH", help="The store. Default: WARPWRIGHT_DB, else warpwright.db.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
Target = Annotated[
    str | None,
    typer.Option(metavar="T", help="cpu, a GPU such as h100, or ssh://HOST. Default: the GPU here, else cpu."),
]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Evaluate on this Ray cluster, such as head:6379.")]
StoredTarget = Annotated[
    str | None, typer.Option("--target", metavar="T", help="cpu, or a GPU such as h100. Default: the one last used.")
]
Data = Annotated[str | None, typer.Option(metavar="KIND", help="The data that is timed: full, or venue.")]
Timeout = Annotated[
    float,
    typer.Option(
        parser=time_limit, metavar="SECONDS", help="The limit for one candidate, beyond twice the baseline's time."
    ),
]
NoSandbox = Annotated[bool, typer.Option("--no-sandbox", help="Let candidates reach your files and the network.")]

TIMEOUT = 180.0


def where(target: str | None, data: str | None, timeout: float, no_sandbox: bool, ray: str | None = None) -> "Where":
    from warpwright.api.targets import Where

    return Where(target=target, data=data, timeout=timeout, sandbox=not no_sandbox, ray=ray)
