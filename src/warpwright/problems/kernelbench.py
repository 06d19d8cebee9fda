"""A KernelBench file: a module, its constructor's arguments and its inputs, at one size."""

import ast
import copy
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from warpwright.problems.base import role, writable
from warpwright.problems.code import Modules, Script, blamed
from warpwright.problems.compare import Tolerance, chunks, mismatch
from warpwright.problems.imported import Imported
from warpwright.problems.nested import tensors
from warpwright.problems.text import fenced
from warpwright.records import Shape, Venue, digest, shape_label

_WEIGHT_SEED = 42
_TOLERANCE = 1e-4


def _forward(data: Any) -> Any:
    return data[0](*data[1:])


def _literal_names(statement: ast.stmt) -> list[str]:
    """The names that a top-level statement sets without reading any other."""
    if not isinstance(statement, ast.Assign) or any(isinstance(n, ast.Name) for n in ast.walk(statement.value)):
        return []
    return [node.id for target in statement.targets for node in ast.walk(target) if isinstance(node, ast.Name)]


def _sizes(name: str, value: Any) -> Iterator[tuple[str, int]]:
    if type(value) is int:
        yield name, value
    elif isinstance(value, tuple | list):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value) if type(item) is int)


def _as_the_venue_casts(value: Any, device: str) -> Any:
    """The venue casts indices too, which no reference survives."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(device, torch.int64 if value.dtype == torch.int64 else torch.float32)


class KernelBenchFile(Imported):
    # The venue scales its relative term by the candidate's output. Whatever passes this passes that.
    tolerance = Tolerance(*[_TOLERANCE / (1 + _TOLERANCE)] * 2)  # type: ignore[arg-type]
    baseline_name = "the reference in eager PyTorch"

    def __init__(self, path: Path, text: str) -> None:
        self._script = Script(str(path), text)
        modules = Modules({"problem": self._script})
        for name in ("Model", "get_init_inputs", "get_inputs"):
            modules.function("problem", name)
        names = [name for statement in ast.parse(text).body for name in _literal_names(statement)]
        self._constants = {name: vars(modules["problem"]).get(name) for name in names}
        shape: Shape = {key: size for name, value in self._constants.items() for key, size in _sizes(name, value)}
        super().__init__([], [shape], _forward, modules)
        self._built: dict[tuple[str, str], tuple[Modules, torch.nn.Module]] = {}
        self.name, self.version = path.stem, digest(text)[:12]
        level, number = re.fullmatch(r"level(\d+)", path.parent.name), re.match(r"(\d+)_", path.name)
        details = {
            "source": text,
            "level": int(level[1]) if level else None,
            "problem_id": int(number[1]) if number else None,
            "seed": _WEIGHT_SEED,
        }
        self.venue = Venue(name="kernelbench", leaderboard=path.stem, details=details)
        self.description = self._describe(shape)

    def _describe(self, shape: Shape) -> str:
        parts = [
            "`custom_kernel(data)` gets `data = (model, *arguments)` and must return what `model(*arguments)` does. "
            "`model` is the `Model` below, built from `get_init_inputs()` and left in training mode, so a batch norm "
            "uses the batch's statistics. Its parameters are constant, and may be repacked once. Its buffers need not "
            "be updated. `arguments` come from `get_inputs()`. A shape gives the values of the file's constants.",
            f"The output must have the reference's shape and dtype, and every element must be within {_TOLERANCE:g} + "
            f"{_TOLERANCE:g}·|expected|. On NVIDIA GPUs the reference has PyTorch's defaults: TF32 in convolutions, "
            "and full fp32 in matrix products.",
            (outline := self.outline(shape)) and f"At the file's own sizes:\n\n{outline}",
            fenced(self._script.text),
        ]
        return "\n\n".join(filter(None, parts))

    def _resized(self, shape: Shape, tree: ast.Module) -> ast.Module:
        """The file with each constant set to the shape's value, before any other is derived from it."""
        body = []
        for statement in tree.body:
            body.append(statement)
            for name in _literal_names(statement):
                old = self._constants[name]
                if isinstance(old, tuple | list):
                    new: Any = type(old)(shape.get(f"{name}[{index}]", item) for index, item in enumerate(old))
                else:
                    new = shape.get(name, old)
                body += ast.parse(f"{name} = {new!r}").body if new != old else []
        return ast.Module(body, [])

    def _build(self, shape: Shape, device: str) -> tuple[Modules, torch.nn.Module]:
        modules = Modules({"problem": self._script}, functools.partial(self._resized, shape))
        # The venue draws weights on the CPU after this seed, and a `ModelNew` gets the same ones by doing the same.
        with blamed("Model(*get_init_inputs())", self._script), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_WEIGHT_SEED)
            arguments = list(modules.function("problem", "get_init_inputs")())
            torch.default_generator.manual_seed(_WEIGHT_SEED)
            model = modules.function("problem", "Model")(*arguments).to(device, torch.float32).requires_grad_(False)
        model.init_inputs = arguments
        for buffer in model.buffers():
            writable(buffer)
        return modules, model

    def draw(self, shape: Shape, seed: int, device: str) -> Any:
        if (key := (shape_label(shape), device)) not in self._built:
            self._built[key] = self._build(shape, device)
        modules, model = self._built[key]
        with blamed("get_inputs()", self._script), torch.device(device):
            arguments = [_as_the_venue_casts(value, device) for value in modules.function("problem", "get_inputs")()]
        shared = {id(tensor): tensor for tensor in tensors(model) if role(tensor) == "constant"}
        return copy.deepcopy(model, shared), *arguments

    def reference(self, inputs: Any) -> Any:
        with blamed("Model.forward", self._script), torch.no_grad():
            return _forward(inputs)

    def check(self, inputs: Any, output: Any, expected: Any, bound: Any) -> str | None:
        return mismatch(output, expected, self.tolerance) or bound

    def bound(self, inputs: Any, expected: Any, data: str) -> str | None:
        undefined = any(part.isnan().any() for tensor in tensors(expected) for (part,) in chunks(tensor))
        return "the reference gives NaN, which the venue's check never accepts" if undefined else None
