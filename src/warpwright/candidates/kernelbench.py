"""KernelBench's solution: one Python file that defines `ModelNew`."""

import re
import shlex

from warpwright.candidates.adapters import MODEL_ADAPTER, MODEL_FILE
from warpwright.candidates.bundle import embedded, standalone, table
from warpwright.candidates.order import Draft, Order
from warpwright.records import ENTRY

_FILE = '''"""A KernelBench solution. The kernel is in FILES, because Triton and compilers need real files."""

import torch

FILES = {files}

{helpers}

_modules = Private(unpack(FILES))
_kernel = _modules.load("kernel").custom_kernel


class ModelNew(torch.nn.Module):
{body}'''
_WITH_MODEL = """    def __init__(self, *arguments):
        super().__init__()
        self.model = _modules.load("_problem").Model(*arguments)  # it holds the weights
        self.model.init_inputs = list(arguments)

    def forward(self, *inputs):
        return _kernel((self.model, *inputs))
"""
_WITHOUT_MODEL = """    def forward(self, *inputs):
        return _kernel({data})
"""
# The venue's names for the generations that it compiles extensions for.
_GENERATIONS = {"sm_80": "Ampere", "sm_89": "Ada", "sm_90": "Hopper", "sm_100": "Blackwell"}
# What the venue's optional static check holds against a file.
_OBJECTIONS = {r"\btry\s*:|\bexcept\b": "`try`", r"\bpass\b": "`pass`", r"\b(threading|multiprocessing)\b": "threads"}


def render(order: Order) -> Draft:
    own = order.brief.venue if order.brief.venue and order.brief.venue.name == "kernelbench" else None
    files = standalone(order.source, order.brief.venue)
    if files.keys() == {ENTRY, MODEL_FILE} and files[ENTRY] == MODEL_ADAPTER:
        text = files[MODEL_FILE]
    else:
        body = _WITH_MODEL if own else _WITHOUT_MODEL.format(data="inputs" if order.takes_tuple else "inputs[0]")
        files |= {"_problem.py": own.details["source"]} if own else {}
        text = _FILE.format(files=table(files), helpers=embedded("unpack", "private"), body=body)
    code = re.sub(r"(#|//).*", "", text)
    backend = "triton" if "@triton." in code else "hip" if order.hardware.kind == "hip" else "cuda"
    options = {
        "ref_origin": "local",
        "ref_arch_src_path": (order.location if own else None) or "PROBLEM.py",
        "kernel_src_path": order.path.absolute(),
        "eval_mode": "local",
        "backend": backend,
    }
    if order.hardware.arch in _GENERATIONS:
        options["gpu_arch"] = f"['{_GENERATIONS[order.hardware.arch]}']"
    command = shlex.join(
        ["python", "scripts/run_and_check.py", *(f"{name}={value}" for name, value in options.items())]
    )
    found = [what for pattern, what in _OBJECTIONS.items() if re.search(pattern, code)]
    if backend != "triton" and not ("__global__" in code and re.search("load_inline|cpp_extension", code)):
        found.append("neither a Triton kernel nor a CUDA extension")
    note = f"KernelBench's optional static check refuses this file, which has {' and '.join(found)}"
    return Draft(text, command, [f"{note}: check_kernel=False leaves that check out."] if found else [])
