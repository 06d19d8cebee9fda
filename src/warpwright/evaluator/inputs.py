"""Input sets and their expected results, from a secret stream of seeds, cached within a memory budget."""

import secrets
from dataclasses import dataclass
from typing import Any

import torch

from warpwright.evaluator.layout import Layout, describe, output_room
from warpwright.problems.base import Problem
from warpwright.records import Shape, shape_label

# NaN in every float format, so that a read past the end of an input shows in the output.
GUARD_FILL = 0xFF


@dataclass(frozen=True)
class InputSet:
    shape: Shape
    layout: Layout
    image: torch.Tensor  # the bytes of all regions and guard zones
    expected: Any
    bound: Any
    output_room: int


class Inputs:
    """Every method uses the device, so the caller holds it."""

    def __init__(self, problem: Problem, device: str, budget: int) -> None:
        self.problem, self._device, self._budget = problem, device, budget
        self._cached: dict[tuple[str, str, int], InputSet] = {}
        self._constants: dict[tuple[object, ...], torch.Tensor] = {}

    def get(self, shape: Shape, data: str, index: int) -> InputSet:
        """The sets that all candidates share. A runner never gets one index twice."""
        key = (shape_label(shape), data, index)
        if found := self._cached.get(key):
            return found
        made = self.fresh(shape, data)
        if (size := len(made.image) + made.output_room // 2) <= self._budget:
            self._budget -= size
            self._cached[key] = made
        return made

    def fresh(self, shape: Shape, data: str) -> InputSet:
        """A set that no candidate has seen."""
        seed = secrets.randbits(62)
        torch.manual_seed(seed)
        with torch.no_grad():
            inputs = self.problem.generate(shape, seed, self._device, data)
            layout, contents = describe(inputs, self._device)
            image = torch.full((layout.size,), GUARD_FILL, dtype=torch.uint8, device=self._device)
            for number, (region, content) in enumerate(zip(layout.regions, contents, strict=True)):
                if region.role == "constant":
                    # Like a model's weights, a constant stays the same for every shape in which it has the same form.
                    form = (number, region.size, *(view for view in layout.views if view.region == number))
                    content.copy_(self._constants.setdefault(form, content.clone()))
                image[region.bytes] = content
            expected = self.problem.reference(inputs)
            bound = self.problem.bound(layout.over(layout.storages(image)), expected, data)
        return InputSet(shape, layout, image, expected, bound, output_room(expected))
