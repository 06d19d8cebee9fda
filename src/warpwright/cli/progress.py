"""Progress on standard error: lines that stay, above a status line that only a terminal gets."""

import sys
import time
from typing import TYPE_CHECKING, Self

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from warpwright.cli.output import console
from warpwright.cli.text import count, dollars, duration, micros, plain, tokens

if TYPE_CHECKING:
    from warpwright.agent.settings import Event, Spend


def spent(spend: "Spend") -> str:
    """What the model's replies have cost, or nothing if there were none."""
    if not (spend.candidates or spend.tokens):
        return ""
    return f"{count(spend.candidates, 'reply', 'replies')}, {tokens(spend.tokens)}, cost {dollars(spend.cost)}"


class Progress:
    def __init__(self, title: str) -> None:
        self._title = title
        self._figures = ""
        self._started = time.monotonic()
        self._spinner = Spinner("dots")
        self._live = None
        if sys.stderr.isatty():
            self._live = Live(
                console=console(stderr=True), get_renderable=self._status, transient=True, redirect_stdout=False
            )

    def notify(self, event: "Event") -> None:
        figures = [
            f"best {micros(event.best_us)} µs" if event.best_us else "",
            f"{event.floor_us / event.best_us:.0%} of floor" if event.best_us and event.floor_us else "",
            spent(event.spend),
            f"{event.busy} in flight" if event.busy else "",
        ]
        self._figures = "".join(f" | {figure}" for figure in figures if figure)
        if event.kind == "progress":
            return
        line = f"{self._elapsed():>6}  {plain(event.text)}"
        if self._live:
            self._live.console.print(line, style="bold green" if event.kind == "best" else None)
        else:
            print(line, file=sys.stderr, flush=True)

    def _elapsed(self) -> str:
        return duration(time.monotonic() - self._started)

    def _status(self) -> Spinner:
        self._spinner.update(text=Text(plain(f"{self._title} | {self._elapsed()}{self._figures}")))
        return self._spinner

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
