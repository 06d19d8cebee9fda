"""What is to be computed: the built-in problems and the loaders. Importing this does not import torch."""

import difflib
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from warpwright.errors import UsageError

if TYPE_CHECKING:
    from warpwright.problems.base import Problem

# Name to module, class and summary.
_TABLE = {
    "nvfp4-gemv": ("nvfp4_gemv", "Nvfp4Gemv", "Batched matrix-vector product in NVFP4 (GPU MODE, set for B200)"),
    "mxfp4-mm": ("mxfp4_mm", "Mxfp4Mm", "Quantise A to MXFP4 and multiply by MXFP4 weights (GPU MODE, set for MI355X)"),
    "gemm-n2048-k4096": ("gemm", "Gemm", "fp16 matrix product at 29 values of M (FlashInfer-Bench)"),
    "scale-align": ("scale_layouts", "ScaleAlign", "Transpose fp32 scales to a TMA-aligned layout (DeepGEMM)"),
    "ue8m0-pack": ("scale_layouts", "Ue8m0Pack", "Pack scale exponents four to a word, TMA-aligned (DeepGEMM)"),
    "ue8m0-pack-grouped": ("scale_layouts", "Ue8m0PackGrouped", "Pack scale exponents for groups along K (DeepGEMM)"),
}
BUILT_IN: dict[str, str] = {name: summary for name, (_, _, summary) in _TABLE.items()}


def resolve(problem: str) -> str:
    """A built-in problem's name, or the absolute path of a problem that exists."""
    if problem in BUILT_IN:
        return problem
    try:
        if problem:
            return str(Path(problem).resolve(strict=True))
    except (OSError, ValueError, RuntimeError):
        pass
    if "/" in problem or problem.endswith((".py", ".json", ".jsonl", ".yml")):
        raise UsageError(f"there is no problem file at {problem!r}")
    word = problem.lower().replace("_", "-")
    near = [name for name in BUILT_IN if word and word in name] or difflib.get_close_matches(word, BUILT_IN)
    hint = f"did you mean {' or '.join(near)}?" if near else f"give a path, or one of {', '.join(BUILT_IN)}"
    raise UsageError(f"unknown problem {problem!r}: {hint}")


def load(problem: str) -> "Problem":
    """The problem with this name or path. A problem file is executed."""
    problem = resolve(problem)
    if problem not in BUILT_IN:
        from warpwright.problems.paths import load_path

        return load_path(Path(problem))
    module, name, _ = _TABLE[problem]
    built_in: Problem = getattr(importlib.import_module(f"{__name__}.{module}"), name)()
    return built_in
