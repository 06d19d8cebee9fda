"""The command that lists, describes and starts problems."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from warpwright.cli.options import Db, Json
from warpwright.cli.output import report, say
from warpwright.errors import UsageError


def problems(
    problem: Annotated[str | None, typer.Argument(metavar="[PROBLEM]", help="A name or path to describe.")] = None,
    example: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Write a commented problem file to start from.")
    ] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """List the built-in problems, describe one, or write an example of your own."""
    from warpwright.api import catalogue
    from warpwright.cli import render

    if example is not None:
        if problem is not None:
            raise UsageError("give PROBLEM or --example, not both")
        path = str(catalogue.write_example(example))
        hint = f"Wrote {path}. Edit it, then run: warpwright search {shlex.quote(path)}"
        report({"path": path}, json, lambda _: say(hint))
    elif problem is None:
        report(catalogue.problems(), json, render.problems)
    else:
        report(catalogue.problem(problem), json, render.problem)
