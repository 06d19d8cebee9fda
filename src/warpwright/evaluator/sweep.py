"""A tuner's sweep: many knob settings of one source to a process. Every call is checked, but its times never rank."""

from concurrent.futures import Future
from contextlib import suppress

from warpwright.evaluator import timing
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.judge import Disturbed, Judge
from warpwright.evaluator.processes import Workspace
from warpwright.evaluator.protocol import Supply, time_shapes
from warpwright.evaluator.session import Session
from warpwright.evaluator.workshop import Built
from warpwright.records import Knobs, Source, Trial, shape_label

_CALLS = 5


def sweep(judge: Judge, source: Source, configurations: list[Knobs]) -> list[Trial]:
    shapes, workspace = judge.plan.benchmarks, judge.shop.workspace(source)
    layouts = [judge.layouts[shape_label(shape)] for shape in shapes]
    builds = [judge.shop.pool.submit(judge.shop.build, workspace, layouts, knobs) for knobs in configurations]
    trials = [Trial(knobs=knobs, times_us=[None] * len(shapes), keys=[None] * len(shapes)) for knobs in configurations]
    messages = [getattr(build.exception(), "message", "") for build in builds]
    left = [(n, index) for n, build in enumerate(builds) for index in range(len(shapes)) if _may_run(build)]
    while left:
        with suppress(Disturbed):
            try:
                _run(judge, workspace, trials, left)
            except CandidateFailure as failure:
                number, _ = left.pop(0)
                messages[number] = failure.message
                if failure.status not in ("wrong", "invalid"):
                    left = [pair for pair in left if pair[0] != number]
    return [trial.model_copy(update={"message": message}) for trial, message in zip(trials, messages, strict=True)]


def _may_run(build: "Future[Built]") -> bool:
    try:
        build.result()
    except CandidateFailure as failure:
        failure.release()
        return False
    return True


def _run(judge: Judge, workspace: Workspace, trials: list[Trial], left: list[tuple[int, int]]) -> None:
    """Work through `left` in one runner, until a setting fails and so leaves that runner in doubt."""
    built: Future[Built] = Future()
    built.set_result(Built(stopped=""))
    with judge.turn([(workspace, built)]) as (session,):
        loaded = None
        while left:
            number, index = left[0]
            if number != loaded:
                session.load(workspace.source, trials[loaded := number].knobs)
            trials[number].times_us[index] = _time(judge, session, index)
            trials[number].keys[index] = session.key
            left.pop(0)


def _time(judge: Judge, session: Session, index: int) -> float:
    ((samples,),) = time_shapes([session], judge.plan.only(index), Supply(judge.inputs), _CALLS, thorough=False)
    return timing.typical_us(samples)
