"""Exports for FlashInfer-Bench and SOL-ExecBench: a solution JSON."""

import json
import shlex
from typing import Any

from warpwright.candidates.adapters import unadapted, uses_cuda
from warpwright.candidates.bundle import embedded, standalone
from warpwright.candidates.definition import definition_of
from warpwright.candidates.files import imports
from warpwright.candidates.order import Draft, Order, identifier
from warpwright.candidates.solution import COMPILED, Solution, Spec
from warpwright.errors import UsageError
from warpwright.records import ENTRY

AUTHOR = "warpwright"
_MAIN = '''"""Calls custom_kernel in kernel/kernel.py."""

{private}

custom_kernel = Private(pathlib.Path(__file__).parent / "kernel").load("kernel").custom_kernel


def run(*inputs):
    return custom_kernel({data})
'''


def flashinfer(order: Order) -> Draft:
    solution = _original(order)
    if not (solution and _suits_flashinfer(solution)):
        solution = _wrapped(order)
    spec = solution.spec
    if spec.binding == "python":
        language = next((name for name in ("tilelang", "triton") if imports(solution.files, name)), "python")
        fields = {"language": language}
    else:
        fields = {"language": "cuda" if uses_cuda(solution) else "cpp", "binding": spec.binding}
    document = _document(order, solution, fields | {"target_hardware": [order.hardware.name]})
    definition, name = document["definition"], document["name"]
    kind = (definition_of(order.brief.venue) or {}).get("op_type") or "other"
    dataset = '"${FIB_DATASET_PATH:?}"'
    place = shlex.quote(f"/solutions/{AUTHOR}/{identifier(kind)}/{identifier(definition)}/{name}.json")
    command = (
        f"install -Dm644 {shlex.quote(str(order.path))} {dataset}{place} && flashinfer-bench run --local {dataset}"
    )
    return Draft(_text(document), f"{command} {shlex.join(['--definitions', definition, '--solutions', name])}")


def sol(order: Order) -> Draft:
    solution, notes = _original(order), []
    if not (solution and _suits_sol(solution)):
        if order.mentions(r"\bcpp_extension\b|\btvm_ffi\b"):
            raise UsageError(
                "SOL-ExecBench does not let Python build an extension, and this kernel does: evaluate its C++ and CUDA "
                "files as one flat folder with a PyTorch binding, and export that"
            )
        solution = _wrapped(order)
        if order.mentions(r"\bwarpkit\.(cuda|cpp)\b"):
            notes.append(
                "This kernel compiles itself at run time. SOL-ExecBench allows that, but asks for C++ solutions."
            )
    spec = solution.spec
    fields: dict[str, Any] = {"target_hardware": ["B200" if order.hardware.arch == "sm_100" else "LOCAL"]}
    guess = "cuda_cpp" if spec.binding != "python" else "triton" if imports(solution.files, "triton") else "pytorch"
    fields["languages"] = spec.languages if spec.dialect == "sol" else [guess]
    if spec.binding == "torch":
        fields["binding"] = "torch"
        plain = None if spec.dialect else {"cflags": ["-O3"], "cuda_cflags": ["-O3"], "ld_flags": []}
        fields["compile_options"] = spec.flags.model_dump() if spec.flags else plain
    own = order.location if order.brief.venue and order.brief.venue.name == "sol" else None
    command = shlex.join(["sol-execbench", own or "PROBLEM_FOLDER", "--solution", str(order.path)])
    return Draft(_text(_document(order, solution, fields)), command, notes)


def _original(order: Order) -> Solution | None:
    """The solution that the candidate came as, unless it leans on a module that only the evaluator supplies."""
    alone = standalone(order.source, order.brief.venue) == order.source.files
    return unadapted(order.source, order.brief.venue) if alone else None


def _suits_flashinfer(solution: Solution) -> bool:
    """That venue takes no compiler flags, does not clear outputs, and imports a file's siblings relatively."""
    spec = solution.spec
    alone = len(solution.files) == 1 and spec.binding == "python"
    return spec.dialect == "flashinfer" or (not spec.dialect and (alone or spec.entry.endswith(COMPILED)))


def _suits_sol(solution: Solution) -> bool:
    """That venue has only PyTorch's binding, compiles only the top folder, and imports siblings by their names."""
    spec = solution.spec
    if spec.binding == "python":
        return spec.dialect == "sol" or len(solution.files) == 1
    return spec.binding == "torch" and not any("/" in name and name.endswith(COMPILED) for name in solution.files)


def _wrapped(order: Order) -> Solution:
    files = {f"kernel/{name}": text for name, text in standalone(order.source, order.brief.venue).items()}
    main = _MAIN.format(private=embedded("private"), data="inputs" if order.takes_tuple else "inputs[0]")
    spec = Spec(entry="main.py", symbol="run", binding="python", destinations=False)
    return Solution(spec=spec, files={"main.py": main, f"kernel/{ENTRY}": ""} | files)


def _document(order: Order, solution: Solution, fields: dict[str, Any]) -> dict[str, Any]:
    spec = solution.spec
    definition = order.venue.leaderboard if order.venue else identifier(order.brief.name)
    return {
        "name": f"{AUTHOR}_{identifier(definition)}_{order.id}",
        "definition": definition,
        "author": AUTHOR,
        "description": f"Candidate {order.id} of {order.brief.name}, for {order.hardware.name}.",
        "spec": fields
        | {
            "entry_point": f"{spec.entry}::{spec.symbol}",
            "dependencies": spec.dependencies,
            "destination_passing_style": spec.destinations,
        },
        # Neither schema allows an empty file.
        "sources": [{"path": name, "content": text or "\n"} for name, text in solution.files.items()],
    }


def _text(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"
