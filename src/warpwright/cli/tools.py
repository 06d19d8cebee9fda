"""The commands around a search: its report, the server for coding agents, and the check of this machine."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from warpwright.cli import options, output
from warpwright.cli.options import TIMEOUT, Data, Db, Json, NoSandbox, Ray, Target, Timeout
from warpwright.cli.text import count, plain
from warpwright.errors import MachineError, UsageError


def report(
    problem: Annotated[str | None, typer.Argument(metavar="[PROBLEM]", help="Default: all in the store.")] = None,
    path: Annotated[Path, typer.Option("--output", "-o", metavar="PATH", help="A file or a folder.")] = Path(),
    follow: Annotated[bool, typer.Option("--follow", help="Keep it up to date until the search ends.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not a report.")] = False,
    target: Annotated[str | None, typer.Option(metavar="T", help="cpu, or a GPU such as h100. Default: all.")] = None,
    data: Data = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Write one HTML page of the results, which works offline."""
    from warpwright import report

    if follow:
        for number, written in enumerate(report.follow(path, problem, target, data=data, force=force, db=db)):
            if number == 0:
                news = f"Open {written.path.absolute().as_uri()}; it follows the search."
                print(plain(news if written.running else "No search is running."), file=sys.stderr, flush=True)
    else:
        written = report.write(path, problem, target, data=data, force=force, db=db)
    size = f"{count(written.candidates, 'candidate')}, {written.bytes / 1e6:.1f} MB"
    output.report(written, json, lambda written: output.say(f"Wrote {written.path} ({size})"))


def mcp(
    problems: Annotated[
        list[str] | None, typer.Argument(metavar="[PROBLEM]...", help="What to serve. Default: the built-in ones.")
    ] = None,
    folder: Annotated[
        Path, typer.Option("--dir", metavar="PATH", help="The only folder whose files the tools read and write.")
    ] = Path(),
    target: Target = None,
    data: Data = None,
    timeout: Timeout = TIMEOUT,
    no_sandbox: NoSandbox = False,
    ray: Ray = None,
    db: Db = None,
) -> None:
    """Serve a coding agent over MCP, on standard input and output."""
    try:
        from warpwright import mcp_server
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("mcp"):
            raise
        raise UsageError("the MCP server needs its SDK: pip install 'mcp>=2.4'") from None

    mcp_server.serve(problems or [], options.where(target, data, timeout, no_sandbox, ray), folder, db)


def doctor(
    model: Annotated[str | None, typer.Option(metavar="M", help="A model that the server should have.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="Default: OPENAI_BASE_URL.")] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Check the GPU, compilers, profilers, sandbox and model server."""
    from warpwright import api
    from warpwright.cli import progress, render

    with progress.Progress("Checking"):
        checks = api.doctor(model, base_url, db=db)
    output.report(checks, json, render.checks)
    if failed := [check.name for check in checks if check.state == "failed"]:
        raise MachineError(f"a search would fail because of: {', '.join(failed)}")
