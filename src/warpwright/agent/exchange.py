"""`ask` and `tell`: the search's loop, with files in place of a model server."""

import os
import re
import time
from pathlib import Path
from typing import Any

from warpwright.agent.bench import Bench
from warpwright.agent.lab import Lab, Open, recording_the_end, run_settings
from warpwright.agent.prompt import languages
from warpwright.agent.session import Session, starts
from warpwright.agent.settings import Event, Notify, Outcome, Steering
from warpwright.candidates.edits import MAX_REPLY_CHARS
from warpwright.db import Board, Call, Run, Store
from warpwright.errors import UsageError
from warpwright.problems import BUILT_IN

_MODE = "ask"
_REPLY_NAME = re.compile(r"\d+-([0-9a-f]+)\.reply\.md")


def ask(
    store: Store,
    open_evaluator: Open,
    problem: str,
    target: str | None,
    data: str | None,
    folder: Path,
    count: int,
    steering: Steering,
    notify: Notify,
    *,
    fresh: bool = False,
) -> Outcome:
    """Write the next prompts. The evaluator starts only for a starting kernel that the store has no verdict on."""
    _make(folder)
    board = _known_board(store, problem, target, data)
    if board and (session := _from_store(store, board, steering, fresh, notify)):
        with recording_the_end(session):
            return _write_prompts(session, folder, count, "")
    with open_evaluator(problem, target, data) as evaluator:
        bench = Bench(store, evaluator)
        last, steering = _continued(store, bench.board, steering, fresh)
        session = Session(store, _save(store, bench.board, last, run_settings(bench, _MODE, steering)), notify)
        with recording_the_end(session):
            lab = Lab(session, bench)
            lab.catch_up()
            lab.drain()
            return _write_prompts(session, folder, count, "")


def tell(
    store: Store, open_evaluator: Open, folder: Path, notify: Notify, *, then_ask: int = 0, tune_seconds: float = 60
) -> Outcome:
    """Store the folder's new replies, evaluate them all at once, then tune and compose."""
    if not os.path.isdir(folder):
        raise UsageError(f"there is no folder {folder}: run `warpwright ask` first, or give --dir")
    replies = [(_call_for(store, path), _read(path)) for path in sorted(folder.glob("*.reply.md"))]
    for call, text in replies:
        if text.strip() and text != store.calls.transcript(call.id)[1]:
            if call.outcome in ("pending", "unusable"):
                store.calls.reply(call.id, text)
            else:
                notify(Event(kind="note", text=f"Reply {call.id} has changed since it was told, and is left out."))
    runs = sorted({call.run for call, _ in replies})
    runs = [run for run in runs if store.calls.of_run(run, "replied") or store.candidates.unevaluated(run)]
    if not runs:
        raise UsageError(f"{folder} has no new reply: save the answer to NAME.prompt.md as NAME.reply.md beside it")
    outcomes = [
        _tell_run(
            store, open_evaluator, store.runs.get(run), folder, notify, then_ask * (run == runs[-1]), tune_seconds
        )
        for run in runs
    ]
    return outcomes[-1]


def _tell_run(
    store: Store, open_evaluator: Open, run: Run, folder: Path, notify: Notify, then_ask: int, tune_seconds: float
) -> Outcome:
    board = store.boards.get(run.board)
    with open_evaluator(board.location or board.brief.name, board.target, board.data) as evaluator:
        if (setup := evaluator.setup).board != board.id:
            same = setup.brief.version == board.brief.version
            cause = f"this machine has {setup.hardware.name}" if same else "the problem has changed since"
            raise UsageError(f"these prompts were for {board.brief.name} on {board.hardware.name}, and {cause}")
        told = len(store.calls.of_run(run.id, "replied"))
        session = Session(store, run, notify)
        with recording_the_end(session):
            lab = Lab(session, Bench(store, evaluator))
            lab.catch_up()
            lab.drain()
            deadline = time.monotonic() + tune_seconds
            while tune_seconds > 0:
                lab.polish(deadline)
                if not lab.jobs:
                    break
                lab.wait()
            message = f"Took {told} {'reply' if told == 1 else 'replies'}."
            return (
                _write_prompts(session, folder, then_ask, f"{message} ")
                if then_ask
                else session.outcome("told", message)
            )


