"""Learn a shape's tensors, bytes and FLOPs without computing anything, and find shapes that suit a CPU."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from warpwright.errors import UsageError
from warpwright.problems.base import Cost
from warpwright.problems.nested import tensors
from warpwright.records import Shape

# What one call may cost on the `cpu` target.
_CPU_BYTES, _CPU_FLOPS = 8 << 20, 500_000_000
# An operation on the meta device takes up to a millisecond, and some generators loop over rows.
_MAX_OPERATIONS = 4000
_SMALLEST_HALVED = 8
_MAX_LINES = 40


@dataclasses.dataclass(frozen=True)
class Sketch:
    """One call on the meta device. A step that depends on values cannot be made there, and is None."""

    inputs: Any = None
    output: Any = None
    flops: int = 0

    @property
    def cost(self) -> Cost:
        """Every input read once and every output written once. An output that is an input counts once."""
        found = {id(tensor): tensor for tensor in tensors([self.inputs, self.output])}.values()
        narrow = any(tensor.is_floating_point() and tensor.element_size() == 1 for tensor in found)
        size = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in found)
        # Any precision that passes the check is allowed, so the rate is never that of a wider type.
        return Cost(max(size, 16), self.flops, torch.float8_e4m3fn if narrow else torch.bfloat16, binding=False)


class _Limited(TorchFunctionMode):
    operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += func.__name__ != "__get__"
        if self.operations > _MAX_OPERATIONS:
            raise UsageError("too many operations")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _hollow() -> Iterator[None]:
    # The real call reports whatever is really wrong with the problem.
    quiet = warnings.catch_warnings(action="ignore")
    unchecked = mock.patch.object(torch.distributions.Distribution, "_validate_args", False)  # that reads values
    with contextlib.suppress(UsageError), quiet, unchecked, torch.no_grad(), torch.device("meta"), _Limited():
        yield


def sketch(draw: Callable[[], Any], reference: Callable[[Any], Any]) -> Sketch:
    """Both functions raise UsageError where they fail."""
    from torch.utils.flop_counter import FlopCounterMode

    found = Sketch()
    with _hollow():
        found = Sketch(draw())
    if found.inputs is not None:
        with _hollow(), FlopCounterMode(display=False) as counter:
            found = Sketch(found.inputs, reference(found.inputs), counter.get_total_flops())
    return found


def load_on_cpu(cost: Cost) -> float:
    """At most 1 for a call that the `cpu` target can repeat many times."""
    return cost.bytes / _CPU_BYTES + cost.flops / _CPU_FLOPS


def halved(shape: Shape, sketched: Callable[[Shape], Sketch]) -> Shape:
    """The shape with its largest sizes halved, until it suits a CPU or the reference accepts no smaller one."""
    current = sketched(shape)
    useless: set[tuple[str, ...]] = set()
    while current.inputs is not None and load_on_cpu(current.cost) > 1:
        for keys in _moves(shape):
            if keys in useless:
                continue
            smaller = shape | {key: int(shape[key]) // 2 for key in keys}
            tried = sketched(smaller)
            works = tried.inputs is not None and (tried.output is None) == (current.output is None)
            if works and load_on_cpu(tried.cost) < load_on_cpu(current.cost):
                shape, current = smaller, tried
                break
            useless.add(keys)
        else:
            break
    return shape


def _moves(shape: Shape) -> Iterator[tuple[str, ...]]:
    """The sizes to halve, largest first. Close ones go together first: a ratio, such as a group's size, may matter."""
    sizes = {key: value for key, value in shape.items() if isinstance(value, int) and value >= _SMALLEST_HALVED}
    for size in sorted(set(sizes.values()), reverse=True):
        groups = [tuple(key for key in sizes if size / ratio <= sizes[key] <= size) for ratio in (16, 2, 1)]
        yield from dict.fromkeys([*groups, *zip(groups[-1])])


def outline(name: str, value: Any) -> str:
    """A Markdown list of the tensors and scalars inside `value`."""
    lines = [f"- `{path}`: {text}" for path, text in _entries(name, value)]
    more = [f"- and {len(lines) - _MAX_LINES} more"] if len(lines) > _MAX_LINES else []
    return "\n".join(lines[:_MAX_LINES] + more)


def _entries(path: str, value: Any) -> Iterator[tuple[str, str]]:
    inner: list[tuple[str, Any]] = []
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f", strides {list(value.stride())}"
        yield path, f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}{strides}"
    elif isinstance(value, torch.nn.Module):
        yield path, f"a `{type(value).__name__}` module"
        inner = [(f".{name}", tensor) for name, tensor in (*value.named_parameters(), *value.named_buffers())]
    elif dataclasses.is_dataclass(value):
        inner = [(f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list | Mapping) and next(tensors(value), None) is not None:
        inner = [
            (f"[{key!r}]", item) for key, item in (value.items() if isinstance(value, Mapping) else enumerate(value))
        ]
    else:
        yield path, f"`{value!r}`"
    for step, item in inner:
        yield from _entries(path + step, item)
