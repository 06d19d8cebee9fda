"""Find and read a FlashInfer-Bench or SOL-ExecBench definition with its workloads. No torch."""

import ast
import glob
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, model_validator

from warpwright.errors import UsageError
from warpwright.problems.text import parse_json, read, validated

SOL_DEFINITION, SOL_WORKLOADS = "definition.json", "workload.jsonl"
_MAX_WORKLOADS_MIB, _MAX_WORKLOADS = 16, 1000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: lambda a, b: float(a) ** b,
}  # fmt: skip

_Word = Annotated[str, Field(min_length=1)]
Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2",
    "int64", "int32", "int16", "int8", "bool",
]  # fmt: skip


class _Tagged(BaseModel):
    """An object whose `type` decides which other fields it needs."""

    type: str

    def _require(self, **fields: list[str]) -> Self:
        for field in fields.get(self.type, []):
            if getattr(self, field) is None:
                raise ValueError(f"type {self.type!r} needs the field {field!r}")
        return self


class Axis(_Tagged):
    type: Literal["const", "var", "expr"]
    value: NonNegativeInt | None = None
    expression: str | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        return self._require(const=["value"], expr=["expression"])


class Spec(BaseModel):
    shape: list[str] | None
    dtype: Dtype
    description: str | None = None


class Definition(BaseModel):
    name: _Word
    op_type: str | None = None
    description: str | None = None
    axes: dict[str, Axis]
    inputs: dict[str, Spec]
    outputs: Annotated[dict[str, Spec], Field(min_length=1)]
    constraints: list[str] | None = None
    reference: _Word
    custom_inputs_entrypoint: str | None = None

    @model_validator(mode="after")
    def _axes_are_declared(self) -> Self:
        for field, specs in (("inputs", self.inputs), ("outputs", self.outputs)):
            for name, spec in specs.items():
                for axis in spec.shape or []:
                    if axis not in self.axes and not axis.isdecimal():
                        raise ValueError(f"{field}.{name}.shape: {axis!r} is not one of the axes")
        return self


class Input(_Tagged):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: Annotated[str, Field(pattern=r"^[^\x00]+$")] | None = None
    tensor_key: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        return self._require(scalar=["value"], safetensors=["path", "tensor_key"])


class Limits(BaseModel, frozen=True):
    """SOL-ExecBench's tolerance, with its defaults."""

    max_atol: NonNegativeFloat = 1e-2
    max_rtol: NonNegativeFloat = 1e-2
    required_matched_ratio: Annotated[float, Field(ge=0, le=1)] = 0.99
    max_error_cap: NonNegativeFloat | None = None
    allow_negative_inf: bool = False


class Workload(BaseModel):
    uuid: _Word
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Input] = {}
    tolerance: Limits = Limits()


class _Trace(BaseModel):
    workload: Workload


def _evaluate(node: ast.expr, sizes: dict[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value):
            return value
        case ast.Name(id=name) if name in sizes:
            return sizes[name]
        case ast.UnaryOp(op=ast.USub()):
            return -_evaluate(node.operand, sizes)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_evaluate(node.left, sizes), _evaluate(node.right, sizes))
    raise ValueError(f"{ast.unparse(node)!r} is not a number, an earlier axis or arithmetic on those")


def _one(found: list[Path], start: Path, what: str) -> Path:
    if not found:
        raise UsageError(f"{start}: found no {what}")
    if len(found) > 1:
        raise UsageError(f"{start}: holds {len(found)} definitions; give the path of one, such as {found[0]}")
    return found[0]


def _dataset(path: Path, folder: str) -> Path | None:
    """The root of the dataset in whose `folder` this path lies."""
    return next((parent.parent for parent in path.parents if parent.name == folder), None)


def _definition_path(path: Path) -> Path:
    if path.is_dir():
        if (path / SOL_DEFINITION).exists():
            return path / SOL_DEFINITION
        return _one(sorted((path / "definitions").rglob("*.json")), path, "definition in its definitions folder")
    if path.suffix == ".json":
        return path
    root = _dataset(path, "workloads")
    beside = [p for p in (path.with_suffix(".json"), path.with_name(SOL_DEFINITION)) if p.exists()]
    listed = sorted((root / "definitions").rglob(f"{glob.escape(path.stem)}.json")) if root else []
    return _one(beside[:1] or listed, path, f"definition {path.stem}.json for these workloads")