def _known_board(store: Store, problem: str, target: str | None, data: str | None) -> Board | None:
    """Among the boards of the problem's latest version, the one last asked about, or else the one last used."""
    boards = store.boards.find(problem if problem in BUILT_IN else str(Path(problem).resolve()), target, data)
    boards = [board for board in boards if board.brief.version == boards[0].brief.version]
    return max(boards, key=lambda board: max((run.id for run in _runs(store, board.id)), default=0), default=None)


def _runs(store: Store, board: str) -> list[Run]:
    return [run for run in store.runs.all(board) if run.settings.get("mode") == _MODE]


def _continued(store: Store, board: str, steering: Steering, fresh: bool) -> tuple[Run | None, Steering]:
    """The run to go on with, whose steering stands unless it is given again."""
    runs = [] if fresh else _runs(store, board)
    # A run that has built on other kernels cannot become one from the starter alone.
    if not runs or (steering.starter_only and not runs[-1].settings["steering"]["starter_only"]):
        return None, steering
    return runs[-1], Steering.model_validate(runs[-1].settings["steering"] | steering.model_dump(exclude_defaults=True))


def _save(store: Store, board: str, last: Run | None, settings: dict[str, Any]) -> Run:
    return store.runs.resume(last.id, settings, {}) if last else store.runs.start(board, settings, {})


def _from_store(store: Store, board: Board, steering: Steering, fresh: bool, notify: Notify) -> Session | None:
    """A session that needs no evaluator, if the store has a verdict on every start."""
    last, steering = _continued(store, board.id, steering, fresh)
    languages(steering, board.hardware)
    wanted = starts(board, steering)
    twins = [store.candidates.with_source(board.id, start.source.hash) for start in wanted]
    verdicts = [twin and twin.evaluation for twin in twins]
    # A shipped kernel that is newer than the store can wait for the next `tell`, as long as there is another start.
    missing = [start for start, verdict in zip(wanted, verdicts, strict=True) if verdict is None]
    if any(start.origin == "user" for start in missing) or not (last or any(verdicts)):
        return None
    if wanted and not any(verdicts) and not (last and store.calls.of_run(last.id)):
        return None
    settings = {
        "mode": _MODE,
        "steering": steering.model_dump(),
        "yardsticks": last.settings["yardsticks"] if last else [],
    }
    session = Session(store, _save(store, board.id, last, settings), notify)
    for start, verdict in zip(wanted, verdicts, strict=True):
        if verdict and (candidate := session.enrol(start)).evaluation is None:
            store.evaluations.assign(candidate, verdict)
            session.judged(store.candidates.get(candidate.id))
    return session


def _write_prompts(session: Session, folder: Path, count: int, preface: str) -> Outcome:
    first, paths = len(session.store.calls.of_run(session.run)) + 1, []
    for number in range(first, first + count):
        proposal, prompt = session.draft()
        call = session.reserve(proposal, prompt)
        paths.append(path := folder / f"{number:03}-{call.id}.prompt.md")
        try:
            path.write_text(prompt, encoding="utf-8")
        except OSError as error:
            session.store.calls.settle(call.id, "refused", "its prompt could not be written")
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
    message = (
        f"{preface}Wrote {count} {'prompt' if count == 1 else 'prompts'} to {folder}. "
        "Save the answer to NAME.prompt.md as NAME.reply.md, then run `warpwright tell`."
    )
    return session.outcome("told" if preface else "asked", message).model_copy(update={"prompts": paths})


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create the folder {folder}: {error.strerror}") from None


def _call_for(store: Store, path: Path) -> Call:
    name = _REPLY_NAME.fullmatch(path.name)
    call = store.calls.get(name[1]) if name else None
    if call is None or call.model is not None:
        raise UsageError(f"{path} answers no prompt in {store.path}: name it as its prompt, with .reply.md at the end")
    return call


def _read(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > MAX_REPLY_CHARS:
            raise UsageError(f"{path}: a reply is a text file of at most {MAX_REPLY_CHARS:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: cannot be read as UTF-8 text: {error}") from None
