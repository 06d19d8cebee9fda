"""A solution in FlashInfer-Bench's or SOL-ExecBench's sense: files, and a function in one of them."""

import ast
import posixpath
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel, Field, StrictBool

from warpwright.errors import UsageError
from warpwright.problems.text import parse_json, validated
from warpwright.records import Record

COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
_HEADERS = (".h", ".hpp", ".cuh")
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.S)
# Headers of the CUDA and ROCm toolkits and of Python, which some write in quotes.
_TOOLKIT = re.compile(
    r"(cuda|cublas|cudnn|cufft|curand|cusparse|cusolver|cutensor|cuComplex|nccl|nv|hip|roc|mma\.|cooperative_groups"
    r"|device_(launch_parameters|functions|types|atomic)|driver_|vector_(types|functions)|math_(constants|functions)"
    r"|library_types|sm_\d|omp\.|Python\.|std|float\.|\w+intrin\.).*"
)


class Flags(BaseModel):
    """SOL-ExecBench's `compile_options`, with that venue's defaults."""

    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class Spec(Record):
    """How to build and call a solution."""

    dialect: Literal["flashinfer", "sol"] | None = None  # None for bare files
    entry: str
    symbol: str
    binding: Literal["python", "torch", "tvm-ffi"]
    destinations: bool  # whether the outputs follow the inputs as arguments
    languages: tuple[str, ...] = ()
    dependencies: tuple[str, ...] = ()
    flags: Flags | None = None


class Solution(Record):
    spec: Spec
    files: dict[str, str]


class _File(BaseModel):
    path: str = Field(min_length=1)
    content: str | None = None


class _Spec(BaseModel):
    language: Literal["python", "triton", "cpp", "cuda", "tilelang"] | None = None
    languages: list[str] | None = None
    entry_point: str
    dependencies: list[str] = []
    destination_passing_style: StrictBool = True
    binding: Literal["torch", "tvm-ffi"] | None = None
    compile_options: Flags | None = None


class _Document(BaseModel):
    spec: _Spec
    sources: list[_File] = Field(min_length=1)


def from_json(path: Path, text: str, beside: Callable[[str], str]) -> Solution:
    """`beside` reads a file that lies next to the document, for a source that has no content."""
    document = validated(_Document, parse_json(text, path), path)
    files: dict[str, str] = {}
    for number, source in enumerate(document.sources):
        name = posixpath.normpath(source.path)
        if name.startswith("/") or name == "." or ".." in source.path.split("/") or "\0" in name:
            raise UsageError(f"{path}: sources[{number}].path: {source.path!r} is not a relative path without `..`")
        if any(f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/") for other in files):
            raise UsageError(f"{path}: sources[{number}].path: {source.path!r} clashes with an earlier source")
        try:
            content = source.content or beside(name)
            content.encode()
        except (UsageError, UnicodeError) as error:
            raise UsageError(f"{path}: sources[{number}].content is missing or not text: {error}") from None
        files[name] = re.sub(r"\r\n?", "\n", content.removeprefix("\ufeff"))
    solution = Solution(spec=_spec(path, document.spec, files), files=files)
    _require_headers(path, files)
    return solution


def _spec(path: Path, spec: _Spec, files: Mapping[str, str]) -> Spec:
    entry, _, symbol = spec.entry_point.partition("::")
    entry = posixpath.normpath(entry)
    if not symbol.isidentifier():
        raise UsageError(f"{path}: spec.entry_point: {spec.entry_point!r} is not of the form FILE::FUNCTION")
    if entry not in files:
        raise UsageError(f"{path}: spec.entry_point: {entry!r} is not among the sources")
    if not entry.endswith((".py", *COMPILED, *_HEADERS)):
        raise UsageError(f"{path}: spec.entry_point: {entry!r} is not a Python, C++ or CUDA file")
    if not (spec.language or spec.languages):
        raise UsageError(f"{path}: spec.language: Field required")
    if spec.language and (spec.language in ("cpp", "cuda")) == entry.endswith(".py"):
        raise UsageError(f"{path}: spec.language: {spec.language} does not fit the entry point {entry!r}")
    return Spec(
        dialect="flashinfer" if spec.language else "sol",
        entry=entry,
        symbol=symbol,
        binding="python" if entry.endswith(".py") else spec.binding or ("tvm-ffi" if spec.language else "torch"),
        destinations=spec.destination_passing_style,
        languages=(spec.language,) if spec.language else tuple(spec.languages or ()),
        dependencies=tuple(spec.dependencies),
        flags=spec.compile_options,
    )


def from_python(entry: str, files: Mapping[str, str]) -> Solution | None:
    """A file whose `run` has no solution JSON around it. One that returns nothing takes its outputs as arguments."""
    with warnings.catch_warnings(action="ignore"):  # of bad escapes
        body = ast.parse(files[entry]).body
    runs = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == "run"]
    if not runs:
        return None
    spec = Spec(entry=entry, symbol="run", binding="python", destinations=not _returns(runs[-1]))
    return Solution(spec=spec, files=dict(files))


