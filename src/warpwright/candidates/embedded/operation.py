import functools
import pathlib
import platform
import typing
import weakref

import torch

from warpwright.candidates.embedded.private import Private

_ALIGNMENT = 64
_TENSORS = ("fresh", "writable", "constant")
_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter, int, float, bool, str, list, tuple, type(None)])
_SCHEMA = {"fresh": "Tensor", "constant": "Tensor", "list": "int[]", "NoneType": "Tensor?"}
_TYPES = {"int": int, "float": (int, float), "bool": bool, "str": str, "list": (list, tuple), "NoneType": type(None)}


def _flatten(value: typing.Any, like: typing.Any, leaves: list[typing.Any]) -> bool:
    """Append the leaves of `value`. False unless it is nested as `like` is, with the types that that names."""
    if isinstance(like, str):
        leaves.append(value)
        return isinstance(value, _TYPES.get(like, torch.Tensor))  # type: ignore[arg-type]
    if not isinstance(value, dict if isinstance(like, dict) else (tuple, list)) or len(value) != len(like):
        return False
    if isinstance(like, dict):
        return all([key in value and _flatten(value[key], like[key], leaves) for key in like])
    return all([_flatten(value[index], item, leaves) for index, item in enumerate(like)])


def _nest(leaves: list[typing.Any], like: typing.Any) -> typing.Any:
    """The inverse of `_flatten`. It empties `leaves`."""
    if isinstance(like, str):
        return leaves.pop(0)
    if isinstance(like, dict):
        return {key: _nest(leaves, item) for key, item in like.items()}
    items = [_nest(leaves, item) for item in like]
    return tuple(items) if isinstance(like, tuple) else items


def _leaves(value: typing.Any, like: typing.Any) -> list[typing.Any]:
    if isinstance(like, dict):
        return [leaf for key in like for leaf in _leaves(value[key], like[key])]
    if isinstance(value, (tuple, list, dict)):
        items = list(value.values() if isinstance(value, dict) else value)
        likes = [like] if isinstance(like, str) else like
        return [leaf for pair in zip(items, likes, strict=True) for leaf in _leaves(*pair)]
    return [value]


def _strides(size: typing.Any, stride: typing.Any) -> tuple[int, ...]:
    """Those of dimensions with one element mean nothing, and a compiler may change them."""
    return tuple(0 if length == 1 else step for length, step in zip(size, stride, strict=True))


def _empty(dtype: torch.dtype, size: typing.Any, stride: typing.Any, device: torch.device) -> torch.Tensor:
    if any(step == 0 for step in stride):
        return torch.empty(size, dtype=dtype, device=device)
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _plain(forms: typing.Any) -> tuple[typing.Any, ...]:
    return tuple(f if isinstance(f, str) else (f[0], f[1], _strides(f[1], f[2]), f[3] % _ALIGNMENT) for f in forms)


def _architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return platform.machine() if device.type == "cpu" else device.type
    card = torch.cuda.get_device_properties(device)
    return str(card.gcnArchName).split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


