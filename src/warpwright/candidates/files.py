"""Reading a candidate from a file or a folder."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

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


def imports(files: Mapping[str, str], module: str) -> bool:
    """Whether any Python file has an import statement for the top-level `module`."""
    statement = re.compile(rf"(?:^|[;:])[ \t]*(?:from[ \t]+|import[ \t]+(?:[\w. \t]+,[ \t]*)*){module}\b", re.M)
    return any(statement.search(text) for name, text in files.items() if name.endswith(".py"))


def source_of(files: Mapping[str, str]) -> Source:
    """The files as a source, with a `task.py` if they import one and bring none."""
    task = {TASK_NAME: TASK_TEXT} if imports(files, "task") else {}
    return Source(files=dict(sorted((task | dict(files)).items())))


def read_source(path: Path | str) -> Source:
    """A Python file under any name, or a folder of text files."""
    path = Path(path)
    try:
        if path.is_dir():
            paths = _name_entry(path, {file.relative_to(path).as_posix(): file for file in _listing(path)})
        elif not path.exists():
            raise UsageError(f"there is no file or folder at {path}")
        elif path.suffix.lower() != ".py":
            raise UsageError(f"{path} is not a .py file: give one that defines custom_kernel, or a folder with one")
        else:
            paths = {ENTRY: path}
        if sum(file.stat().st_size for file in paths.values()) > MAX_BYTES:
            raise UsageError(f"{path} is too large: a candidate may have {MAX_BYTES:,} bytes")
        return source_of({name: _text(file) for name, file in paths.items()})
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error


def _text(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start})") from error


def _listing(folder: Path) -> list[Path]:
    files = list(islice(_walk(folder), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise UsageError(f"{folder} has too many files: a candidate may have {MAX_FILES}")
    return [file for file in files if file != folder / KIT.name]  # the evaluator supplies that one


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _name_entry(folder: Path, paths: dict[str, Path]) -> dict[str, Path]:
    scripts = [name for name in paths if name.endswith(".py") and "/" not in name and name != TASK_NAME]
    entries = [name for name in (ENTRY, "submission.py") if name in scripts][:1] or scripts
    if len(entries) != 1:
        raise UsageError(f"{folder} has no entry: name the file that defines custom_kernel {ENTRY}")
    return {ENTRY if name == entries[0] else name: path for name, path in paths.items()}
