"""What a verified call looks like from outside, as JSON: an exported module runs its kernel on these alone."""

import inspect
from typing import Any

import torch

from warpwright.evaluator.layout import Layout
from warpwright.problems.nested import leaves

_SCALARS = (bool, int, float, str, type(None))


def call_form(layout: Layout, expected: Any) -> dict[str, Any]:
    storages = [torch.UntypedStorage(region.size, device="meta") for region in layout.regions]
    roles = {id(storage): region.role for storage, region in zip(storages, layout.regions, strict=True)}
    return {"inputs": _form(layout.over(storages), roles), "output": _form(expected, None)}


def _form(value: Any, roles: dict[int, Any] | None) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        role = "fresh" if roles is None else roles.get(id(value.untyped_storage()))
        if role is None or value.layout != torch.strided:
            return {"object": f"sparse or {value.device.type} tensor"}
        offset = value.storage_offset() * value.element_size()
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": dtype, "size": [*value.shape], "stride": [*value.stride()], "offset": offset, "role": role}
    if type(value) in _SCALARS or (type(value) is list and value and all(type(item) is int for item in value)):
        return {"scalar": type(value).__name__, "value": repr(value)} if roles is not None else {"object": "number"}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_form(item, roles) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _form(item, roles) for key, item in value.items()}}
    if isinstance(value, torch.nn.Module) and (model := _model(value)):
        weights = [*value.named_parameters(remove_duplicate=False), *value.named_buffers(remove_duplicate=False)]
        return _form(dict(weights), roles) | {"model": model}
    return {"object": type(value).__name__}


def _model(model: torch.nn.Module) -> dict[str, Any] | None:
    """How to build a KernelBench model again. None if its parameters and buffers are not all of its tensors."""
    arguments, parts = vars(model).get("init_inputs"), list(model.modules())
    loose = [value for part in parts for name, value in vars(part).items() if not name.startswith("_")]
    if arguments is None or any(type(leaf) not in _SCALARS for leaf in leaves(arguments)):
        return None
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves(loose)):
        return None
    classes = {kind for part in parts for kind in type(part).__mro__} - {torch.nn.Module}
    methods = [value for kind in classes for value in vars(kind).values() if inspect.isfunction(value)]
    any_mode = not any("training" in inspect.unwrap(method).__code__.co_names for method in methods)
    return {"arguments": repr(arguments), "any_mode": any_mode}
