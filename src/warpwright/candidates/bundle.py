"""A source as one Python file that needs nothing of ours and can still be read."""

import ast
import re
from collections.abc import Mapping

from warpwright.candidates.files import KIT, TASK_NAME, TASK_TEXT
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source

_UNPACK = '''
def _unpack(files):
    """Write the kernel's other files to a temporary folder: Triton and compilers need real files."""
    import pathlib, sys, tempfile

    folder = tempfile.TemporaryDirectory(prefix="kernel-")
    for name, text in files.items():
        path = pathlib.Path(folder.name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    sys.path.insert(0, folder.name)
    sys.modules.pop("warpkit", None)  # the copy below is the one to use
    return folder


_unpacked = _unpack({{
{files}}})
__file__ = _unpacked.name + "/{entry}"  # so that paths relative to this file find them

# The kernel.

'''


def companions(source: Source) -> dict[str, str]:
    """The files that the entry needs: the source's others, and the kit if it is used. A venue has its own `task.py`."""
    files = {name: text for name, text in source.files.items() if (name, text) != (TASK_NAME, TASK_TEXT)}
    if any(re.search(rf"\b{KIT.stem}\b", text) for text in files.values()):
        files[KIT.name] = KIT.read_text(encoding="utf-8")
    del files[ENTRY]
    return files


def bundle(entry: str, others: Mapping[str, str]) -> str:
    """`entry` as it is, after code that unpacks the `others`."""
    if not others:
        return entry
    try:
        statements = ast.parse(entry).body
    except SyntaxError as error:
        raise UsageError(f"{ENTRY} is not valid in this Python: line {error.lineno}: {error.msg}") from error
    futures = [node for node in statements if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    split = futures[-1].end_lineno if futures else 0  # nothing may run before a __future__ import
    lines = [line + "\n" for line in entry.removesuffix("\n").split("\n")]
    files = "".join(f"{name!r}: {literal(text)},\n" for name, text in others.items())
    return "".join([*lines[:split], _UNPACK.format(files=files, entry=ENTRY), *lines[split:]])


def literal(text: str) -> str:
    """A Python literal for `text` that keeps its lines, and needs no escapes if a raw string can hold it."""
    if not re.search(r"[\r\0]", text) and not text.endswith(("\\", "'", '"')):
        for quotes in ("'''", '"""'):
            if quotes not in text:
                return f"r{quotes}{text}{quotes}"
    escaped = text.replace("\\", "\\\\").replace("\r", "\\r").replace("\0", "\\x00")
    return "'''" + re.sub(r"'(?='|\Z)", r"\\'", escaped) + "'''"
