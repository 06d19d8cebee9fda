"""Writing to standard output. Nothing that is printed here is read as markup or as an escape code."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from warpwright.cli.text import plain

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")


def report(value: T, as_json: bool, render: Callable[[T], None]) -> None:
    if as_json:
        from pydantic_core import to_jsonable_python

        print(json.dumps(to_jsonable_python(value)))
    else:
        render(value)
    sys.stdout.flush()  # while a closed pipe can still be handled


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str = "", style: str | None = None) -> None:
    if style and sys.stdout.isatty():
        console().print(plain(text), style=style)
    else:
        print(plain(text))


def code(text: str, language: str) -> None:
    text = text.removesuffix("\n")
    if sys.stdout.isatty():
        from rich.syntax import Syntax

        console().print(Syntax("", language, theme="ansi_dark").highlight(plain(text)), end="")
    else:
        say(text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns that are never cut or wrapped. A heading that starts with > marks one that is aligned right."""
    lines = [[heading.lstrip(">") for heading in headings], *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    for index, line in enumerate(lines):
        cells = (align(cell, width) for align, cell, width in zip(aligns, line, widths, strict=True))
        say("  ".join(cells).rstrip(), None if index else "bold")
