"""Writing the report's file, once or for as long as a search runs."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

import jinja2
from pydantic_core import to_json

from warpwright.api.history import histories
from warpwright.api.lookup import StorePath
from warpwright.errors import UsageError
from warpwright.records import Record
from warpwright.report import payload

NAME = "report.html"
LEAST_PAUSE_SECONDS = 2.0
IDLE_SHARE = 10  # a follower rests this many times as long as it worked, to leave the cores to the search
PAGE_SECONDS = 60.0  # a follower rewrites the page itself only this often, as most of it never changes

_MARK = b"<!-- Warpwright report -->"
_SCRIPTS = ("text.js", "charts.js", "tree.js", "detail.js", "app.js")


class Report(Record):
    path: Path
    candidates: int
    bytes: int
    running: bool  # whether a search was still writing to one of its boards


def write(
    output: Path | str = NAME,
    problem: str | None = None,
    target: str | None = None,
    *,
    data: str | None = None,
    force: bool = False,
    db: StorePath = None,
) -> Report:
    """Report on the store, or on one problem. Without `force`, only an earlier report is replaced."""
    return _write(_destination(Path(output), force), problem, target, data, db)


def follow(
    output: Path | str = NAME,
    problem: str | None = None,
    target: str | None = None,
    *,
    data: str | None = None,
    force: bool = False,
    db: StorePath = None,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[Report]:
    """As `write`, again and again until no search runs. An open page takes the news from a file beside it."""
    path = _destination(Path(output), force)
    feed = path.with_name(f"{path.name}.live.js")
    due = 0.0
    try:
        while True:
            started = time.monotonic()
            report = _write(path, problem, target, data, db, feed, feed_only=started < due and path.exists())
            if started >= due:
                due = started + PAGE_SECONDS
            worked = time.monotonic() - started
            yield report
            if not report.running:
                return
            sleep(max(LEAST_PAUSE_SECONDS, IDLE_SHARE * worked))
    finally:
        feed.unlink(missing_ok=True)


def _destination(output: Path, force: bool) -> Path:
    path = output / NAME if os.path.isdir(output) or not output.suffix else output
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"cannot write the report to {path}: give a folder, or a name that ends in .html")
    if os.path.lexists(path) and not force and not _is_report(path):
        raise UsageError(f"{path} exists and is not a report: give --force to replace it")
    return path


def _is_report(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        head = file.read(100)
    return not head or _MARK in head


def _write(
    path: Path,
    problem: str | None,
    target: str | None,
    data: str | None,
    db: StorePath,
    feed: Path | None = None,
    *,
    feed_only: bool = False,
) -> Report:
    started = time.time()
    found = histories(problem, target, data=data, db=db)
    running = any(run.running for history in found for run in history.runs)
    processes = 1 if running else len(os.sched_getaffinity(0))  # a search may be timing kernels on the other cores
    boards = [payload.board(history, processes) for history in found]
    live = feed if running else None
    pause = max(LEAST_PAUSE_SECONDS, IDLE_SHARE * (time.time() - started) / 2)
    state = {"written_at": started, "boards": boards, "feed": live and live.name, "pause": pause}
    # With no `<` in it, no text can end the script element or begin a comment.
    text = to_json(state).replace(b"<", rb"\u003c").decode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if live:
            _replace(live, f"receive({text})")
        if not (live and feed_only):
            _replace(path, _html(text))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    candidates = sum(len(history.steps) for history in found)
    return Report(path=path, candidates=candidates, bytes=path.stat().st_size, running=running)


def _html(state: str) -> str:
    def asset(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

    template: jinja2.Template = jinja2.Template(asset("page.html"), undefined=jinja2.StrictUndefined)
    return template.render(
        nonce=secrets.token_hex(16),
        style=asset("style.css"),
        plotly=resources.files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"),
        script="\n".join(map(asset, _SCRIPTS)),
        state=state,
    )


def _replace(path: Path, text: str) -> None:
    """A browser that loads the file meanwhile gets the old one or the new one, whole."""
    draft = path.with_name(f".warpwright-{secrets.token_hex(8)}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
