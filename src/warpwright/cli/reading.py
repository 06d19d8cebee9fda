"""The commands that only read."""

import gc
import sys
from typing import Annotated

import typer

from warpwright.cli.options import Data, Db, Id, Json, Problem, StoredTarget
from warpwright.cli.output import code, report

LISTED = 30


def best(problem: Problem, target: StoredTarget = None, data: Data = None, db: Db = None, json: Json = False) -> None:
    """Show the best candidate beside the baseline and the floor."""
    from warpwright import api
    from warpwright.cli import render

    report(api.best(problem, target, data=data, db=db), json, render.detail)


def candidates(
    problem: Problem,
    target: StoredTarget = None,
    data: Data = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=2**31, metavar="N", help=f"Default: {LISTED}, or all with --json.")
    ] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """List a problem's candidates, fastest first."""
    from warpwright import api
    from warpwright.cli import render

    gc.set_threshold(1_000_000)  # collecting would take a third of a long listing's time, and find nothing
    cut = limit is None and not json
    found = api.candidates(problem, target, data=data, limit=LISTED + 1 if cut else limit, db=db)
    report(found[:LISTED] if cut else found, json, render.listing)
    if cut and len(found) > LISTED:
        print(f"These are the first {LISTED}: give --limit for more.", file=sys.stderr)


def show(
    id: Id,
    transcript: Annotated[bool, typer.Option("--transcript", help="Add the prompt and the reply.")] = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Show a candidate's verdict, profile and files."""
    from warpwright import api
    from warpwright.cli import render

    report(api.show(id, db=db), json, lambda shown: render.shown(shown, transcript))


def lineage(id: Id, db: Db = None, json: Json = False) -> None:
    """List the ideas and gains that led to a candidate."""
    from warpwright import api
    from warpwright.cli import render

    report(api.lineage(id, db=db), json, render.lineage)


def diff(
    id: Id,
    other: Annotated[str | None, typer.Argument(metavar="[ID]", help="The candidate to compare it with.")] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Compare a candidate with its parent, or with another."""
    from warpwright import api

    report(api.diff(id, other, db=db), json, lambda found: code(found.diff or "The files are the same.", "diff"))


def runs(db: Db = None, json: Json = False) -> None:
    """List the searches, with what each spent and found."""
    from warpwright import api
    from warpwright.cli import render

    report(api.runs(db=db), json, render.runs)
