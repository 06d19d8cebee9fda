"""Reading a candidate from a file or a folder, in any venue's format."""

import os
import re
import symtable
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from warpwright import problems
from warpwright.candidates.adapters import MODEL_ADAPTER, MODEL_FILE, adapt
from warpwright.candidates.solution import COMPILED, Solution, from_binding, from_json, from_python
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source

MAX_BYTES = 1_000_000
MAX_FILES = 100

KIT = Path(__file__).with_name("warpkit.py")
TASK_NAME = "task.py"
TASK_TEXT = '''"""The type names that GPU MODE submissions import."""

from typing import Any

input_t = output_t = TestSpec = Any
'''
_NO_ENTRIES = (TASK_NAME, "setup.py", "reference.py")  # a problem's folder may hold a solution too
_ENTRY_POINTS = ("custom_kernel", "ModelNew", "run")  # GPU MODE's, KernelBench's, and the other two venues'


def imports(files: Mapping[str, str], module: str) -> bool:
    """Whether any Python file has an import statement for the top-level `module`."""
    statement = re.compile(rf"(?:^|[;:])[ \t]*(?:from[ \t]+|import[ \t]+(?:[\w. \t]+,[ \t]*)*){module}\b", re.M)
    return any(statement.search(text) for name, text in files.items() if name.endswith(".py"))


def read_source(path: Path | str, problem: str | None = None) -> Source:
    """A solution in any venue's format, as a candidate. `problem` is loaded only if it must declare the outputs."""
    found = read(path)
    if isinstance(found, Source):
        return found
    return adapt(found, problems.load(problem).venue if problem and found.spec.destinations else None)


def read(path: Path | str) -> Source | Solution:
    """A Python, JSON, C++ or CUDA file, or a folder. A `Solution` has yet to be adapted to its problem."""
    path = Path(path)
    try:
        if not path.exists():
            raise UsageError(f"there is no file or folder at {path}")
        if path.is_dir():
            return _folder(path)
        if path.suffix.lower() == ".json":
            return _document(path)
        if path.suffix.lower() == ".py":
            return _python(path, "main.py", _texts(path, {"main.py": path}))
        if path.suffix not in COMPILED:
            raise UsageError(f"{path} is not a .py file, a solution JSON, a C++ or CUDA file, or a folder")
        return from_binding(path, _texts(path, {path.name: path}))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error


def _folder(folder: Path) -> Source | Solution:
    entry = next((name for name in (ENTRY, "submission.py") if (folder / name).is_file()), None)
    if entry and (folder / "task.yml").exists():  # the rest of a GPU MODE task's folder is the problem's
        return read(folder / entry)
    documents = [*folder.glob("solution.json")] or sorted(folder.glob("solution*.json"))
    if documents and not (entry and "custom_kernel" in _texts(folder, {entry: folder / entry})[entry]):
        if len(documents) > 1:
            raise UsageError(f"{folder} has several solutions: give one, such as {documents[0]}")
        return _document(documents[0])
    files = _texts(folder, {name: _inside(folder, name) for name in _listing(folder)})
    scripts = [name for name in files if name.endswith(".py") and "/" not in name and name not in _NO_ENTRIES]
    if not scripts and any(name.endswith(COMPILED) for name in files):
        return from_binding(folder, files)
    points = {name: _entry_point(files[name]) for name in scripts}
    ranked = [[name for name in scripts if points[name] == point] for point in _ENTRY_POINTS]
    entries = next(filter(None, ranked), scripts)
    entry = next((name for name in (ENTRY, "submission.py", "main.py") if name in entries), None)
    if entry is None and len(entries) != 1:
        raise UsageError(f"{folder} has no entry: put custom_kernel in a file named {ENTRY}")
    return _python(folder, entry or entries[0], files)


def _python(path: Path, entry: str, files: dict[str, str]) -> Source | Solution:
    """What the entry defines tells the venue. With none of the three, the evaluator asks for `custom_kernel`."""
    point = _entry_point(files[entry])
    if point == "run" and (solution := from_python(entry, files)):
        return solution
    name, adapter = (MODEL_FILE, {ENTRY: MODEL_ADAPTER}) if point == "ModelNew" else (ENTRY, {})
    text = files.pop(entry)
    if clash := {name, ENTRY} & set(files):
        raise UsageError(f"{path} has its entry in {entry}, so it cannot also have a {min(clash)}: rename that file")
    return Source(files=dict(sorted((files | adapter | {name: text}).items())))


def _entry_point(text: str) -> str | None:
    """The first of the venues' names that this module defines."""
    if not re.search(r"\b(ModelNew|run)\b", text):  # the usual case needs no parsing
        return _ENTRY_POINTS[0] if _ENTRY_POINTS[0] in text else None
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes
            symbols = symtable.symtable(text, ENTRY, "exec").get_symbols()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return next((name for name in _ENTRY_POINTS if name in defined), None)


def _document(path: Path) -> Solution:
    def beside(name: str) -> str:
        return _texts(path, {name: _inside(path.parent, name)})[name]

    # Escapes make the document larger than its sources.
    solution = from_json(path, _texts(path, {"": path}, 3 * MAX_BYTES)[""], beside)
    if len(solution.files) > MAX_FILES or sum(len(text.encode()) for text in solution.files.values()) > MAX_BYTES:
        raise UsageError(f"{path} is too large: a candidate may have {MAX_BYTES:,} bytes in {MAX_FILES} files")
    return solution


def _inside(folder: Path, name: str) -> Path:
    """A solution may be a stranger's, and its files go to the model and into exports."""
    if any(part.startswith(".") for part in name.split("/")):
        raise UsageError(f"{folder / name} is hidden, and is not read")
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise UsageError(f"{folder / name} is a link that leads out of {folder}: put a copy there")
    return folder / name


def _texts(path: Path, paths: Mapping[str, Path], limit: int = MAX_BYTES) -> dict[str, str]:
    if sum(file.stat().st_size for file in paths.values() if file.exists()) > limit:
        raise UsageError(f"{path} is too large: a candidate may have {MAX_BYTES:,} bytes")
    return {name: _text(file) for name, file in paths.items()}


def _text(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start})") from error


def _listing(folder: Path) -> list[str]:
    files = list(islice(_walk(folder), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise UsageError(f"{folder} has too many files: a candidate may have {MAX_FILES}")
    names = (file.relative_to(folder).as_posix() for file in files)
    return [name for name in names if name != KIT.name]  # the evaluator supplies that one


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (Path(parent, name) for name in names if not name.startswith("."))
