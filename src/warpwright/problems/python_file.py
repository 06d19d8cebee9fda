"""A problem from one short Python file of the user's."""

import contextlib
import inspect
import math
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from warpwright.errors import UsageError
from warpwright.problems.base import Problem
from warpwright.problems.compare import Tolerance
from warpwright.records import Shape, digest, shape_label

MAX_BYTES = 1 << 20


def _read(path: Path) -> str:
    if path.suffix != ".py" or not path.is_file():
        raise UsageError(f"{path}: a problem is a built-in name or a .py file")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path}: a problem file may be at most 1 MiB")
        return path.read_text(encoding="utf-8-sig").rstrip() + "\n"
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: cannot be read as UTF-8 text: {error}") from error


class PythonFile(Problem):
    def __init__(self, path: Path) -> None:
        self.path = path
        text = _read(path)
        self.name = path.stem
        self.version = digest(text)[:12]
        self._names = self._execute(text)
        self._benchmarks = self._shapes("SHAPES", required=True)
        self._tests = self._shapes("TESTS", required=False)
        self.tolerance = Tolerance(self._number("RTOL", Tolerance.rtol), self._number("ATOL", Tolerance.atol))
        for shape in self._benchmarks + self._tests:
            self._inputs = self._function("inputs", "device", **shape)
        self._reference = self._function("reference", "data")
        self._check = self._function("check", "data", "output", "expected") if "check" in self._names else None
        self.description = self._describe(text)

    @contextlib.contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        """Turn an exception in the user's code into one line that points into their file."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
            line = lines[-1] if lines else getattr(error, "lineno", None)
            cause = str(error.msg if isinstance(error, SyntaxError) else error).strip().partition("\n")[0]
            where = f"{self.path}:{line}" if line else self.path
            raise UsageError(f"{where}: {what} raised {type(error).__name__}: {cause}") from error

    def _execute(self, text: str) -> dict[str, Any]:
        # Dataclasses look their module up while they are defined. Afterwards it must not be importable, so that
        # cloudpickle sends its classes by value to a process that cannot read the file.
        module = types.ModuleType(f"warpwright_problem_{self.version}")
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module
        try:
            with self._blamed("loading it"):
                exec(compile(text, str(self.path), "exec"), vars(module))
        finally:
            del sys.modules[module.__name__]
        return vars(module)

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
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
        rule = (
            "The output must have the reference's structure, shapes and dtypes, and every element must be within "
            f"{self.tolerance.atol:g} + {self.tolerance.rtol:g}·|expected|."
        )
        parts = [
            inspect.cleandoc(str(self._names["__doc__"] or "")),
            "`custom_kernel(data)` gets what `inputs` returns, and must return what `reference(data)` does.",
            "The file's `check` decides whether the output is right." if self._check else rule,
            f"{fence}python\n{text}{fence}",
        ]
        return "\n\n".join(filter(None, parts))

    def tests(self, device: str) -> list[Shape]:
        return self._tests

    def benchmarks(self, device: str) -> list[Shape]:
        return self._benchmarks

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> Any:
        torch.manual_seed(seed)
        with self._blamed(f"inputs({shape_label(shape)})"):
            return self._inputs(device, **shape)

    def reference(self, inputs: Any) -> Any:
        with self._blamed("reference"), torch.no_grad():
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
