"""The `kernel.py` that makes another venue's solution a candidate. It is plain code, which a search may edit."""

import contextlib
import re

from warpwright.candidates.definition import allocator, definition_of
from warpwright.candidates.solution import COMPILED, Flags, Solution, Spec
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source, Venue

FOLDER = "solution/"
MODEL_FILE = "model_new.py"
_MARK = "# Adapted from a solution: "

MODEL_ADAPTER = '''"""Calls the ModelNew of a KernelBench solution."""

import torch
from model_new import ModelNew

_model = None


def custom_kernel(data):
    global _model
    data = data if isinstance(data, (tuple, list)) else (data,)
    arguments = getattr(data[0], "init_inputs", None)  # a KernelBench problem passes its own model first
    inputs = data if arguments is None else data[1:]
    if _model is None:
        torch.manual_seed(42)  # as at the venue, the weights are not copied but drawn again
        device = next(value.device for value in inputs if isinstance(value, torch.Tensor))
        _model = ModelNew(*arguments or ()).to(device, torch.float32)
    return _model(*inputs)
'''
# For a module, whose user has weights of their own.
WEIGHT_ADAPTER = '''"""Calls the ModelNew of a KernelBench solution, with a copy of the given model's weights."""

import torch
from model_new import ModelNew

_model = None


def custom_kernel(data):
    global _model
    if _model is None:
        with torch.random.fork_rng([]), torch.device("cpu"):
            model = ModelNew(*data[0].init_inputs)
        own, given = model.state_dict(), data[0].state_dict()
        spare = [tensor for name, tensor in given.items() if name not in own]
        for name, tensor in own.items():  # by name, or else the next of the same shape
            fitting = [index for index, other in enumerate(spare) if other.shape == tensor.shape]
            weight = given[name] if name in given else spare.pop(fitting[0]) if fitting else tensor
            tensor.copy_(weight if weight.shape == tensor.shape else tensor)
        _model = model.to(next(value.device for value in data if isinstance(value, torch.Tensor)), torch.float32)
    return _model(*data[1:])
'''

_SIBLINGS = """import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent / "solution"))
"""
_FILES = """import hashlib
from pathlib import Path

import torch
{imports}

FOLDER = Path(__file__).parent / "solution"
FILES = sorted(path for path in FOLDER.rglob("*") if path.is_file())
SOURCES = [str(path) for path in FILES if path.suffix in {suffixes}]
NAME = "solution_" + hashlib.sha256(repr([path.read_bytes() for path in FILES]).encode()).hexdigest()[:12]
"""
_TORCH = """
run = load(
    NAME,
    SOURCES,
    extra_include_paths=[str(FOLDER){includes}],
    extra_cflags={flags.cflags},
    extra_cuda_cflags={flags.cuda_cflags},
    extra_ldflags={libraries},
    with_cuda={cuda},
).{symbol}
"""
_TVM_ARCHITECTURE = """major, minor = torch.cuda.get_device_capability()
os.environ["TVM_FFI_CUDA_ARCH_LIST"] = f"{major}.{minor}{'a' if major >= 9 else ''}"
"""
_TVM = """{architecture}

class CompileError(Exception):
    "The compiler's own messages."


try:
    library = tvm_ffi.cpp.build(
        NAME,
        cpp_files=[name for name in SOURCES if not name.endswith(".cu")],
        cuda_files=[name for name in SOURCES if name.endswith(".cu")],
        extra_include_paths=[str(FOLDER)],
        extra_ldflags={libraries},
    )
except RuntimeError as error:
    raise CompileError(str(error)) from None
module = tvm_ffi.load_module(library)
run = module.{symbol}
"""
_RETURNING = """def custom_kernel(data):
    return run(*data) if isinstance(data, (tuple, list)) else run(data)
"""
_DESTINATIONS = """{allocate}

def custom_kernel(data):
    outputs = allocate(data)
    run(*data, *outputs)
    return outputs if len(outputs) > 1 else outputs[0]
"""


