"""Nested inputs and outputs as regions of one flat buffer, with their strides, alignment and aliasing kept."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from warpwright.evaluator.failure import CandidateFailure
from warpwright.problems.base import Role, role

ALIGNMENT = 512
GUARD_BYTES = 4096
_MAX_PADDING_BYTES = 256 << 20


@dataclass(frozen=True)
class Region:
    start: int
    size: int
    role: Role

    @property
    def bytes(self) -> slice:
        return slice(self.start, self.start + self.size)


@dataclass(frozen=True)
class View:
    region: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    parameter: bool


@dataclass(frozen=True)
class Layout:
    skeleton: bytes  # the inputs, pickled without their tensors
    regions: tuple[Region, ...]  # one for each storage, with a guard zone on either side
    views: tuple[View, ...]
    size: int
    # Differs between input sets whose Python objects a call changes, so that a runner builds them again.
    turn: int = 0

    def over(self, storages: list[torch.UntypedStorage]) -> Any:
        """The inputs, as views of one storage for each region."""
        tensors = [_tensor(storages[v.region], v.dtype, v.offset, v.shape, v.stride) for v in self.views]
        tensors = [torch.nn.Parameter(t, False) if v.parameter else t for t, v in zip(tensors, self.views, strict=True)]
        return _Unpickler(self.skeleton, tensors).load()

    def storages(self, buffer: torch.Tensor) -> list[torch.UntypedStorage]:
        return [_storage(buffer[region.bytes]) for region in self.regions]


# These hold tensors themselves. In a closure of a local class, gigabytes would wait for the cycle collector.
class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, skeleton: io.BytesIO, device: str) -> None:
        super().__init__(skeleton)
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}
        self._device = device

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor) and value.device.type in (self._device, "meta"):
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Any, stride: Any) -> torch.Tensor:
    # Going through bytes works for the FP4 and FP8 types, which lack most operations.
    whole = _bytes(storage)
    return whole[: len(whole) - len(whole) % dtype.itemsize].view(dtype).as_strided(shape, stride, offset)


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage(part: torch.Tensor) -> torch.UntypedStorage:
    """A storage of its own for a slice of bytes, sharing its memory."""
    start = int(part.storage_offset())
    whole: Any = part.untyped_storage()
    storage: torch.UntypedStorage = whole[start : start + len(part)]
    return storage


def _identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage. Those on the meta device have no address."""
    storage = tensor.untyped_storage()
    return storage.data_ptr() or int(storage._cdata)


def describe(inputs: Any, device: str) -> tuple[Layout, list[torch.Tensor]]:
    """The layout of `inputs`, and the bytes of each of its regions. Tensors on other devices travel in the pickle."""
    pickler = _Pickler(skeleton := io.BytesIO(), device)
    pickler.dump(inputs)
    tensors = [tensor for _, tensor in pickler.tensors.values()]
    sharing: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        sharing.setdefault(_identity(tensor), []).append(tensor)
    regions, contents, end = [], [], 0
    for group in sharing.values():
        roles = {role(tensor) for tensor in group}
        kind: Role = "writable" if "writable" in roles else "fresh" if "fresh" in roles else "constant"
        contents.append(_bytes(group[0].untyped_storage()))
        regions.append(Region(aligned(end) + GUARD_BYTES, len(contents[-1]), kind))
        end = regions[-1].bytes.stop
    index = {pointer: number for number, pointer in enumerate(sharing)}
    views = tuple(
        View(
            index[_identity(t)],
            t.dtype,
            int(t.storage_offset()),
            tuple(t.shape),
            t.stride(),
            isinstance(t, torch.nn.Parameter),
        )
        for t in tensors
    )
    return Layout(skeleton.getvalue(), tuple(regions), views, aligned(end) + GUARD_BYTES), contents


def _extent(shape: Any, stride: Any) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def output_room(expected: Any) -> int:
    """Bytes enough for any output like `expected`, with padding between its rows."""
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(expected) if isinstance(leaf, torch.Tensor)]
    return sum(_room(leaf) for leaf in leaves) + (1 << 20)


def _room(tensor: torch.Tensor) -> int:
    return aligned(tensor.nbytes + min(tensor.nbytes, _MAX_PADDING_BYTES) + 65536)


def flatten(output: Any, device: str, parts: list[torch.Tensor]) -> Any:
    """In the runner: `output` as JSON. The bytes of its tensors are appended to `parts`, to be copied out."""
    if type(output) in (torch.Tensor, torch.nn.Parameter):
        if output.device.type != device or output.layout != torch.strided:
            raise CandidateFailure("wrong", f"the output is not a dense tensor on {device}: it is on {output.device}")
        tensor = output.resolve_conj().resolve_neg()
        if _extent(tensor.shape, tensor.stride()) * tensor.element_size() > _room(tensor):
            tensor = tensor.contiguous()
        start = tensor.storage_offset() * tensor.element_size()
        size = _extent(tensor.shape, tensor.stride()) * tensor.element_size()
        parts.append(_bytes(tensor.untyped_storage())[start : start + size])
        return ["tensor", str(tensor.dtype).removeprefix("torch."), tensor.shape, tensor.stride()]
    if isinstance(output, tuple | list):
        return ["tuple" if isinstance(output, tuple) else "list", [flatten(item, device, parts) for item in output]]
    if isinstance(output, dict):
        return ["dict", [[flatten(item, device, parts) for item in pair] for pair in output.items()]]
    if type(output) in (int, float, bool, str, type(None)):
        return ["scalar", output]
    name = type(output).__name__
    raise CandidateFailure("invalid", f"the output holds a {name}: only plain tensors, scalars and containers count")


def unflatten(tree: Any, room: torch.Tensor) -> Any:
    """In the judge: the output that `tree` claims to lie in `room`. The claim is not trusted."""
    start = 0

    def build(node: Any) -> Any:
        nonlocal start
        match node:
            case ["tensor", str(name), [*shape], [*stride]] if isinstance(dtype := vars(torch).get(name), torch.dtype):
                size = _extent(shape, stride) * dtype.itemsize
                part, start = room[start : start + size], start + aligned(size)
                return _tensor(_storage(part), dtype, 0, shape, stride)
            case ["tuple" | "list" as kind, [*items]]:
                return (tuple if kind == "tuple" else list)(map(build, items))
            case ["dict", [*pairs]]:
                return {build(key): build(value) for key, value in pairs}
            case ["scalar", int() | float() | str() | None as value]:
                return value
        raise ValueError

    try:
        return build(tree)
    except (ValueError, TypeError, RuntimeError, OverflowError):
        raise CandidateFailure("invalid", "the description of the output was tampered with") from None
