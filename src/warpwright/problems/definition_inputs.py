"""The inputs of a FlashInfer-Bench or SOL-ExecBench workload, drawn from the distributions that its venue uses."""

import math
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warpwright.errors import UsageError
from warpwright.problems.definitions import Spec
from warpwright.problems.formats import encode_e2m1

_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_NORM = r"norm_{0}|.*(norm\d*)_{0}"


def dtype_of(spec: Spec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "float4_e2m1fn_x2" if spec.dtype == "float4_e2m1" else spec.dtype)
    return dtype


def size_of(spec: Spec, sizes: dict[str, int]) -> list[int]:
    return [sizes[axis] if axis in sizes else int(axis) for axis in spec.shape or []]


def plain_random(size: list[int], dtype: torch.dtype, device: str) -> Tensor:
    if dtype == torch.bool:
        return torch.randint(2, size, dtype=dtype, device=device)
    if not dtype.is_floating_point:
        limit = 128 if dtype == torch.int8 else 1024
        return torch.randint(-limit, limit, size, dtype=dtype, device=device)
    if dtype.itemsize > 1:
        # On the CPU, PyTorch draws only fp32 with vector instructions.
        return torch.randn(size, dtype=torch.float32 if device == "cpu" else dtype, device=device).to(dtype)
    values = torch.randn(size, device=device)
    if dtype != torch.float4_e2m1fn_x2:
        return values.clamp_(-2, 2).to(dtype)
    return encode_e2m1(values).view(dtype)


def named_random(name: str, spec: Spec, size: list[int], device: str) -> Tensor:
    """SOL-ExecBench guesses from an input's name what it holds."""
    dtype, about = dtype_of(spec), (spec.description or "").lower()
    values = plain_random(size, dtype, device)
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return values
    square = len(size) > 1 and size[-1] == size[-2]
    if re.fullmatch(_NORM.format("weight"), name):
        return values.fill_(1)
    if re.fullmatch(_NORM.format("bias"), name):
        return values.zero_()
    if square and (name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)):
        return values.fill_(torch.finfo(dtype).min).triu_(1)
    binary = re.search(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked", about)
    if re.fullmatch(r"(x|text|aspect_ratio|drop|attention)_mask", name) or (name.endswith("_mask") and binary):
        return values.random_(2)
    if re.fullmatch(r"(cos|sin)(_cached)?|rope_(cos|sin)", name):
        angles = values.clamp_(-math.pi, math.pi)
        return angles.cos_() if "cos" in name else angles.sin_()
    if re.fullmatch(r"(.*_)?(r?std|var)\d*|variance\d*|.*_variance", name):
        return values.abs_().add_(0.1)
    if name in _DECAYS:
        values.uniform_(*_DECAYS[name])
        return values.cumsum(-1) if name == "A_cumsum" else values
    if re.fullmatch(r"(attn|attention|routing)_weights", name) or ("softmax" in about and "output" in about):
        return values.float().softmax(-1).to(dtype)
    if len(size) > 1 and re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name):
        return values.div_(math.sqrt(size[-1]))
    return values


def stored(path: Path, key: str, size: list[int], dtype: torch.dtype) -> Tensor:
    """One tensor of a safetensors file, on the CPU."""
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise UsageError(f"{path}: is a Git LFS pointer; run `git lfs pull` in its repository")
        with safe_open(path, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(key)
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path}: cannot read the tensor {key!r}: {error}") from error
    if (list(tensor.shape), tensor.dtype) != (size, dtype):
        found = f"{tensor.dtype} {list(tensor.shape)}"
        raise UsageError(f"{path}: the tensor {key!r} is {found}, but the definition needs {dtype} {size}")
    return tensor
