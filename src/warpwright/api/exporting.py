"""Export: render a candidate for a venue, evaluate the file as written, and only then put it in place."""

import os
import tempfile
from pathlib import Path

from warpwright.api.evaluating import HERE, Where, start_evaluator
from warpwright.api.lookup import StorePath, best_of, candidate_of, open_boards
from warpwright.api.views import Export
from warpwright.candidates.files import read_source
from warpwright.db import Board, Candidate, Store
from warpwright.errors import NoResultError, UsageError
from warpwright.problems import BUILT_IN
from warpwright.records import PASSING, Venue, Verdict


def export(
    problem: str,
    format: str,
    output: Path | str,
    where: Where = HERE,
    *,
    id: str | None = None,
    leaderboard: str | None = None,
    gpu: str | None = None,
    force: bool = False,
    verify: bool = True,
    db: StorePath = None,
) -> Export:
    """Write the best candidate, or `id`. `leaderboard` and `gpu` replace those of the problem's venue."""
    from warpwright.candidates import formats

    writer = formats.named(format)
    with open_boards(db, problem, where.target, where.data) as (store, boards):
        candidate = best_of(store, boards) if id is None else candidate_of(store, boards, id)
        if candidate.status not in PASSING:
            raise NoResultError(f"{candidate.id} cannot be exported: its status is {candidate.status or 'pending'}")
        board = store.boards.get(candidate.board)
        venue = _venue(board, format, leaderboard, gpu)
        text = writer.render(store.candidates.source(candidate.source), venue)
        try:
            path = _destination(Path(output), writer.file_name, force)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".warpwright-") as scratch:
                draft = Path(scratch, path.name)
                draft.write_text(text, encoding="utf-8")
                checked = _evaluate(store, board, draft, where) if verify else "that was turned off"
                if isinstance(checked, Verdict) and checked.status not in PASSING:
                    cause = f"{checked.status}: {' '.join(checked.message.split())}"
                    raise NoResultError(f"{path} was not written, because {candidate.id} fails as exported: {cause}")
                draft.replace(_destination(path, writer.file_name, force))
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from error
        notes = [f"The file was not evaluated as written: {checked}."] if isinstance(checked, str) else []
        if venue is None:
            notes.append(
                f"{board.brief.name} has no {writer.title} leaderboard: name one with --leaderboard and --gpu."
            )
        elif venue.gpu:
            notes += _card_notes(store, candidate, board, writer.card(venue.gpu))
    return Export(
        id=candidate.id,
        format=format,
        path=path,
        verdict=checked if isinstance(checked, Verdict) else None,
        notes=notes,
        command=writer.submit_command(path, venue),
    )


def _venue(board: Board, format: str, leaderboard: str | None, gpu: str | None) -> Venue | None:
    own = board.brief.venue
    fields = dict(own) if own and own.name == format else {"name": format}
    fields |= {name: value for name, value in (("leaderboard", leaderboard), ("gpu", gpu)) if value}
    if gpu and "leaderboard" not in fields:
        raise UsageError(f"--gpu needs --leaderboard, because {board.brief.name} has none at that venue")
    return Venue.model_validate(fields) if "leaderboard" in fields else None


def _destination(output: Path, file_name: str, force: bool) -> Path:
    suffix = Path(file_name).suffix
    path = output / file_name if output.is_dir() or not output.suffix else output
    if path.suffix != suffix:
        raise UsageError(f"cannot export to {path}: give a folder, or a name that ends in {suffix}")
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} exists: give --force to replace it")
    return path


def _evaluate(store: Store, board: Board, draft: Path, where: Where) -> Verdict | str:
    """The file's verdict, or why it cannot have one here."""
    if not board.location or not (board.location in BUILT_IN or os.path.exists(board.location)):
        return f"the problem is no longer at {board.location}"
    target = "cpu" if board.hardware.kind == "cpu" else None
    where = where.model_copy(update={"target": target, "data": board.data})
    with start_evaluator(store, board.location, where) as evaluator:
        found = evaluator.setup.hardware
        if found.arch != board.hardware.arch:
            return f"this machine has no {board.hardware.name}"
        source = read_source(draft)
        if not evaluator.may_run(source):
            return "this machine cannot confine it, and --no-sandbox was not given"
        return evaluator.evaluate(source)


def _card_notes(store: Store, candidate: Candidate, board: Board, card: str) -> list[str]:
    for other in store.boards.find(board.brief.name, card):
        twin = store.candidates.with_source(other.id, candidate.source)
        if twin and twin.status == "ok":
            return []
    what = {"ok": "was timed on", "checked": "was only interpreted on", "compiled": "was only compiled for"}
    return [
        f"This kernel has not run on the venue's GPU ({card}): it {what[str(candidate.status)]} {board.hardware.name}."
    ]
