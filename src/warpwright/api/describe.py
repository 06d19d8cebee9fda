"""From the store's rows to the verbs' results."""

import functools

from warpwright.api.views import Detail, Result
from warpwright.db import Candidate, Store
from warpwright.records import aggregate


def results(store: Store, candidates: list[Candidate]) -> list[Result]:
    boards, best_of = functools.cache(store.boards.get), functools.cache(store.duels.best)
    known = {candidate.id: candidate for candidate in candidates}

    def result(candidate: Candidate) -> Result:
        board, best, verdict = boards(candidate.board), best_of(candidate.board), store.evaluations.of(candidate)
        shapes, ranking = verdict.shapes if verdict else [], board.brief.ranking
        parent = next((known.get(id) or store.candidates.get(id) for id in candidate.parents), None)
        return Result(
            id=candidate.id,
            status=candidate.status,
            score_us=candidate.score_us,
            message=verdict.message if verdict else "not evaluated yet",
            shapes=shapes,
            baseline_us=aggregate([shape.baseline_us for shape in shapes], ranking) if shapes else None,
            floor_us=aggregate([shape.floor_us for shape in shapes], ranking) if shapes else None,
            best=best is not None and best.id == candidate.id,
            problem=board.brief.name,
            target=board.hardware.name,
            origin=candidate.origin,
            idea=candidate.idea,
            parents=list(candidate.parents),
            gain=parent.score_us / candidate.score_us if parent and parent.score_us and candidate.score_us else None,
            run=candidate.run,
            created_at=candidate.created_at,
        )

    return [result(candidate) for candidate in candidates]


def detail(store: Store, candidate: Candidate) -> Detail:
    board, verdict = store.boards.get(candidate.board), store.evaluations.of(candidate)
    duel, rival = store.duels.latest(candidate) or (None, None)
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
    )
