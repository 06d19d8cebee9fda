"""From the store's rows to the verbs' results."""

import functools

from warpwright.api.views import Detail, Result, RunSummary, Shown
from warpwright.db import Candidate, Run, Store
from warpwright.records import VENUE_TIMER, aggregate


def results(store: Store, candidates: list[Candidate]) -> list[Result]:
    boards, best_of = functools.cache(store.boards.get), functools.cache(store.duels.best)
    known = {candidate.id: candidate for candidate in candidates}

    def gain(candidate: Candidate) -> float | None:
        ancestor = candidate
        while candidate.score_us and ancestor.parents:
            ancestor = known.get(ancestor.parents[0]) or store.candidates.get(ancestor.parents[0])
            if ancestor.score_us:
                return ancestor.score_us / candidate.score_us
        return None

    def result(candidate: Candidate) -> Result:
        board, best, verdict = boards(candidate.board), best_of(candidate.board), store.evaluations.of(candidate)
        shapes, ranking = verdict.shapes if verdict else [], board.brief.ranking
        measured = bool(shapes) and board.timer != VENUE_TIMER
        return Result(
            id=candidate.id,
            status=candidate.status,
            score_us=candidate.score_us,
            message=verdict.message if verdict else "not evaluated yet",
            shapes=shapes,
            baseline_us=aggregate([shape.baseline_us for shape in shapes], ranking) if measured else None,
            floor_us=aggregate([shape.floor_us for shape in shapes], ranking) if measured else None,
            best=best is not None and best.id == candidate.id,
            problem=board.brief.name,
            target=board.hardware.name,
            origin=candidate.origin,
            idea=candidate.idea,
            parents=list(candidate.parents),
            gain=gain(candidate),
            run=candidate.run,
            created_at=candidate.created_at,
        )

    return [result(candidate) for candidate in candidates]


def detail(store: Store, candidate: Candidate) -> Detail:
    board, verdict = store.boards.get(candidate.board), store.evaluations.of(candidate)
    duel, rival = store.duels.latest(candidate) or (None, None)
    run = store.runs.get(candidate.run) if candidate.run else None
    return Detail(
        **dict(results(store, [candidate])[0]),
        hardware=board.hardware,
        data=board.data,
        timer=board.timer,
        ranking=board.brief.ranking,
        baseline=board.brief.baseline,
        test_shapes=len(board.brief.tests),
        libraries=store.evaluations.libraries(candidate.evaluation) if candidate.evaluation else {},
        binaries=verdict.binaries if verdict else [],
        output=verdict.output if verdict else "",
        seconds=verdict.seconds if verdict else 0.0,
        duel=duel,
        rival=rival,
        call=store.calls.get(candidate.call) if candidate.call else None,
        spend=store.calls.spend(candidate.run, until=candidate.created_at) if candidate.run else None,
        found_s=min(candidate.created_at - run.started_at, run.elapsed_s) if run else None,
    )


def shown(store: Store, candidate: Candidate) -> Shown:
    from warpwright.agent.profile import profile

    facts, verdict = detail(store, candidate), store.evaluations.of(candidate)
    prompt, reply = store.calls.transcript(candidate.call) if candidate.call else (None, None)
    return Shown(
        **dict(facts),
        files=store.candidates.source(candidate.source).files,
        profile=profile(verdict, facts.hardware, facts.duel.counters if facts.duel else {}) if verdict else [],
        prompt=prompt,
        reply=reply,
    )


def summary(store: Store, run: Run) -> RunSummary:
    board, winner = store.boards.get(run.board), store.duels.best(run.board, run.id)
    return RunSummary(
        id=run.id,
        problem=board.brief.name,
        target=board.hardware.name,
        started_at=run.started_at,
        elapsed_s=run.elapsed_s,
        running=run.running,
        ending=run.ending,
        settings=run.settings,
        budget=run.budget,
        spend=store.calls.spend(run.id),
        best=winner.id if winner else None,
        score_us=winner.score_us if winner else None,
    )
