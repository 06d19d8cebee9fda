"""A problem from one short Python file of the user's."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from warpwright.errors import UsageError
from warpwright.problems.base import Problem
from warpwright.problems.code import Modules, Script, blamed
from warpwright.problems.compare import Tolerance
from warpwright.problems.text import fenced
from warpwright.records import Ranking, Shape, digest, shape_label


class PythonFile(Problem):
    def __init__(self, path: Path, text: str) -> None:
        self.path, self._script = path, Script(str(path), text)
        self.name = path.stem
        self.version = digest(text)[:12]
        self._names = vars(Modules({"problem": self._script})["problem"])
        self._benchmarks = self._shapes("SHAPES", required=True)
        self._tests = self._shapes("TESTS", required=False)
        self.ranking = self._ranking()
        self.tolerance = Tolerance(self._number("RTOL", Tolerance.rtol), self._number("ATOL", Tolerance.atol))
        for shape in self._benchmarks + self._tests:
            self._inputs = self._function("inputs", "device", **shape)
        self._reference = self._function("reference", "data")
        self._check = self._function("check", "data", "output", "expected") if "check" in self._names else None
        self.description = self._describe(text)

    def _shapes(self, field: str, required: bool) -> list[Shape]:
        shapes = self._names.get(field, [])
        listed = isinstance(shapes, list | tuple) and all(isinstance(shape, dict) for shape in shapes)
        if not listed or (required and not shapes):
            raise UsageError(f'{self.path}: {field} must be a list of dicts, such as [{{"n": 4096}}]')
        for number, shape in enumerate(shapes):
            for key, value in shape.items():
                if not isinstance(key, str) or not isinstance(value, int | str):
                    raise UsageError(f"{self.path}: {field}[{number}][{key!r}] must be a named int, str or bool")
            if shape in shapes[:number]:
                raise UsageError(f"{self.path}: {field}[{number}] repeats an earlier shape")
        return list(shapes)

    def _ranking(self) -> Ranking:
        weights = self._names.get("SHAPE_WEIGHTS")
        if weights is None:
            return "geom"
        fits = isinstance(weights, list | tuple) and len(weights) == len(self._benchmarks)
        if not fits or not all(type(weight) in (int, float) and 0 < weight < 1e100 for weight in weights):
            raise UsageError(f"{self.path}: SHAPE_WEIGHTS must be a list with one number above 0 for each of SHAPES")
        return tuple(map(float, weights))

    def _number(self, field: str, default: float) -> float:
        value = self._names.get(field, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise UsageError(f"{self.path}: {field} must be a finite number of at least 0, not {value!r}")
        return float(value)

    def _function(self, field: str, /, *arguments: str, **keywords: object) -> Callable[..., Any]:
        function: Callable[..., Any] | None = self._names.get(field)
        call = f"{field}({', '.join([*arguments, *keywords])})"
        if not callable(function):
            raise UsageError(f"{self.path}: the function {call} is missing")
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise UsageError(f"{self.path}: {field} cannot be called as {call}: {error}") from error
        except ValueError:
            pass  # a function written in C, such as torch.relu, has no signature
        return function

    def _describe(self, text: str) -> str:
        rule = (
            "The output must have the reference's structure, shapes and dtypes, and every element must be within "
            f"{self.tolerance.atol:g} + {self.tolerance.rtol:g}·|expected|."
        )
        parts = [
            inspect.cleandoc(str(self._names["__doc__"] or "")),
            "`custom_kernel(data)` gets what `inputs` returns, and must return what `reference(data)` does.",
            "The file's `check` decides whether the output is right." if self._check else rule,
            fenced(text),
        ]
        return "\n\n".join(filter(None, parts))

    def tests(self, device: str) -> list[Shape]:
        return self._tests

    def benchmarks(self, device: str) -> list[Shape]:
        return self._benchmarks

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> Any:
        torch.manual_seed(seed)
        with blamed(f"inputs({shape_label(shape)})", self._script):
            return self._inputs(device, **shape)

    def reference(self, inputs: Any) -> Any:
        with blamed("reference", self._script), torch.no_grad():
            output = self._reference(inputs)
        if output is None:
            raise UsageError(f"{self.path}: reference returned None; it must return the output")
        return output

    def baseline(self, inputs: Any) -> Any:
        """The reference with nothing of ours around it, since this is timed."""
        return self._reference(inputs)

    def check(self, inputs: Any, output: Any, expected: Any, bound: Any) -> str | None:
        """The file's `check` passes an output by returning None, True or "". Raising fails it, as asserts do."""
        if self._check is None:
            return super().check(inputs, output, expected, bound)
        try:
            result = self._check(inputs, output, expected)
            if result is None or isinstance(result, str):
                return result or None
            return None if result else "the problem's check refused the output"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"the problem's check raised {type(error).__name__}: {error}"
