"""Walk a problem's inputs and outputs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def leaves(value: Any) -> Iterator[Any]:
    """All that is not a tuple, list or dict, in a fixed order."""
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def tensors(value: Any) -> Iterator[torch.Tensor]:
    """Every tensor, those inside dataclasses and modules too."""
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module):
            yield from (*leaf.parameters(), *leaf.buffers())
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from tensors([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The same nesting with `function` applied to each leaf."""
    if isinstance(value, Mapping):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    return function(value)
