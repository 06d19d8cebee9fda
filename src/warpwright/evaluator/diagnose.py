"""Turns a candidate's exception into a status and a message that points at the candidate's own lines."""

import re
import subprocess
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from warpwright.evaluator.failure import CandidateFailure

_MAX_ERROR_LINES = 40
# `file(12): error` from NVRTC and nvcc, `file:12:5: error` from GCC and Clang.
_POSITION = re.compile(r"^(?P<file>[^\s(:]+)(?:\((?P<paren>\d+)\)|:(?P<colon>\d+)(?::\d+)?):", re.MULTILINE)
_CPU_ONLY = "This PyTorch was built without CUDA, so it cannot compile a CUDA extension: install a CUDA build."
_COMPILERS = {"CompileError", "CompilationError", "PTXASError", "OutOfResources"}


def diagnose(error: BaseException, folder: Path, names: list[str]) -> dict[str, str]:
    """The reply that reports `error`. `names` are the candidate's files in `folder`."""
    if isinstance(error, CandidateFailure):
        return {"failure": error.status, "message": error.message}
    files = {name: (folder / name).read_text(errors="replace").splitlines() for name in names}
    chain = list(_causes(error))
    compiler = [cause for cause in chain if _from_compiler(cause)]
    if not compiler:
        missing = isinstance(error, ImportError)
        status = "compile_error" if missing else "runtime_error"
        # PyTorch asks for the variable even where it would ignore it.
        cpu_only = "CUDA_HOME environment variable is not set" in str(error) and not torch.version.cuda
        message = _frames(error, folder, files) + (_CPU_ONLY if cpu_only else _summary(error))
    elif getattr(compiler[-1], "node", None) is not None:
        status, message = "compile_error", _triton(compiler[-1], chain[-1], files)
    else:
        text = _compiler_text(compiler[0], files)
        status, message = "compile_error", text if _POSITION.search(text) else _frames(error, folder, files) + text
    return {"failure": status, "message": message.replace(f"{folder}/", "").strip()}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _from_compiler(error: BaseException) -> bool:
    if isinstance(error, SyntaxError) or _COMPILERS & {kind.__name__ for kind in type(error).__mro__}:
        return True
    built = isinstance(error.__cause__, subprocess.CalledProcessError) and "Error building extension" in str(error)
    return built or "PassManager::run failed" in str(error)


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))


def _frames(error: BaseException, folder: Path, files: dict[str, list[str]]) -> str:
    own = {str(folder / name): name for name in files}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
    return "".join(f"{own[f.filename]}:{f.lineno}: in {f.name}\n    {f.line}\n" for f in frames[-6:])


def _triton(error: BaseException, root: BaseException, files: dict[str, list[str]]) -> str:
    fields = vars(error)
    lines, number = (fields["src"] or "").splitlines(), getattr(fields["node"], "lineno", 1)
    reason = fields["error_message"] or _summary(root)
    line = lines[number - 1].strip() if number <= len(lines) else ""
    return f"{_locate(lines, number, files) or 'a Triton kernel'}: {reason}\n    {line}"


def _compiler_text(error: BaseException, files: dict[str, list[str]]) -> str:
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename}:{error.lineno}: {error.msg}\n    {(error.text or '').strip()}"

    def relocate(match: re.Match[str]) -> str:
        compiled = Path(match["file"])
        text = compiled.read_text(errors="replace") if compiled.is_file() else getattr(error, "source", "")
        place = _locate(text.splitlines(), int(match["paren"] or match["colon"]), files)
        return f"{place}:" if place else match[0]

    lines = str(error).splitlines()
    # A build log starts with long command lines and warnings; what matters starts at the first error.
    first = next((i for i, line in enumerate(lines) if _is_error(line)), 0)
    return _POSITION.sub(relocate, "\n".join(line[:300] for line in lines[first : first + _MAX_ERROR_LINES]))


def _is_error(line: str) -> bool:
    return bool((_POSITION.match(line) and "error" in line) or re.match(r"\S*\bld: ", line))


def _locate(compiled: list[str], number: int, files: dict[str, list[str]]) -> str | None:
    """Where line `number` of a compiled text stands in the candidate: the match with the most neighbours in common."""
    if not 0 < number <= len(compiled) or not (wanted := compiled[number - 1].strip()):
        return None

    def agreement(lines: list[str], index: int) -> int:
        reach = range(-min(20, index, number - 1), min(20, len(lines) - index, len(compiled) - number + 1))
        return sum(lines[index + step].strip() == compiled[number - 1 + step].strip() for step in reach)

    matches = [
        (agreement(lines, index), f"{name}:{index + 1}")
        for name, lines in files.items()
        for index, line in enumerate(lines)
        if wanted in line
    ]
    return max(matches, key=lambda match: match[0])[1] if matches else None