def adapt(solution: Solution, venue: Venue | None) -> Source:
    """`venue` is the problem's. Only a solution that is given its outputs needs it."""
    spec, call = solution.spec, _RETURNING
    if spec.destinations:
        if venue is None or not definition_of(venue):
            raise UsageError(
                f"{spec.entry}::{spec.symbol} takes its outputs as arguments, and only a FlashInfer-Bench or "
                "SOL-ExecBench problem declares them: let it return them (destination_passing_style false)"
            )
        call = _DESTINATIONS.format(allocate=allocator(venue))
    loader = _python(solution) if spec.binding == "python" else _compiled(solution)
    files = {ENTRY: f"{_MARK}{spec.model_dump_json(exclude_defaults=True)}\n{loader}\n\n{call}"}
    return Source(files=files | {FOLDER + name: text for name, text in sorted(solution.files.items())})


def unadapted(source: Source, venue: Venue | None) -> Solution | None:
    """The solution that `source` was made from, with any edits to its files; None if the adapter was edited."""
    mark = source.files[ENTRY].partition("\n")[0]
    files = {name.removeprefix(FOLDER): text for name, text in source.files.items() if name.startswith(FOLDER)}
    with contextlib.suppress(ValueError, UsageError):
        solution = Solution(spec=Spec.model_validate_json(mark.removeprefix(_MARK)), files=files)
        if solution.spec.entry in files and adapt(solution, venue) == source:
            return solution
    return None


def uses_cuda(solution: Solution) -> bool:
    header = re.compile(r'#\s*include\s*[<"](cuda|cublas|cudnn|ATen/cuda/|c10/cuda/)')
    return any(name.endswith(".cu") or header.search(text) for name, text in solution.files.items())


def _python(solution: Solution) -> str:
    """FlashInfer-Bench imports the entry inside a package, and SOL-ExecBench from its own folder."""
    spec = solution.spec
    module = spec.entry.removesuffix(".py").replace("/", ".")
    alone = sum(name.endswith(".py") for name in solution.files) == 1
    relative = spec.dialect == "flashinfer" or any(re.search(r"(?m)^\s*from \.", t) for t in solution.files.values())
    head = "import torch\n" if alone or spec.dialect == "flashinfer" else _SIBLINGS
    module = f"solution.{module}" if alone or relative or module.partition(".")[0] == "kernel" else module
    return f"{head}\nrun = __import__({module!r}, fromlist=[{spec.symbol!r}]).{spec.symbol}\n"


def _compiled(solution: Solution) -> str:
    spec, cuda = solution.spec, uses_cuda(solution)
    optimise = [] if spec.dialect else ["-O3"]  # a solution JSON is built with its venue's flags
    flags = spec.flags or Flags(cflags=optimise, cuda_cflags=optimise, ld_flags=[])
    linked = [flag for flag in flags.ld_flags if cuda or flag != "-lcuda"]
    if spec.binding == "tvm-ffi" and cuda:
        code = "\n".join(solution.files.values())
        linked = [flag for flag, use in (("-lcuda", r"\bcu[A-Z]"), ("-lcublas", "cublas")) if re.search(use, code)]
    folders = ['f"-L{CUDA_HOME}/lib64"', 'f"-L{CUDA_HOME}/lib64/stubs"'] if cuda and linked else []
    libraries = f"[{', '.join([*folders, *map(repr, linked)])}]"
    toolkit = "from torch.utils.cpp_extension import "
    if spec.binding == "tvm-ffi":
        imports = "import tvm_ffi.cpp" + f"\nimport os\n{toolkit}CUDA_HOME" * cuda
        build = _TVM.format(architecture=_TVM_ARCHITECTURE * cuda, libraries=libraries, symbol=spec.symbol)
    else:
        imports = toolkit + "CUDA_HOME, " * bool(folders) + "load"
        cutlass = ', "/usr/local/cutlass/include", "/usr/local/cutlass/tools/util/include"'
        includes = cutlass * ("cutlass" in spec.languages)
        build = _TORCH.format(includes=includes, flags=flags, libraries=libraries, cuda=cuda, symbol=spec.symbol)
    return _FILES.format(imports=imports, suffixes=COMPILED) + build
