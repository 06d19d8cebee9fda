"""What the venues' problems share: they do not say which inputs are written, what a call costs, or what suits a CPU."""

import itertools
import random
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy
import torch

from warpwright.problems import sizing
from warpwright.problems.base import Cost, Problem, volume, writable
from warpwright.problems.code import Modules
from warpwright.problems.nested import tensors
from warpwright.records import Shape, shape_label


def device_of(inputs: Any) -> str:
    found = {tensor.device.type for tensor in tensors(inputs)}
    return next((device for device in ("cuda", "meta") if device in found), "cpu")


class Baseline:
    """A venue's reference that is pickled as a recipe, and built in the runner for the device that it meets there."""

    def __init__(self, build: Callable[[str], Callable[[Any], Any]]) -> None:
        self._build = build
        self._function: Callable[[Any], Any] | None = None

    def __call__(self, inputs: Any) -> Any:
        if self._function is None:
            self._function = self._build(device_of(inputs))
        return self._function(inputs)


class Imported(Problem):
    data_kinds = ("venue",)

    def __init__(
        self, tests: list[Shape], benchmarks: list[Shape], baseline: Callable[[Any], Any], code: Modules
    ) -> None:
        # Another library's kernel would be launched on the meta device's null pointers, and ruin the judge's context.
        self._sketchable = code.only_pytorch()
        self._shapes = {"cuda": (tests, benchmarks)}
        self._sketches: dict[str, sizing.Sketch] = {}
        self._written: dict[int, list[int]] = {}
        # A method would be pickled with the whole problem, weights and all.
        self.baseline = baseline  # type: ignore[method-assign, assignment]

    @abstractmethod
    def draw(self, shape: Shape, seed: int, device: str) -> Any:
        """One input set, with the global generators already seeded. `device` may be "meta"."""

    def written(self, shape: Shape, device: str) -> list[int]:
        """The positions, among the input tensors, of those that a kernel may overwrite."""
        inputs = self.draw(shape, 0, device)
        before = [(tensor, tensor._version) for tensor in tensors(inputs)]
        self.reference(inputs)
        return [index for index, (tensor, version) in enumerate(before) if tensor._version != version]

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> Any:
        torch.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        inputs = self.draw(shape, seed, device)
        found = list(tensors(inputs))
        if len(found) not in self._written:
            self._written[len(found)] = self.written(shape, device)
        for index in self._written[len(found)]:
            writable(found[index])
        return inputs

    def sketched(self, shape: Shape) -> sizing.Sketch:
        if not self._sketchable:
            return sizing.Sketch()
        if (label := shape_label(shape)) not in self._sketches:
            self._sketches[label] = sizing.sketch(lambda: self.draw(shape, 0, "meta"), self.reference)
        return self._sketches[label]

    def sketch(self, shape: Shape, data: str) -> Any:
        inputs = self.sketched(shape).inputs
        return self.draw(shape, 0, "cpu") if inputs is None else inputs

    def cost(self, shape: Shape) -> Cost | None:
        sketch = self.sketched(shape)
        return None if sketch.output is None else sketch.cost

    def outline(self, shape: Shape) -> str:
        sketch = self.sketched(shape)
        parts = [("data", sketch.inputs), ("output", sketch.output)]
        return "\n".join(sizing.outline(name, value) for name, value in parts if value is not None)

    def tests(self, device: str) -> list[Shape]:
        return self._for(device)[0]

    def benchmarks(self, device: str) -> list[Shape]:
        return self._for(device)[1]

    def _for(self, device: str) -> tuple[list[Shape], list[Shape]]:
        if device not in self._shapes:
            small = self._small()
            timed = 1 if self.ranking == "last" else 2
            self._shapes[device] = small[:-timed], small[-timed:]
        return self._shapes[device]

    def _small(self) -> list[Shape]:
        """The venue's own shapes that suit a CPU, in rising order, or else one that is made to."""
        tests, benchmarks = self._shapes["cuda"]
        shapes = sorted({shape_label(shape): shape for shape in tests or benchmarks}.values(), key=volume)
        known = sorted(itertools.takewhile(lambda s: self.sketched(s).inputs is not None, shapes), key=self.cpu_load)
        if not known:
            return shapes[:3]
        return [shape for shape in known if self.cpu_load(shape) <= 1] or [sizing.halved(known[0], self.sketched)]

    def cpu_load(self, shape: Shape) -> float:
        return sizing.load_on_cpu(self.sketched(shape).cost)
