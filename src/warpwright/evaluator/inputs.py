"""Input sets and their expected results, from a secret stream of seeds, cached within a memory budget."""

import itertools
import secrets
from dataclasses import dataclass, replace
from typing import Any

import torch

from warpwright.evaluator import memory
from warpwright.evaluator.layout import Layout, describe, output_room
from warpwright.problems.base import Problem
from warpwright.problems.nested import leaves, mapped, tensors
from warpwright.records import Shape, shape_label

# NaN in every float format, so that a read past the end of an input shows in the output.
GUARD_FILL = 0xFF
# A set this large is made with as few copies as can be.
_LARGE_BYTES = 1 << 30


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

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem, self._device, self._allowance = problem, device, memory.Allowance(device)
        self._stateful = False  # whether a call changes its inputs' Python objects, such as a cache's length
        self._turns = itertools.count(1)
        self._samples: dict[str, Any] = {}
        self._cached: dict[tuple[str, str, int], InputSet] = {}
        self._constants: dict[tuple[object, ...], torch.Tensor] = {}

    def get(self, shape: Shape, data: str, index: int) -> InputSet:
        """The sets that all candidates share. A runner never gets one index twice."""
        key = (shape_label(shape), data, index)
        if found := self._cached.get(key):
            return found
        made = self.fresh(shape, data)
        if self._allowance.grant(len(made.image) + _size(made.expected)):
            self._cached[key] = made
        return made

    def shed(self) -> bool:
        """Give up the cache for good, once memory has run out. False if it held nothing."""
        held, self._cached = self._cached, {}
        self._allowance.revoke()
        return bool(held)

    def fresh(self, shape: Shape, data: str) -> InputSet:
        """A set that no candidate has seen."""
        seed = secrets.randbits(62)
        torch.manual_seed(seed)
        with torch.no_grad():
            inputs = self.problem.generate(shape, seed, self._device, data)
            layout, image = self._pack(inputs)
            if len(image) > _LARGE_BYTES:
                inputs = None  # the reference may need the room, so it reads the image
                inputs = layout.over(_protected(layout, image))
            before = self._state(inputs)
            expected = self._expected(shape, inputs)
            self._stateful |= self._state(inputs) != before
            if self._stateful:
                layout = replace(layout, turn=next(self._turns))
            del inputs
            bound = self.problem.bound(layout.over(layout.storages(image)), expected, data)
        return InputSet(shape, layout, image, expected, bound, output_room(expected))

    def _pack(self, inputs: Any) -> tuple[Layout, torch.Tensor]:
        layout, contents = describe(inputs, self._device)
        image = torch.full((layout.size,), GUARD_FILL, dtype=torch.uint8, device=self._device)
        for number, (region, content) in enumerate(zip(layout.regions, contents, strict=True)):
            if region.role == "constant":
                # Like a model's weights, a constant stays the same for every shape in which it has the same form.
                form = (number, region.size, *(view for view in layout.views if view.region == number))
                if (kept := self._constants.setdefault(form, content)).data_ptr() != content.data_ptr():
                    content.copy_(kept)
            image[region.bytes] = content
        return layout, image

    def _state(self, inputs: Any) -> bytes:
        """The inputs' modules and other objects, without their tensors."""
        objects = [leaf for leaf in leaves(inputs) if not isinstance(leaf, torch.Tensor | int | float | str | None)]
        return describe(objects, self._device)[0].skeleton if objects else b""

    def _expected(self, shape: Shape, inputs: Any) -> Any:
        """A check that does not read it gets one sample for each shape, which only tells the output's size."""
        if self.problem.needs_expected:
            return self.problem.reference(inputs)
        if (label := shape_label(shape)) not in self._samples:
            self._samples[label] = mapped(_hollow, self.problem.reference(inputs))
        return self._samples[label]


def _protected(layout: Layout, image: torch.Tensor) -> list[torch.UntypedStorage]:
    """The image's regions, with copies of those that the reference may overwrite."""
    pairs = zip(layout.regions, layout.storages(image), strict=True)
    return [storage.clone() if region.role == "writable" else storage for region, storage in pairs]


def _hollow(leaf: Any) -> Any:
    return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf


def _size(output: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors(output) if not tensor.is_meta)
