"""The commands that take one kernel in, or put one out."""

from pathlib import Path
from typing import Annotated

import typer

from warpwright.cli.options import (
    TIMEOUT,
    Data,
    Db,
    Json,
    NoSandbox,
    Problem,
    Ray,
    StoredTarget,
    Target,
    Timeout,
    where,
)
from warpwright.cli.output import report

_FORMATS = "gpumode, flashinfer, sol, kernelbench, or module for a PyTorch operation."


def evaluate(
    problem: Problem,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .py file, a solution JSON, or a folder.")],
    target: Target = None,
    data: Data = None,
    timeout: Timeout = TIMEOUT,
    no_sandbox: NoSandbox = False,
    ray: Ray = None,
    again: Annotated[bool, typer.Option("--again", help="Evaluate it even if the store has its verdict.")] = False,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="The candidate that it was made from.")] = None,
    idea: Annotated[str | None, typer.Option(metavar="TEXT", help="What it changes, in one line.")] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Verify and time a kernel of your own, and record it."""
    from warpwright import api
    from warpwright.cli import progress, render
    from warpwright.records import PASSING

    place = where(target, data, timeout, no_sandbox, ray)
    with progress.Progress(f"Evaluating {file}"):
        result = api.evaluate(problem, file, place, again=again, parent=parent, idea=idea, db=db)
    report(result, json, render.detail)
    raise typer.Exit(0 if result.status in PASSING else 1)


def export(
    problem: Problem,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The candidate. Default: the best.")] = None,
    format: Annotated[str, typer.Option("--format", metavar="NAME", help=_FORMATS)] = "gpumode",
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATH", help="A file or a folder.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    leaderboard: Annotated[str | None, typer.Option(metavar="NAME", help="In place of the problem's own.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="The venue's name for the GPU to submit to.")] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Do not evaluate the file as written.")] = False,
    target: StoredTarget = None,
    data: Data = None,
    timeout: Timeout = TIMEOUT,
    no_sandbox: NoSandbox = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Write the best candidate as a checked, standalone file."""
    from warpwright import api
    from warpwright.cli import progress, render

    place = where(target, data, timeout, no_sandbox)
    with progress.Progress("Exporting"):
        result = api.export(
            problem,
            format,
            output,
            place,
            id=id,
            leaderboard=leaderboard,
            gpu=gpu,
            force=force,
            verify=not no_verify,
            db=db,
        )
    report(result, json, render.export)
