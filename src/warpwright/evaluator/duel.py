"""The second run that a candidate must win to become the best."""

from contextlib import closing

from warpwright.evaluator import timing
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.inspection import Inspection
from warpwright.evaluator.judge import Judge, failed
from warpwright.evaluator.processes import Workspace
from warpwright.evaluator.protocol import Supply, check_tests
from warpwright.records import Duel, Source

_CALLS = 15
# One kernel's score differs this much between processes, however many calls are made in each.
_PROCESS_NOISE = {"cuda": 0.0125, "cpu": 0.05}


def duel(judge: Judge, challenger: Source, best: Source | None, inspect: bool) -> Duel:
    ours = judge.shop.kept(challenger)
    theirs = judge.shop.kept(best) if best else None
    with closing(Inspection(judge.shop.server, judge.device, ours, judge.inputs, judge.plan, inspect)) as inspection:
        try:
            result = _against(judge, ours, theirs)
        except CandidateFailure as failure:
            return Duel(verdict=failed(failure), won=False)
        if not result.won:
            if theirs:
                judge.shop.keep(theirs)
            return result
        try:
            sanitizer = inspection.sanitize()
        except CandidateFailure as failure:
            return result.model_copy(update={"verdict": failed(failure), "won": False, "sanitizer": "faulty"})
        judge.shop.keep(ours)
        slowest = max(result.verdict.shapes, key=lambda shape: shape.time_us / shape.floor_us)
        return result.model_copy(update={"sanitizer": sanitizer, "counters": inspection.counters(slowest.shape)})


def _against(judge: Judge, ours: Workspace, theirs: Workspace | None) -> Duel:
    try:
        return judge.undisturbed(lambda: _alternate(judge, [ours, theirs] if theirs else [ours]))
    except CandidateFailure as failure:
        if theirs is None or failure.workspace is not theirs or theirs is ours:
            raise
    # The challenger could have caused that, by taking the device's memory for one. So the best is tried alone.
    try:
        alone = judge.undisturbed(lambda: _alternate(judge, [theirs]))
    except CandidateFailure as failure:
        return _against(judge, ours, None).model_copy(update={"best_verdict": failed(failure)})
    return _decide(judge, _against(judge, ours, None), alone.verdict.score_us, 0.0)


def _alternate(judge: Judge, workspaces: list[Workspace]) -> Duel:
    with judge.turn([(workspace, judge.build(workspace)) for workspace in workspaces]) as sessions:
        supply = Supply(judge.inputs, fresh=True)
        check_tests(sessions[0], judge.plan, supply)
        samples = judge.timed(sessions, supply, _CALLS)
        verdicts = [judge.verdict(session, own) for session, own in zip(sessions, samples, strict=True)]
    alone = Duel(verdict=verdicts[0], won=True)
    if len(verdicts) == 1:
        return alone
    return _decide(judge, alone, verdicts[1].score_us, timing.gain_noise(samples[0], samples[1], judge.problem.ranking))


def _decide(judge: Judge, result: Duel, best_us: float | None, deviation: float) -> Duel:
    assert best_us and result.verdict.score_us
    noise = max(_PROCESS_NOISE[judge.device.name], 3 * deviation)
    won = result.verdict.score_us < best_us * (1 - noise)
    return result.model_copy(update={"won": won, "best_us": best_us, "noise": noise})
