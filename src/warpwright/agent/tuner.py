"""Find the best knob values for each shape, many configurations to a process."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from warpwright.agent import knobs
from warpwright.records import Hardware, Knobs, Source, Trial

Sweep = Callable[[Source, Sequence[Knobs]], list[Trial]]

LEAST_GAIN = 0.01  # a sweep's times are noisy, so a smaller gain changes nothing


@dataclass(frozen=True)
class Effort:
    configurations: int
    batch: int
    seconds: float


def effort_for(hardware: Hardware) -> Effort:
    """What one candidate's tuning may use. On a CPU, compiling and timing share the same cores."""
    if hardware.kind == "cpu":
        return Effort(min(48, max(12, 4 * hardware.cores)), min(16, max(4, hardware.cores)), 20.0)
    return Effort(64, 16, 60.0)


@dataclass(frozen=True)
class Tuning:
    source: Source | None  # None: nothing beat the source as it stands
    summary: str
    trials: list[Trial]


def tune(source: Source, sweep: Sweep, effort: Effort, deadline: float = math.inf) -> Tuning:
    """Sweep until the space, the effort or the time (on `time.monotonic`) runs out."""
    space, deadline = knobs.space(source), min(deadline, time.monotonic() + effort.seconds)
    exhaustive = knobs.size(space) <= effort.configurations
    queue = _seeds(space, knobs.tuned(source), exhaustive)[: effort.configurations if exhaustive else effort.batch * 2]
    trials: list[Trial] = []
    while queue and len(trials) <= effort.configurations:
        started = time.monotonic()
        batch, queue = queue[: effort.batch], queue[effort.batch :]
        trials += sweep(source, batch if trials else [{}, *batch])  # no overrides: the source as it stands
        now = time.monotonic()
        if now + (now - started) > deadline:
            break
        if not queue and not exhaustive and len(trials) <= effort.configurations:
            queue = _suggest(space, trials, min(effort.batch, effort.configurations + 1 - len(trials)))
    winners = _winners(trials)
    failed = [trial for trial in trials[1:] if None in trial.times_us]
    summary = f"{len(trials) - 1} of {knobs.size(space)} configurations tried"
    if failed:
        summary += f", {len(failed)} failed"
    return Tuning(knobs.with_tuned(source, knobs.tuned(source) | winners) if winners else None, summary, trials)


def _seeds(space: knobs.Space, tuned: knobs.Tuned, exhaustive: bool) -> list[Knobs]:
    """What the author expects to be good: earlier winners, then the defaults with the fewest and earliest changes."""
    default = {name: values[0] for name, values in space.items()}
    known = [default | {n: v for n, v in row.items() if v in space.get(n, ())} for row in tuned.values()]
    ranges = [range(len(values)) for values in space.values()]
    if exhaustive:
        picks = list(itertools.product(*ranges))
    else:
        picks = [tuple(i * (n == at) for n in range(len(space))) for at, values in enumerate(ranges) for i in values]
    picks.sort(key=lambda pick: (sum(map(bool, pick)), sum(pick)))
    near = [{name: space[name][i] for name, i in zip(space, pick, strict=True)} for pick in picks]
    return list({tuple(config.values()): config for config in known + near}.values())


def _groups(trials: list[Trial]) -> dict[Hashable, list[int]]:
    """The benchmark shapes that share each key. A shape whose key cannot be written down is left alone."""
    groups: dict[Hashable, list[int]] = {}
    for index, texts in enumerate(zip(*(trial.keys for trial in trials), strict=True)):
        if boxed := next(filter(None, map(knobs.parse_key, texts)), None):
            groups.setdefault(boxed[0], []).append(index)
    return groups


def _loss(trial: Trial, shapes: list[int]) -> float:
    """The mean log time; infinite if any of the shapes failed."""
    return sum(math.log(trial.times_us[index] or math.inf) for index in shapes) / len(shapes)


def _winners(trials: list[Trial]) -> knobs.Tuned:
    winners = {}
    for key, shapes in _groups(trials).items():
        best = min(trials, key=lambda trial: _loss(trial, shapes))
        if _loss(best, shapes) < _loss(trials[0], shapes) - LEAST_GAIN:
            winners[key] = best.knobs
    return winners


def _suggest(space: knobs.Space, trials: list[Trial], count: int) -> list[Knobs]:
    """New configurations from one Optuna study per key. Every study learns from every trial."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Numbers are ordered, so that the sampler can tell that 8 lies between 4 and 16.
    axes = {n: values if any(isinstance(v, str) for v in values) else sorted(values) for n, values in space.items()}
    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.CategoricalDistribution(range(len(values)))
        if any(isinstance(value, str) for value in values)
        else optuna.distributions.IntDistribution(0, len(values) - 1)
        for name, values in axes.items()
    }
    tried = [({name: axes[name].index(trial.knobs[name]) for name in axes}, trial) for trial in trials[1:]]
    groups = list(_groups(trials).values())
    studies = []
    for turn in range(min(count, len(groups))):
        shapes = groups[(len(trials) + turn) % len(groups)]
        sampler = optuna.samplers.TPESampler(seed=len(trials) + turn, n_startup_trials=4, constant_liar=True)
        studies.append(study := optuna.create_study(sampler=sampler))
        for params, trial in tried:
            value = min(_loss(trial, shapes), 100.0)
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
    seen = {tuple(params.values()) for params, _ in tried}
    found: list[Knobs] = []
    for study in itertools.islice(itertools.cycle(studies), 8 * count):
        params = study.ask(distributions).params
        if (pick := tuple(params[name] for name in axes)) not in seen:
            seen.add(pick)
            found.append({name: axes[name][params[name]] for name in axes})
            if len(found) == count:
                break
    return found
