"""Imports the candidate. Only ever used inside the sandbox."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warpwright.evaluator.failure import CandidateFailure
from warpwright.records import ENTRY, Knobs


def load(names: list[str], knobs: Knobs) -> Callable[[Any], Any]:
    """Import the candidate afresh, so that nothing it planned for other knob values is left."""
    for name in names:
        sys.modules.pop(".".join(Path(name).with_suffix("").parts).removesuffix(".__init__"), None)
    vars(importlib.import_module("warpkit"))["trial"] = knobs
    function: Callable[[Any], Any] | None = vars(importlib.import_module(Path(ENTRY).stem)).get("custom_kernel")
    if not callable(function):
        raise CandidateFailure("compile_error", f"{ENTRY} does not define custom_kernel(data)")
    return function
