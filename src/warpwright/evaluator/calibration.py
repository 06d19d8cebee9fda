"""Measures each benchmark shape's baseline and floor, with the runner and the timer that candidates get."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch

from warpwright.errors import MachineError
from warpwright.evaluator import floor, timing
from warpwright.evaluator.device import Device
from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.inputs import Inputs, InputSet
from warpwright.evaluator.protocol import Plan, Supply, time_shapes
from warpwright.evaluator.session import Session
from warpwright.evaluator.timing import Sample
from warpwright.evaluator.workshop import Workshop
from warpwright.problems.base import Cost
from warpwright.records import ENTRY, Shape, Source, Yardstick, shape_label

_CALLS = 7
# A baseline this slow is timed once, since it ranks nothing and every start waits for it.
_SLOW_US = 1e6
# A longer read takes time in proportion, and its buffers would crowd out a large problem's.
_MAX_READ_BYTES = 1 << 30


@dataclass(frozen=True)
class Calibration:
    yardstick: Yardstick
    least_us: float  # no honest kernel is faster
    overhead_us: float  # the part of a round trip that an honest runner does not account for
    slack_us: float  # how much more than that is still taken for noise

    def cross_checked_us(self, samples: list[Sample]) -> float:
        """The median time, plus whatever the judge's clock saw in every call and the runner did not account for."""
        return timing.typical_us(samples) + max(0.0, timing.overhead_us(samples) - self.overhead_us - self.slack_us)

    def charges(self, samples: list[Sample]) -> bool:
        """Whether a cross-check has added enough to what the runner measured to show in a score."""
        added_us = self.cross_checked_us(samples) - timing.typical_us(samples) + median(s.charged_us for s in samples)
        return added_us > timing.typical_us(samples) / 1000


class _Repeating(Supply):
    """Our own readers need no new contents."""

    def next(self, shape: Shape, data: str) -> InputSet:
        return self._inputs.get(shape, data, 0)


def calibrate(shop: Workshop, device: Device, inputs: Inputs, plan: Plan, wait: float) -> list[Calibration]:
    problem = inputs.problem
    with device.held():
        declared = [problem.cost(shape) for shape in plan.benchmarks]
        costs = [c or _whole(inputs.get(s, plan.data, 0)) for c, s in zip(declared, plan.benchmarks, strict=True)]
    bounded = [device.gpu and cost is not None and cost.binding for cost in declared]
    sizes = [min(cost.bytes, _MAX_READ_BYTES) for cost in costs]
    reads: Future[list[float]] = shop.pool.submit(_read_times, shop, device, sizes)
    try:
        with shop.session(shop.workspace(Source(files={ENTRY: ""}), proven=True), None) as session:
            session.prepare()
            session.adopt(problem.baseline)
            with device.held():
                device.wait_until_quiet(wait)
                baseline = _time_baseline(session, plan, inputs)
                baseline_us = [
                    session.counted_us(timing.typical_us(samples), shape, samples, problem)
                    for shape, samples in zip(plan.benchmarks, baseline, strict=True)
                ]
                rate = cache(device.matrix_flops_per_us)
                matrix_us = [cost.flops / rate(cost.matrix_dtype) if cost.flops else 0.0 for cost in costs]
        read_us = [us * cost.bytes / size for us, cost, size in zip(reads.result(), costs, sizes, strict=True)]
    except CandidateFailure as failure:
        raise MachineError(f"the baseline or the floor could not be measured: {failure.message}") from None
    return [
        Calibration(
            Yardstick(
                shape=shape,
                bytes=costs[i].bytes,
                flops=costs[i].flops,
                baseline_us=baseline_us[i],
                floor_us=max(read_us[i], matrix_us[i]),
            ),
            # Narrower types and sparsity can beat a library's matrix rate, but not by four times.
            least_us=max(0.6 * read_us[i], 0.25 * matrix_us[i]) if bounded[i] else 0.0,
            overhead_us=timing.overhead_us(baseline[i]),
            slack_us=timing.overhead_us(baseline[i]) + (1000 if device.gpu else 300),
        )
        for i, shape in enumerate(plan.benchmarks)
    ]


def _time_baseline(session: Session, plan: Plan, inputs: Inputs) -> list[list[Sample]]:
    def slow(index: int, samples: list[Sample]) -> bool:
        # One stall cannot do this: the call before was slow to launch too.
        return samples[0].rough_us > _SLOW_US and not session.traceable(plan.benchmarks[index])

    return time_shapes([session], plan, Supply(inputs), _CALLS, slow, thorough=False)[0]


def _whole(inputs: InputSet) -> Cost:
    outputs = [leaf for leaf in torch.utils._pytree.tree_leaves(inputs.expected) if isinstance(leaf, torch.Tensor)]
    read = sum(region.size for region in inputs.layout.regions if region.role != "writable")
    return Cost(bytes=max(16, read + sum(output.nbytes for output in outputs)))


def _read_times(shop: Workshop, device: Device, sizes: list[int]) -> list[float]:
    problem = floor.Read(sizes)
    shapes = problem.benchmarks(device.name)
    source, settings = floor.readers(device.kind)
    workspace, best = shop.workspace(source, proven=True), [float("inf")] * len(sizes)
    inputs = Inputs(problem, device.name)
    with device.held():
        small = inputs.fresh({"bytes": 4096}, "full").layout
    builds = [shop.pool.submit(shop.build, workspace, [small], knobs) for knobs in settings]
    rooms = {shape_label(shape): size + (2 << 20) for shape, size in zip(shapes, sizes, strict=True)}
    plan = Plan([], shapes, "full", ("full",), rooms)
    with shop.session(workspace, None) as session:
        session.prepare()
        for build in builds:
            build.result()
        with device.held():
            for knobs in settings:
                session.load(source, knobs)
                (samples,) = time_shapes([session], plan, _Repeating(inputs), _CALLS, thorough=False)
                best = [min(old, timing.typical_us(new)) for old, new in zip(best, samples, strict=True)]
    return best
