"""Python code that allocates the outputs of a FlashInfer-Bench or SOL-ExecBench definition, given its inputs."""

import ast
from collections.abc import Callable
from typing import Any

from warpwright.errors import UsageError
from warpwright.records import Venue

_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Constant, ast.Name, ast.Load)
_DTYPES = {"float4_e2m1": "float4_e2m1fn_x2"}


def definition_of(venue: Venue | None) -> dict[str, Any] | None:
    return venue.details.get("definition") if venue else None


def allocator(venue: Venue) -> str:
    """The text of `allocate(data)`. As at the venue, SOL-ExecBench's outputs start as zeros."""
    definition = venue.details["definition"]
    shapes = [spec["shape"] for spec in definition["inputs"].values()]
    known = {
        axis: f"data[{number}].shape[{place}]"
        for number, shape in reversed(list(enumerate(shapes)))
        for place, axis in enumerate(shape or ())
    }

    def variable(axis: str) -> str:
        return known.get(axis) or _by_workload(axis, known, venue)

    tensor = next((number for number, shape in enumerate(shapes) if shape is not None), None)
    device = f"data[{tensor}].device" if tensor is not None else '"cuda" if torch.cuda.is_available() else "cpu"'
    maker, lines = "zeros" if venue.name == "sol" else "empty", []
    for name, spec in definition["outputs"].items():
        if not str(spec["dtype"]).isidentifier():
            raise UsageError(f"the output {name!r} of {venue.leaderboard} has the unknown dtype {spec['dtype']!r}")
        size = ", ".join(_size(axis, definition["axes"], variable, known) for axis in spec["shape"] or ())
        dtype = _DTYPES.get(spec["dtype"], spec["dtype"])
        lines.append(f"        torch.{maker}([{size}], dtype=torch.{dtype}, device={device}),\n")
    return f"def allocate(data):\n    return (\n{''.join(lines)}    )\n"


def _size(axis: str, axes: dict[str, Any], variable: Callable[[str], str], known: dict[str, str]) -> str:
    spec = axes.get(axis, {"type": "const", "value": axis})  # SOL-ExecBench allows digits for a name
    if spec["type"] == "const":
        return str(int(spec["value"]))
    if spec["type"] == "var" or axis in known:
        return variable(axis)
    tree = ast.parse(spec["expression"].strip(), mode="eval").body
    for node in ast.walk(tree):
        if not isinstance(node, _ARITHMETIC):
            raise UsageError(f"the axis {axis!r} is not plain arithmetic: {spec['expression']!r}")
        if isinstance(node, ast.Name):
            node.id = _size(node.id, axes, variable, known)
    return f"int({ast.unparse(tree)})"


def _by_workload(axis: str, known: dict[str, str], venue: Venue) -> str:
    """An axis that no input has is looked up by those that they do have."""
    axes = venue.details["definition"]["axes"]
    keys = [name for name in known if axes.get(name, {}).get("type") in ("var", "expr")]
    sizes: dict[tuple[int, ...], int] = {}
    for values in (workload["axes"] for workload in venue.details["workloads"]):
        numbers = {name: str(int(value)) for name, value in values.items()}
        key = tuple(eval(_size(name, axes, numbers.__getitem__, {})) for name in keys)  # arithmetic on numbers alone
        if sizes.setdefault(key, int(values[axis])) != values[axis]:
            raise UsageError(f"the inputs of {venue.leaderboard} do not tell the output axis {axis!r}")
    return f"{sizes}[({''.join(f'{known[name]}, ' for name in keys)})]"
