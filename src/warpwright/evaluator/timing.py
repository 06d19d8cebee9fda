"""From a runner's readings to times that have been cross-checked, and from those to a decision."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median, quantiles, stdev
from typing import Any, NamedTuple

from warpwright.evaluator.failure import CandidateFailure
from warpwright.records import Launch, Ranking, aggregate

# How far the marks around a call may be apart beyond its span before the rest is charged to it. After a host sync the
# device idles while Python returns, so more is allowed.
_GAP_US, _GAP_AFTER_SYNC_US = 15.0, 400.0
_MAX_LAUNCHES = 12
_COPIES = ("Memcpy DtoD", "__amd_rocclr_copyBuffer")


class Activity(NamedTuple):
    name: str
    stream: int
    start_us: float
    duration_us: float
    resources: dict[str, Any]

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us

    @property
    def is_mark(self) -> bool:
        return "spin_kernel" in self.name


@dataclass
class Sample:
    """One timed call."""

    wall_us: float  # the round trip on the judge's clock
    launch_us: float
    ahead: bool  # whether the host had finished launching before the device began
    rough_us: float  # by events, and known at once: good enough to give up on a shape. 0 on the CPU
    time_us: float  # until `attribute` has run, the host's time
    visit_us: float  # how much of the round trip the runner accounts for
    activities: list[Activity] = field(default_factory=list)
    charged_us: float = 0.0  # how much of `time_us` is idle time between the marks


def attribute(trace: list[Activity], samples: list[Sample]) -> None:
    """Give each call its span on the device, and refuse any activity that belongs to no call."""
    trace = sorted(trace, key=lambda activity: activity.start_us)
    stream = next((activity.stream for activity in trace if activity.is_mark), None)
    ours = [activity for activity in trace if activity.stream == stream]
    theirs = [activity for activity in trace if activity.stream != stream]
    marks = [index for index, activity in enumerate(ours) if activity.is_mark][1:]
    flushes = {index - 1 for index in marks[::3]}
    extra = [a for i, a in enumerate(ours) if not (a.is_mark or i in flushes or a.name.startswith(_COPIES))]
    if len(marks) != 3 * len(samples) or extra or not all("reduce_kernel" in ours[i].name for i in flushes):
        raise CandidateFailure("invalid", "the profiler's record of the timed calls was tampered with")
    position = 0
    for sample, first in zip(samples, marks[::3], strict=True):
        flush, spin, done, idle = ours[first - 1 : first + 3]
        while position < len(theirs) and theirs[position].start_us < idle.start_us:
            if theirs[position].start_us < flush.end_us:
                raise _outside(theirs[position])
            sample.activities.append(theirs[position])
            position += 1
        span = 0.0
        if sample.activities:
            last = max(sample.activities, key=lambda activity: activity.end_us)
            if last.end_us > done.start_us + 1:
                raise CandidateFailure(
                    "invalid",
                    f"{last.name[:100]} was still running when the caller's stream was done: "
                    "work on another stream must be joined before custom_kernel returns",
                )
            span = last.end_us - sample.activities[0].start_us
        allowed = _GAP_US if sample.ahead else _GAP_AFTER_SYNC_US
        sample.time_us = max(span, done.start_us - spin.end_us - allowed, 0.01)
        sample.charged_us = sample.time_us - span
        sample.visit_us = idle.end_us - flush.start_us
    if position < len(theirs):
        raise _outside(theirs[position])


def _outside(activity: Activity) -> CandidateFailure:
    return CandidateFailure("invalid", f"{activity.name[:100]} ran on the device outside a call")


def overhead_us(samples: list[Sample]) -> float:
    """The part of a round trip that the runner does not account for. Noise only adds to it."""
    return min(sample.wall_us - sample.visit_us for sample in samples)


def typical_us(samples: list[Sample]) -> float:
    return median(sample.time_us for sample in samples)


def with_launch_us(time_us: float, launch_us: float, samples: list[Sample]) -> float:
    """The time of a call on an idle device, for venues that count launching."""
    # `launch_us` comes from unchecked repeats. The checked calls are slower to launch, but never by this much.
    if unhindered := [sample.launch_us for sample in samples if sample.ahead]:
        return time_us + max(launch_us, min(unhindered) / 8)
    return max(time_us, launch_us)  # it waits for the device, so its launch time already holds its span


def spread_us(samples: list[Sample]) -> float:
    low, _, high = quantiles([sample.time_us for sample in samples], n=4, method="inclusive")
    return high - low


def launches(samples: list[Sample]) -> list[Launch]:
    """A call's kernels and copies, longest first."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(samples))
    last: dict[str, list[Activity]] = defaultdict(list)
    for number, sample in enumerate(samples):
        for activity in sample.activities:
            times[activity.name][number] += activity.duration_us
    for activity in samples[-1].activities:
        last[activity.name].append(activity)
    try:
        found = [
            Launch(name=name[:200], time_us=median(times[name]) / len(group), count=len(group), **group[0].resources)
            for name, group in last.items()
        ]
    except (ValueError, TypeError):
        raise CandidateFailure("invalid", "the profiler's record of the timed calls was tampered with") from None
    return sorted(found, key=lambda launch: -launch.time_us * launch.count)[:_MAX_LAUNCHES]


def gain_noise(challenger: list[list[Sample]], best: list[list[Sample]], ranking: Ranking) -> float:
    """The standard deviation of the ratio of two scores, by resampling the pairs of calls on each shape."""
    generator, ratios = random.Random(0), []
    for _ in range(200):
        picks = [generator.choices(range(len(samples)), k=len(samples)) for samples in challenger]
        ours, theirs = (
            aggregate(
                [median(shape[i].time_us for i in pick) for shape, pick in zip(side, picks, strict=True)], ranking
            )
            for side in (challenger, best)
        )
        ratios.append(ours / theirs)
    return stdev(ratios)
