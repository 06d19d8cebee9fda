"""A source as text that needs nothing of ours and can still be read."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path

from warpwright.candidates.excerpt import excerpt
from warpwright.candidates.files import KIT, TASK_NAME, TASK_TEXT, imports
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source, Venue

_ONLY_KNOBS = re.compile(r"^import warpkit$|^from warpkit import choose$|\bwarpkit\.choose\b", re.M)
_BESIDE = """
def _beside(files):
{unpack}

    import sys

    folder = str(unpack(files))
    sys.path.insert(0, folder)
    sys.modules.pop("warpkit", None)  # the copy below is the one to use
    return folder


__file__ = _beside({files}) + "/{entry}"  # so that paths relative to this file find the others

# The kernel.

"""


def with_kit(source: Source) -> dict[str, str]:
    """The source's files, and as much of the kit as they use."""
    mention = re.compile(rf"\b{KIT.stem}\b")
    texts = [text for text in source.files.values() if mention.search(text)]
    if not texts or any(name.endswith(f"/{KIT.name}") for name in source.files):  # an export, read back, has its own
        return dict(source.files)
    kit = KIT.read_text(encoding="utf-8")
    compiles = any(mention.search(_ONLY_KNOBS.sub("", text)) for text in texts)
    return source.files | {KIT.name: kit if compiles else excerpt(kit, ["choose"])}


def standalone(source: Source, venue: Venue | None) -> dict[str, str]:
    """The same, with the GPU MODE task's modules if they are imported, for a place that does not have them."""
    support: dict[str, str] = {TASK_NAME: TASK_TEXT} | (venue.details.get("files", {}) if venue else {})
    files = with_kit(source)
    while more := {n: text for n, text in support.items() if n not in files and imports(files, n.removesuffix(".py"))}:
        files |= more
    return files


def embedded(*modules: str) -> str:
    """The text of these modules of `embedded/`, under one list of imports."""
    texts = [
        Path(__file__).with_name("embedded").joinpath(f"{name}.py").read_text(encoding="utf-8") for name in modules
    ]
    plain = sorted({line for text in texts for line in re.findall(r"^import .*\n", text, re.M)})
    bodies = [re.sub(r"(?m)^(import|from warpwright)\b.*\n", "", text).strip() for text in texts]
    return "\n\n".join(["".join(plain), *(f"{body}\n" for body in bodies)])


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
    unpack = re.sub(r"(?m)^(?=.)", "    ", embedded("unpack").replace("\n\n\n", "\n\n").rstrip())
    return "".join([*lines[:split], _BESIDE.format(unpack=unpack, files=table(others), entry=ENTRY), *lines[split:]])


def table(files: Mapping[str, str]) -> str:
    """A Python literal for files by name."""
    return "{\n" + "".join(f"{name!r}: {literal(text)},\n" for name, text in files.items()) + "}"


def literal(text: str) -> str:
    """A Python literal for `text` that keeps its lines, and needs no escapes if a raw string can hold it."""
    if not re.search(r"[\r\0]", text) and not text.endswith(("\\", "'", '"')):
        for quotes in ("'''", '"""'):
            if quotes not in text:
                return f"r{quotes}{text}{quotes}"
    escaped = text.replace("\\", "\\\\").replace("\r", "\\r").replace("\0", "\\x00")
    return "'''" + re.sub(r"'(?='|\Z)", r"\\'", escaped) + "'''"