class Operation:
    """A kernel as a `torch.library` operation, which uses the reference for every call that was not verified."""

    def __init__(
        self,
        name: str,
        kernel: pathlib.Path,
        reference: pathlib.Path,
        *,
        architecture: str,
        any_stream: bool,
        inputs: typing.Any,
        output: typing.Any,
        verified: list[tuple[typing.Any, typing.Any]],
    ) -> None:
        self._kernel_folder, self._reference_folder = kernel, reference
        self._architecture, self._any_stream, self._inputs, self._output = architecture, any_stream, inputs, output
        self._kinds: list[str] = _leaves(inputs, inputs)
        self._flat = inputs == tuple(self._kinds)
        self._types: list[typing.Any] = [_TYPES.get(kind, torch.Tensor) for kind in self._kinds]
        self._is_tensor = [kind in _TENSORS for kind in self._kinds]
        self._tensors, self._writable, self._constants = (
            [index for index, kind in enumerate(self._kinds) if kind in kinds]
            for kinds in (_TENSORS, ["writable"], ["constant"])
        )
        self._verified = {_plain(forms): results for forms, results in verified}
        self._plans = functools.lru_cache(4096)(self._new_plan)
        self._reference = self._as_reference(Private(reference).load("_reference").reference)
        self._kits: dict[torch.device, Private] = {}
        self._kernels: dict[typing.Any, tuple[typing.Any, Private, typing.Any]] = {}
        if not hasattr(torch.ops.warpwright, name):
            types = [f"Tensor(w{n}!)" if k == "writable" else _SCHEMA.get(k, k) for n, k in enumerate(self._kinds)]
            schema = f"({', '.join(f'{kind} x{n}' for n, kind in enumerate(types))}) -> "
            schema += f"({', '.join(['Tensor'] * len(_leaves(output, output)))})"
            torch.library.define(f"warpwright::{name}", schema, tags=[torch.Tag.needs_exact_strides])
            torch.library.impl(f"warpwright::{name}", "default", self._real)
            torch.library.register_fake(f"warpwright::{name}", self._fake)
        self.op = getattr(torch.ops.warpwright, name).default

    def __call__(self, data: typing.Any) -> typing.Any:
        leaves = self._usable_leaves(data)
        if leaves is None:
            return self._reference(data)
        if torch.compiler.is_compiling() or not _PLAIN.issuperset(map(type, leaves)):
            results = self.op(*leaves)
            results = list(results) if isinstance(results, tuple) else [results]
        else:  # outside a compiled graph the dispatcher would only add time, and an output may be the caller's buffer
            results = self._run(leaves, self._writable)
        return _nest(results, self._output)

    def uses_kernel(self, data: typing.Any) -> bool:
        leaves = self._usable_leaves(data)
        return leaves is not None and self._plan(leaves)[1] is not None

    def forget(self, key: typing.Any = None) -> None:
        """Drop what the kernel has made of its constant inputs."""
        for each in list(self._kernels) if key is None else [key]:
            if found := self._kernels.pop(each, None):
                found[1].close()

    def _as_reference(self, function: typing.Any) -> typing.Any:
        return function

    def _as_kernel(self, function: typing.Any) -> typing.Any:
        return function

    def _usable_leaves(self, data: typing.Any) -> list[typing.Any] | None:
        """None if `data` is not nested and typed as the problem's is, or needs a gradient."""
        leaves = list(data) if self._flat else []
        if self._flat and not torch.compiler.is_compiling():
            fits = len(leaves) == len(self._types) and all(map(isinstance, leaves, self._types))
        else:
            fits = _flatten(data, self._inputs, leaves := [])
        if not fits or (torch.is_grad_enabled() and any([leaves[index].requires_grad for index in self._tensors])):
            return None
        return leaves

    def _plan(self, leaves: list[typing.Any]) -> tuple[torch.device, typing.Any]:
        """The device, and the form of each output; None for that if the kernel is not to be trusted with this call."""
        key = tuple(
            [
                (x.dtype, x.shape, x.stride(), x.data_ptr() % _ALIGNMENT, x.device) if tensor else repr(x)
                for x, tensor in zip(leaves, self._is_tensor, strict=False)
            ]
        )
        device, forms = self._plans(key)
        elsewhere = not self._any_stream and device.type == "cuda" and torch.cuda.current_stream(device).cuda_stream
        return device, None if elsewhere else forms

    def _new_plan(self, key: tuple[typing.Any, ...]) -> tuple[torch.device, typing.Any]:
        device, *others = dict.fromkeys(key[index][4] for index in self._tensors)
        fits = not others and _architecture(device) == self._architecture
        return device, self._verified.get(_plain(key)) if fits else None

    def _kernel(self, leaves: list[typing.Any], device: torch.device) -> typing.Any:
        """A kernel may keep what it makes of its constants, so each set of them gets a copy of its own."""
        constants = [leaves[index] for index in self._constants]
        key = (device, *[(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in constants])
        versions = [tensor.is_inference() or tensor._version for tensor in constants]
        if key not in self._kernels or self._kernels[key][0] != versions:
            for tensor in constants if key not in self._kernels else ():
                weakref.finalize(tensor.untyped_storage(), self.forget, key).atexit = False
            self.forget(key)
            if device not in self._kits:
                self._kits[device] = Private(self._kernel_folder)
            modules = Private(self._kernel_folder, self._kits[device])
            self._kernels[key] = (versions, modules, self._as_kernel(modules.load("kernel").custom_kernel))
        return self._kernels[key][2]

    def _run(self, leaves: list[typing.Any], buffers: list[int]) -> list[torch.Tensor]:
        """Outputs that are the caller's alone: new, or else in one of the leaves that `buffers` numbers."""
        device, forms = self._plan(leaves)
        if device.index is not None and device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._run(leaves, buffers)
        if forms is not None and torch.is_autocast_enabled(device.type):  # it would change the kernel's own dtypes
            with torch.autocast(device.type, enabled=False):
                return self._run(leaves, buffers)
        function = self._reference if forms is None else self._kernel(leaves, device)
        data = tuple(leaves) if self._flat else _nest(leaves[:], self._inputs)
        # `.data` lets go of the returned objects, so that any other user of their memory can be counted.
        results = [result.data for result in _leaves(function(data), self._output)]
        for index, result in enumerate(results):
            form = (result.dtype, result.shape, result.stride())
            wanted = form if forms is None else forms[index]
            fits = form == wanted or (form[:2] == wanted[:2] and _strides(*form[1:]) == _strides(*wanted[1:]))
            storage = result.untyped_storage()
            alone = torch._C._storage_Use_Count(storage._cdata) <= 2 and not result.storage_offset()
            if not (fits and (alone or any([storage is leaves[number].untyped_storage() for number in buffers]))):
                results[index] = _empty(wanted[0], wanted[1], wanted[2], device).copy_(result.reshape(wanted[1]))
        return results

    def _real(self, *leaves: typing.Any) -> typing.Any:
        results = self._run(list(leaves), [])
        return tuple(results) if len(results) > 1 else results[0]

    def _fake(self, *leaves: typing.Any) -> typing.Any:
        tensors = [leaves[index] for index in self._tensors]
        forms = None
        if all(type(n) is int for x in tensors for n in (*x.shape, *x.stride(), x.storage_offset())):
            key = [
                (x.dtype, x.shape, x.stride(), x.storage_offset() * x.element_size()) if tensor else repr(x)
                for x, tensor in zip(leaves, self._is_tensor, strict=True)
            ]
            forms = self._verified.get(_plain(key))
        if not forms:
            modules = Private(self._reference_folder)  # a copy, because a reference may keep tensors between calls
            reference = modules.load("_reference")
            function = self._as_reference(getattr(reference, "allocate", reference.reference))
            results = function(_nest(list(leaves), self._inputs))
            forms = [(result.dtype, result.shape, result.stride()) for result in _leaves(results, self._output)]
            modules.close()
        results = [_empty(dtype, size, stride, tensors[0].device) for dtype, size, stride in forms]
        return tuple(results) if len(results) > 1 else results[0]
