"""Export: render a candidate for a venue, evaluate the file as written, and only then put it in place."""

import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from warpwright.api.lookup import StorePath, best_of, candidate_of, open_boards
from warpwright.api.targets import HERE, Where, start_evaluator
from warpwright.api.views import Export
from warpwright.db import Board, Candidate, Store
from warpwright.errors import NoResultError, UsageError
from warpwright.evaluator.interface import AnyEvaluator
from warpwright.problems import BUILT_IN
from warpwright.records import PASSING, VENUE_TIMER, Source, Venue, Verdict

if TYPE_CHECKING:
    from warpwright.candidates.formats import Format
    from warpwright.candidates.order import Draft, Order

_SAME_DEFINITIONS = {"flashinfer", "sol"}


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
    warm: AnyEvaluator | None = None,
    db: StorePath = None,
) -> Export:
    """Write the best candidate, or `id`. `leaderboard` and `gpu` replace those of the problem's venue.

    If `warm` measures for the candidate's board, it evaluates the file, and no other evaluator is started.
    """
    from warpwright.candidates import formats
    from warpwright.candidates.order import Order

    writer = formats.named(format)
    with open_boards(db, problem, where.target, where.data) as (store, boards):
        candidate = best_of(store, boards) if id is None else candidate_of(store, boards, id)
        if candidate.status not in PASSING or (format == "module" and candidate.status != "ok"):
            needs = ", and a module needs one that is ok" * (candidate.status in PASSING)
            status = candidate.status or "pending"
            raise NoResultError(f"{candidate.id} cannot be exported: its status is {status}{needs}")
        board = store.boards.get(candidate.board)
        venue = _venue(board, format, leaderboard, gpu)
        location = board.location if board.location and os.path.exists(board.location) else None
        path = _destination(Path(output), writer.file_name)
        source = store.candidates.source(candidate.source)
        order = Order(candidate.id, source, board.brief, board.hardware, venue, path, location)
        draft = writer.render(order, False)
        try:
            _require_free(path, force)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".warpwright-") as scratch:
                file = Path(scratch, path.name)
                checked: Verdict | str = "that was turned off"
                if verify:
                    found = _evaluate(store, board, where, warm, writer, order, file)
                    draft, checked = found or (draft, _why_not(board))
                if isinstance(checked, Verdict) and checked.status not in PASSING:
                    cause = f"{checked.status}: {' '.join(checked.message.split())}"
                    raise NoResultError(f"{path} was not written, because {candidate.id} fails as exported: {cause}")
                file.write_text(draft.text, encoding="utf-8")
                _require_free(path, force)
                file.replace(path)
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from error
        notes = [f"The file was not evaluated as written: {checked}."] if isinstance(checked, str) else []
        notes += draft.notes + _venue_notes(store, candidate, board, writer, order)
    verdict = checked if isinstance(checked, Verdict) else None
    return Export(id=candidate.id, format=format, path=path, verdict=verdict, notes=notes, command=draft.command)


def _venue(board: Board, format: str, leaderboard: str | None, gpu: str | None) -> Venue | None:
    from warpwright.candidates import gpumode

    if format == "module":
        if leaderboard or gpu:
            raise UsageError("a module goes to no venue, so it takes neither --leaderboard nor --gpu")
        return None
    own = board.brief.venue
    fields = dict(own) if own and (own.name == format or {own.name, format} == _SAME_DEFINITIONS) else {}
    if fields and board.timer == VENUE_TIMER and board.target:
        fields["gpu"] = gpumode.offered(Venue.model_validate(fields), board.target.partition(":")[2])
    elif fields:
        listed = fields["details"].get("gpus", [])
        fields["gpu"] = next((name for name in listed if board.is_on(gpumode.card(name))), fields["gpu"])
    fields |= {name: value for name, value in (("name", format), ("leaderboard", leaderboard), ("gpu", gpu)) if value}
    if gpu and "leaderboard" not in fields:
        raise UsageError(f"--gpu needs --leaderboard, because {board.brief.name} has none at that venue")
    return Venue.model_validate(fields) if "leaderboard" in fields else None


def _destination(output: Path, file_name: str) -> Path:
    suffix = Path(file_name).suffix
    path = output / file_name if os.path.isdir(output) or not output.suffix else output
    if path.suffix != suffix:
        raise UsageError(f"cannot export to {path}: give a folder, or a name that ends in {suffix}")
    return path


def _require_free(path: Path, force: bool) -> None:
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} exists: give --force to replace it")


def _why_not(board: Board) -> str:
    if board.timer == VENUE_TIMER:
        return "it was checked by GPU MODE alone, and export submits nothing"
    return f"the problem is no longer at {board.location}"


def _evaluate(
    store: Store, board: Board, where: Where, warm: AnyEvaluator | None, writer: "Format", order: "Order", file: Path
) -> "tuple[Draft, Verdict | str] | None":
    """The draft to write, and its verdict or why it has none. None if there is no evaluator to start."""
    from warpwright.candidates.adapters import adapt
    from warpwright.candidates.files import read

    if board.timer == VENUE_TIMER or not board.location or not (board.location in BUILT_IN or order.location):
        return None
    # Another machine is used only if the user names it now, never because the store does.
    here = "cpu" if board.hardware.kind == "cpu" else None if board.hardware.present else board.hardware.name
    target = where.target if ":" in (where.target or "") else here
    place = where.model_copy(update={"target": target, "data": board.data})
    fits = warm is not None and warm.setup.board == board.id
    with nullcontext(warm) if warm and fits else start_evaluator(store, board.location, place) as judge:
        if judge.setup.hardware.arch != board.hardware.arch:
            return writer.render(order, False), f"this machine has no {board.hardware.name}"
        if judge.setup.brief.version != board.brief.version:
            return writer.render(order, False), "the problem has changed since this candidate was evaluated"
        draft = writer.render(order, True)
        while True:
            file.write_text(draft.text, encoding="utf-8")
            found = draft.probe or read(file)
            source = found if isinstance(found, Source) else adapt(found, board.brief.venue)
            if not judge.may_run(source):
                return writer.render(order, False), "this machine cannot confine it, and --no-sandbox was not given"
            verdict = judge.evaluate(source)
            if verdict.status in PASSING or draft.fallback is None:
                return draft, verdict
            draft = draft.fallback


def _venue_notes(store: Store, candidate: Candidate, board: Board, writer: "Format", order: "Order") -> list[str]:
    from warpwright.candidates import formats, gpumode

    notes = []
    if order.mentions(r"\btriton\.autotune\b"):
        notes.append("This kernel uses triton.autotune, so its configuration is not frozen: it tunes on first use.")
    if writer is formats.FORMATS["module"]:
        return notes
    if order.venue is None:
        notes.append(f"{board.brief.name} has no {writer.title} {writer.naming}.")
    gpu = (order.venue and order.venue.gpu) or writer.gpu
    card = gpumode.card(gpu) if gpu else None
    for other in store.boards.find(board.brief.name):
        twin = store.candidates.with_source(other.id, candidate.source)
        fits = other.hardware.name.startswith(card or "") if other.timer == VENUE_TIMER else other.is_on(card or "gpu")
        if fits and twin and twin.status == "ok":
            return notes
    what = {"ok": "was timed on", "checked": "was only interpreted on", "compiled": "was only compiled for"}
    place = f"the venue's GPU ({card})" if card else "a GPU"
    return [*notes, f"This kernel has not run on {place}: it {what[str(candidate.status)]} {board.hardware.name}."]