class Bundle:
    """A definition and its workloads. `path` is either file, a SOL-ExecBench folder or a dataset of one definition."""

    def __init__(self, path: Path) -> None:
        self.path = _definition_path(path)
        self.raw = parse_json(read(self.path), self.path)
        self.definition = validated(Definition, self.raw, self.path)
        self.root = _dataset(self.path, "definitions") or self.path.parent
        self.workloads_path = path if path.suffix == ".jsonl" and path.is_file() else self._find_workloads()
        self.venue: Literal["flashinfer", "sol"] = "sol" if self.path.name == SOL_DEFINITION else "flashinfer"
        self.workloads: list[Workload] = []
        self.raw_workloads: list[Any] = []
        self.sizes: list[dict[str, int]] = []  # by workload, the value of every axis
        self.blobs: dict[str, Path] = {}
        for number, line in enumerate(read(self.workloads_path, _MAX_WORKLOADS_MIB).split("\n"), 1):
            if line.strip():
                self._add(line, f"{self.workloads_path}:{number}")
        if not self.workloads:
            raise UsageError(f"{self.workloads_path}: holds no workload")

    def _find_workloads(self) -> Path:
        name = f"{self.definition.name}.jsonl"
        listed = sorted(path for path in (self.root / "workloads").rglob("*.jsonl") if path.name == name)
        beside = [p for p in (self.path.with_suffix(".jsonl"), self.path.with_name(SOL_WORKLOADS)) if p.exists()]
        where = f"neither {name} under {self.root / 'workloads'}, nor {SOL_WORKLOADS} beside it"
        return _one((listed + beside)[:1], self.path, f"workloads: {where}")

    def _add(self, line: str, where: str) -> None:
        if len(self.workloads) == _MAX_WORKLOADS:
            raise UsageError(f"{where}: a problem may have at most {_MAX_WORKLOADS} workloads")
        raw = parse_json(line, where)
        if isinstance(raw, dict) and "workload" in raw:
            workload, raw, self.venue = validated(_Trace, raw, where).workload, raw["workload"], "flashinfer"
        else:
            workload = validated(Workload, raw, where)
        for name, given in workload.inputs.items():
            if name not in self.definition.inputs:
                raise UsageError(f"{where}: inputs.{name}: the definition has no such input")
            if given.type == "custom" and not self.definition.custom_inputs_entrypoint:
                raise UsageError(f"{where}: inputs.{name}: is custom, but there is no custom_inputs_entrypoint")
            if given.type == "safetensors" and given.path:
                self.blobs[given.path] = self._blob(given.path, f"{where}: inputs.{name}.path")
        self.sizes.append(self._resolve(workload, where))
        self.workloads.append(workload)
        self.raw_workloads.append(raw)

    def _blob(self, name: str, where: str) -> Path:
        """SOL-ExecBench's paths start at its checkout, which is some folder above the problem."""
        tries = [folder / name for folder in (self.root, *(self.root.parents if self.venue == "sol" else ()))]
        if found := next((path for path in tries if os.path.isfile(path)), None):
            return Path(os.path.normpath(found))
        raise UsageError(f"{where}: there is no file at {os.path.normpath(tries[0])}")

    def _resolve(self, workload: Workload, where: str) -> dict[str, int]:
        axes = self.definition.axes
        sizes = {name: axis.value or 0 for name, axis in axes.items() if axis.type == "const"}
        for name in (name for name, axis in axes.items() if axis.type == "var"):
            if name not in workload.axes:
                raise UsageError(f"{where}: axes.{name}: the definition needs a value for it")
            sizes[name] = workload.axes[name]
        for name, axis in ((name, axis) for name, axis in axes.items() if axis.type == "expr"):
            try:
                sizes[name] = int(_evaluate(ast.parse(str(axis.expression).strip(), mode="eval").body, sizes))
            except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
                raise UsageError(f"{self.path}: axes.{name}.expression: {error}") from error
        return sizes

    def paths(self) -> list[Path]:
        return [self.path, self.workloads_path, *self.blobs.values()]
