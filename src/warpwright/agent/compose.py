"""Join kernels that win on different shapes into one that dispatches on its inputs."""

import math
from collections.abc import Hashable, Mapping, Sequence

from warpwright.records import ENTRY, Ranking, Source, aggregate

LEAST_GAIN = 0.98  # of the score; less is not worth a longer source
_SWITCH = 0.985  # a shape stays with the fastest overall unless another is faster by more than the noise

_SIGNATURE = '''def signature(value):
    """The shapes and strides of the tensors in any nesting."""
    if isinstance(value, torch.Tensor):
        return (tuple(value.shape), value.stride())
    if isinstance(value, dict):
        value = tuple(value.values())
    elif dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(map(signature, value)) if isinstance(value, (tuple, list)) else None
'''

_PROBE = """import dataclasses

import torch
import warpkit

import {part}


{signature}

def custom_kernel(data):
    key = signature(data)
    output = {part}.custom_kernel(data)
    warpkit.choose({{}}, {{}}, key)
    return output
"""

_DISPATCHER = '''"""Calls the kernel that was fastest on these inputs; on any others, the fastest overall."""

import dataclasses

import torch

{imports}
PARTS = {{
{rows}}}


{signature}

def custom_kernel(data):
    return PARTS.get(signature(data), {default}).custom_kernel(data)
'''


def plan(times: Mapping[str, Sequence[float]], ranking: Ranking, best_us: float) -> list[str] | None:
    """The candidate to call on each shape, if that clearly beats `best_us`. The first of `times` is preferred."""
    lead = next(iter(times))
    picks = []
    for shape, own in enumerate(times[lead]):
        winner = min(times, key=lambda id: times[id][shape])
        picks.append(winner if times[winner][shape] < own * _SWITCH else lead)
    score = aggregate([times[id][shape] for shape, id in enumerate(picks)], ranking)
    return picks if len(set(picks)) > 1 and score < best_us * LEAST_GAIN else None


def compatible(sources: Sequence[Source]) -> bool:
    """Only entry files are renamed, so other files of one name must be the same file."""
    seen: dict[str, str] = {}
    return all(seen.setdefault(n, text) == text for source in sources for n, text in _part_files(source).items())


def probe(source: Source) -> Source:
    """A wrapper whose sweep reports, as each shape's key, what a dispatcher would see of the inputs."""
    return Source(files=_part_files(source) | {ENTRY: _PROBE.format(part=_module(source), signature=_SIGNATURE)})


def route(picks: Sequence[str], keys: Sequence[Hashable], times: Mapping[str, Sequence[float]]) -> dict[Hashable, str]:
    """A candidate for each key. Shapes that look alike to a dispatcher get the pick that suits them together."""
    table = {}
    for key in dict.fromkeys(keys):
        shapes = [shape for shape, other in enumerate(keys) if other == key]
        table[key] = min((picks[s] for s in shapes), key=lambda id: math.prod(times[id][s] for s in shapes))
    return table


def dispatcher(default: Source, table: Mapping[Hashable, Source]) -> Source:
    parts = {_module(source): source for source in (default, *table.values())}
    entry = _DISPATCHER.format(
        imports="".join(f"import {module}\n" for module in parts),
        rows="".join(f"    {key!r}: {_module(source)},\n" for key, source in table.items() if source != default),
        signature=_SIGNATURE,
        default=_module(default),
    )
    return Source(files={ENTRY: entry} | {n: text for part in parts.values() for n, text in _part_files(part).items()})


def _module(source: Source) -> str:
    return f"part_{source.hash[:8]}"


def _part_files(source: Source) -> dict[str, str]:
    return {f"{_module(source)}.py" if name == ENTRY else name: text for name, text in source.files.items()}
