"""Compare an output with the expected one. This runs after every timed call, so passing is the fast path."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from warpwright.problems.patterns import place_pattern, value_pattern

CHUNK = 1 << 24  # elements compared at once, which bounds the temporary memory


@dataclass(frozen=True)
class Tolerance:
    """How far a floating-point element may be from the expected value x.

    Rule "sum" allows atol + rtol·|x|. Rule "either" allows the larger of the two, so an element is wrong only if it
    fails both. Rule "exact" allows nothing.
    """

    rtol: float = 1e-3
    atol: float = 1e-3
    rule: Literal["sum", "either", "exact"] = "sum"
    strides: bool = False  # whether the output's strides must be the expected ones

    def allowed(self, expected: torch.Tensor) -> torch.Tensor:
        if self.rule == "exact":
            return torch.zeros_like(expected)
        relative = expected.abs().mul_(self.rtol)
        return relative.add_(self.atol) if self.rule == "sum" else relative.clamp_min_(self.atol)


class _StructureError(Exception):
    """The output differs in something other than its values."""


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, in index order, of at most `CHUNK` elements each."""
    first = tensors[0]
    if first.numel() <= CHUNK:
        yield tensors
        return
    dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
    step = max(1, CHUNK * first.shape[dim] // first.numel())
    for pieces in zip(*(tensor.split(step, dim) for tensor in tensors), strict=True):
        yield from chunks(*pieces)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """A view that ordinary operations accept: FP4 and FP8 as bytes, complex numbers as pairs."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.view(torch.uint8)
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}.get(tensor.dtype)
    return tensor.view(signed) if signed else tensor


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


@dataclass
class _Pair:
    """One tensor of the output, with what it is held to."""

    name: str
    output: torch.Tensor
    expected: torch.Tensor
    tolerance: Tolerance
    slack: torch.Tensor | None

    def _operands(self) -> tuple[torch.Tensor, ...]:
        return (self.output, self.expected) if self.slack is None else (self.output, self.expected, self.slack)

    def _allowed(self, expected: torch.Tensor, slack: torch.Tensor | None = None) -> torch.Tensor:
        allowed = self.tolerance.allowed(expected)
        return allowed if slack is None else allowed.clamp_min_(slack)

    def _excess(self, output: torch.Tensor, expected: torch.Tensor, *slack: torch.Tensor) -> torch.Tensor:
        """The error less what is allowed. It is NaN or infinite wherever either value is."""
        expected = widened(expected)
        return (output - expected).abs_().sub_(self._allowed(expected, *slack))

    def alarms(self) -> Iterator[torch.Tensor]:
        """One number for each chunk, left on the device: at most 0 only if the chunk is right."""
        for output, expected, *slack in chunks(*self._operands()):
            if not expected.is_floating_point() or self.tolerance.rule == "exact":
                yield (output != expected).any()
            else:
                yield self._excess(output, expected, *slack).max()

    def wrong(self) -> torch.Tensor:
        """The mask of wrong elements. Unlike `alarms`, it lets matching NaN and infinities pass."""
        mask = torch.empty(self.expected.shape, dtype=torch.bool, device=self.expected.device)
        for part, output, expected, *slack in chunks(mask, *self._operands()):
            right = output == expected
            if expected.is_floating_point():
                right |= (output.isnan() & expected.isnan()) | (self._excess(output, expected, *slack) <= 0)
            part.copy_(~right)
        return mask

    def _transposed(self) -> bool:
        output = self.output.squeeze()
        if output.dim() < 2 or output.numel() > CHUNK:
            return False
        turned = output.reshape(output.mT.shape).mT.reshape(self.output.shape)
        return not _Pair(self.name, turned, self.expected, self.tolerance, self.slack).wrong().any()

    def explain(self) -> str | None:
        mask = self.wrong()
        count = sum(int(part.count_nonzero()) for (part,) in chunks(mask))
        if not count:
            return None
        first = int(mask.flatten().view(torch.uint8).argmax())
        index = tuple(first // stride % size for size, stride in zip(mask.shape, mask.stride(), strict=True))
        name = f"{self.name}{list(index) if index else ''}"
        text = f"{name} is {_number(self.output[index])}, expected {_number(self.expected[index])}"
        if self.expected.is_floating_point() and self.tolerance.rule != "exact" and self.expected[index].isfinite():
            slack = None if self.slack is None else self.slack[index]
            text += f" ± {float(self._allowed(widened(self.expected[index]), slack)):.3g}"
        if self._transposed():
            patterns: list[str | None] = ["the output is transposed"]
        else:
            sample = next(parts for parts in chunks(mask, self.output, self.expected) if parts[0].any())
            patterns = [place_pattern(mask, count, first), value_pattern(*sample)]
        summary = f"{count} of {mask.numel()} elements of shape {tuple(mask.shape)} are wrong"
        return f"{text}. {'; '.join([summary, *filter(None, patterns)])}."


def _number(element: torch.Tensor) -> str:
    value = element.item()
    if isinstance(value, float):
        return f"{value:.{17 if element.dtype == torch.float64 else 9 if element.dtype == torch.float32 else 6}g}"
    if isinstance(value, bool):
        return str(value)
    return f"{value} ({value % (1 << 8 * element.element_size()):#x})"


def _tensor_pair(name: str, output: Any, expected: torch.Tensor, tolerance: Tolerance, slack: Any) -> _Pair:
    if not isinstance(output, torch.Tensor):
        raise _StructureError(f"{name} is of type {type(output).__name__}, expected a tensor")
    facts: list[tuple[str, object, object]] = [
        ("shape", tuple(output.shape), tuple(expected.shape)),
        ("dtype", output.dtype, expected.dtype),
        ("device", output.device, expected.device),
        ("layout", output.layout, expected.layout),
    ]
    if tolerance.strides and output.layout == torch.strided:
        facts.append(("strides", output.stride(), expected.stride()))
    for fact, found, wanted in facts:
        if found != wanted:
            raise _StructureError(f"{name} has {fact} {found}, expected {wanted}")
    if slack is not None:
        slack = torch.as_tensor(slack, device=expected.device).expand(expected.shape)
        slack = slack[..., None].expand(*slack.shape, 2) if expected.is_complex() else slack
    return _Pair(name, plain(output), plain(expected), tolerance, slack)


def _pairs(name: str, output: Any, expected: Any, tolerance: Tolerance, slack: Any) -> Iterator[_Pair]:
    """Walk both structures. Tuples and lists stand for each other, and scalars are settled on the way."""
    if isinstance(expected, torch.Tensor):
        pair = _tensor_pair(name, output, expected, tolerance, slack)
        yield from [pair] if expected.numel() else []
    elif isinstance(expected, tuple | list | Mapping):
        keyed = isinstance(expected, Mapping)
        keys = list(expected) if keyed else list(range(len(expected)))
        if not isinstance(output, Mapping if keyed else tuple | list):
            raise _StructureError(f"{name} is of type {type(output).__name__}, expected a {type(expected).__name__}")
        if keyed and set(output) != set(keys):
            raise _StructureError(f"{name} has keys {reprlib.repr(list(output))}, expected {keys}")
        if len(output) != len(keys):
            raise _StructureError(f"{name} has {len(output)} items, expected {len(keys)}")
        for key in keys:
            inner = slack[key] if isinstance(slack, tuple | list | Mapping) else slack
            yield from _pairs(f"{name}[{key!r}]", output[key], expected[key], tolerance, inner)
    elif not _same_scalar(output, expected, tolerance, slack):
        raise _StructureError(f"{name} is {reprlib.repr(output)}, expected {reprlib.repr(expected)}")


def _same_scalar(output: Any, expected: Any, tolerance: Tolerance, slack: Any) -> bool:
    if not (isinstance(output, float) and isinstance(expected, float)):
        return type(output) is type(expected) and bool(output == expected)
    if not math.isfinite(expected):
        return output == expected or (math.isnan(output) and math.isnan(expected))
    allowed = float(tolerance.allowed(torch.tensor(expected, dtype=torch.float64)))
    return abs(output - expected) <= max(allowed, float(slack or 0))


def mismatch(output: Any, expected: Any, tolerance: Tolerance, slack: Any = None) -> str | None:
    """Say where and how `output` differs from `expected`, or return None.

    Both are nestings of tuples, lists and dicts over tensors and scalars. `slack`, nested alike, is an error that
    each element may have where the tolerance allows less. Integers, bools and FP4 or FP8 bytes must be equal.
    """
    try:
        pairs = list(_pairs("output", output, expected, tolerance, slack))
    except _StructureError as error:
        return str(error)
    alarms = [alarm for pair in pairs for alarm in pair.alarms()]
    if len(alarms) > 1:
        alarms = [torch.stack([alarm.to(alarms[0].device) for alarm in alarms]).max()]
    if not alarms or alarms[0].item() <= 0:
        return None
    return next(filter(None, (pair.explain() for pair in pairs)), None)