def _returns(node: ast.AST) -> bool:
    if isinstance(node, ast.Return):
        return node.value is not None and ast.unparse(node.value) != "None"
    return any(_returns(child) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.FunctionDef))


def from_binding(path: Path, files: Mapping[str, str]) -> Solution:
    """C++ and CUDA files with no solution JSON: the function and its passing style are read from the binding."""
    _require_headers(path, files)
    code = {name: _uncommented(text) for name, text in files.items() if name.endswith(COMPILED + _HEADERS)}
    patterns: dict[Literal["torch", "tvm-ffi"], str] = {
        "torch": r'\.\s*def\s*\(\s*"(\w+)"\s*,\s*(?:torch::wrap_pybind_function\s*\(\s*)?&?\s*([\w:]*)',
        "tvm-ffi": r"\bTVM_FFI_DLL_EXPORT_TYPED_FUNC\s*\(\s*(\w+)\s*,\s*\(?\s*&?\s*([\w:]*)",
    }
    found = {
        match[1]: (name, binding, match[2].rpartition("::")[2])
        for name, text in code.items()
        for binding, pattern in patterns.items()
        for match in re.finditer(pattern, text)
    }
    if not found:
        raise UsageError(f"{path} has no binding: export `run` with PYBIND11_MODULE or TVM_FFI_DLL_EXPORT_TYPED_FUNC")
    if len(found) > 1 and "run" not in found:
        raise UsageError(f"{path} exports {', '.join(found)}: name one `run`, or give a solution JSON")
    symbol = "run" if "run" in found else next(iter(found))
    entry, binding, function = found[symbol]
    void = bool(function) and any(re.search(rf"\bvoid\s+{function}\s*\(", text) for text in code.values())
    spec = Spec(entry=entry, symbol=symbol, binding=binding, destinations=void or binding == "tvm-ffi")
    return Solution(spec=spec, files=dict(files))


def _uncommented(text: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)


def _require_headers(path: Path, files: Mapping[str, str]) -> None:
    """A compiler would take a minute to say this, and may stumble over a missing toolkit first."""
    names = {PurePosixPath(name).name for name in files}
    for name in (name for name in files if name.endswith(COMPILED)):
        depth = 0
        for directive, header in re.findall(r'(?m)^[ \t]*#[ \t]*(\w+)[ \t]*(?:"(.+?)")?', _uncommented(files[name])):
            depth += directive.startswith("if") - (directive == "endif")
            own = "/" not in header and header.endswith(_HEADERS + COMPILED) and not _TOOLKIT.fullmatch(header)
            if (
                directive == "include"
                and own
                and not (depth or header in names or Path("/usr/include", header).exists())
            ):
                where = path if path.name == name else f"{path}: {name}"
                raise UsageError(
                    f"{where} includes {header}, which is missing: give a folder or a solution JSON with all the files"
                )
