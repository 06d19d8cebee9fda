"""The commands' table, and the one place where errors and signals become exit codes."""

import io
import os
import signal
import sys
from collections.abc import Sequence

import typer

from warpwright.cli import kernels, problems, reading, searching, tools
from warpwright.cli.text import plain
from warpwright.errors import MachineError, UsageError, WarpwrightError

app = typer.Typer(
    help="Find fast GPU kernels with a language model, with numbers that can be trusted.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(problems.problems)
app.command()(searching.search)
app.command("eval")(kernels.evaluate)
app.command()(reading.best)
app.command()(reading.candidates)
app.command()(reading.show)
app.command()(reading.lineage)
app.command()(reading.diff)
app.command()(reading.runs)
app.command()(kernels.export)
app.command()(searching.ask)
app.command()(searching.tell)
app.command()(tools.report)
app.command()(tools.mcp)
app.command()(tools.doctor)


def main() -> None:
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:] or ["--help"])
    sys.exit(_fail("stopped; everything that finished is in the store", 128 + received[0]) if received else code)


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    try:
        return int(app(arguments, prog_name="warpwright", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except WarpwrightError as error:
        return _fail(str(error), error.exit_code)
    except typer.TyperException as error:
        return _fail(error.format_message(), UsageError.exit_code)
    except Exception as error:
        if os.environ.get("WARPWRIGHT_DEBUG"):
            raise
        cause = f"unexpected {type(error).__name__}: {error} (set WARPWRIGHT_DEBUG=1 to see where)"
        return _fail(cause, MachineError.exit_code)


def _fail(message: str, code: int) -> int:
    print("warpwright:", plain(" ".join(line.strip() for line in message.splitlines())), file=sys.stderr)
    return code
