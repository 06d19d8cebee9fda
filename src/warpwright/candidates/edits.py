"""Turn a model's reply into a source: whole files in fenced blocks, or search-and-replace edits."""

import re
import textwrap
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import PurePosixPath

from pydantic import ValidationError

from warpwright.records import ENTRY, Source

MAX_REPLY_CHARS = 1_000_000

_THINKING = re.compile(r"<(think|thinking)>.*?(?:</\1>|\Z)", re.S)
_THINKING_END = re.compile(r"\A.*</think>", re.S)  # some chat templates put the opening tag in the prompt
_FENCE = re.compile(r"\s*(`{3,})([^`]*)")
_NAME = re.compile(r"[\w./-]+\.(?:py|cu|cuh|h|hpp|c|cc|cpp|hip|ptx|inc|txt|json)\b")
_DEFINES_ENTRY = re.compile(r"^(?:def custom_kernel\b|custom_kernel\s*=|from .* import .*\bcustom_kernel\b)", re.M)
_IMPORTS = re.compile(r"^(?:import|from) ", re.M)
_SEARCH, _DIVIDER, _REPLACE = (re.compile(rf"\s*{p}\s*") for p in ("<{5,9} ?SEARCH", "={7}", ">{5,9} ?REPLACE"))


class EditError(Exception):
    """The reply gives no new source. The message is for the model that wrote it."""


@dataclass(frozen=True)
class _Step:
    name: str | None
    text: str
    search: str | None = None  # None: `text` is a fenced block


def answer(reply: str) -> str:
    """A reply without its reasoning, whose drafts are not the answer."""
    text = reply.removeprefix("\ufeff").replace("\r\n", "\n")
    return _THINKING_END.sub("", _THINKING.sub("", text))


def labelled(reply: str, label: str) -> str:
    """The text of a line such as `IDEA: ...`, or an empty string."""
    found = re.search(rf"^[#*_> ]{{0,8}}{label}[*_ ]{{0,4}}:[*_ ]*(.+)", answer(reply), re.M | re.I)
    return " ".join(found[1].split())[:300] if found else ""


def apply(reply: str, parent: Source) -> Source:
    """The source that `reply` makes of `parent`. Either all of it applies, or `EditError` says why not."""
    if len(reply) > MAX_REPLY_CHARS:
        raise EditError(f"the reply is longer than {MAX_REPLY_CHARS:,} characters")
    text = answer(reply)
    if not text.strip():
        raise EditError("the reply ended while still reasoning" if reply.strip() else "the reply is empty")
    steps = _steps(text.split("\n"))
    patching = any(step.search is not None for step in steps)
    before = {name: body.replace("\r\n", "\n") for name, body in parent.files.items()}
    files, written, edits = dict(before), set(), 0
    for step in steps:
        if step.search is not None:
            edits += 1
            _edit(files, step.name, step.search, step.text, edits)
        elif name := _file_for(step, patching):
            files[name] = step.text
            written.add(name)
    if not written and not patching:
        raise EditError("the reply has no edit and no code block that defines custom_kernel")
    if files.keys() == before.keys() and all(_same(files[name], before[name]) for name in files):
        raise EditError("the reply changes nothing")
    try:
        return Source(files=_in_use(files, written) if ENTRY in written else files)
    except ValidationError as error:
        raise EditError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _steps(lines: list[str]) -> list[_Step]:
    """The edits and the fenced blocks that hold no edit, in order."""
    steps: list[_Step] = []
    name: str | None = None
    block: list[str] = []
    fence, holds_edit = "", False
    rest = iter(lines)
    for line in rest:
        mark = _FENCE.fullmatch(line)
        if _SEARCH.fullmatch(line):
            if fence and block:
                name = _name_line(block[-1]) or name
            parts: list[list[str]] = [[]]
            for inner in rest:
                if _REPLACE.fullmatch(inner) or _SEARCH.fullmatch(inner):
                    break
                if _DIVIDER.fullmatch(inner):
                    parts.append([])
                else:
                    parts[-1].append(inner)
            else:
                raise EditError("the reply ends inside an edit")
            if len(parts) != 2 or _SEARCH.fullmatch(inner):
                raise EditError("an edit needs exactly one ======= line between SEARCH and REPLACE")
            steps.append(_Step(name, "\n".join(parts[1]), "\n".join(parts[0])))
            holds_edit = True
        elif fence and mark and mark[1].startswith(fence) and not mark[2].strip():
            if not holds_edit:
                steps.append(_Step(name, _dedent("\n".join(block) + "\n")))
            fence, name = "", None
        elif fence:
            block.append(line)
        elif mark:
            named = _NAME.search(mark[2][:200])
            fence, block, holds_edit, name = mark[1], [], False, named[0] if named else name
        elif line.strip():
            name = _name_line(line)
    if fence and not holds_edit:
        raise EditError("the reply ends inside a code block")
    return steps


def _dedent(block: str) -> str:
    """A block in a Markdown list is indented as a whole."""
    return textwrap.dedent(block) if block.startswith(" ") else block


def _name_line(line: str) -> str | None:
    """The file that a line names, if it says nothing else."""
    bare = line.strip("#*`: \t").removeprefix("File").removeprefix("file").strip("*`: ")
    return bare if _NAME.fullmatch(bare[:200]) else None


def _file_for(block: _Step, patching: bool) -> str | None:
    """The file that a block replaces. Fragments that only illustrate the answer replace none."""
    if block.name not in (None, ENTRY):
        return block.name
    whole = _DEFINES_ENTRY.search(block.text) and (block.name or not patching or _IMPORTS.search(block.text))
    return ENTRY if whole else None


def _same(one: str, other: str) -> bool:
    """Equal but for trailing spaces."""
    pairs = zip_longest(one.split("\n"), other.split("\n"), fillvalue="")
    return all(left.rstrip() == right.rstrip() for left, right in pairs)


def _edit(files: dict[str, str], name: str | None, search: str, replacement: str, number: int) -> None:
    if not search.strip():
        raise EditError(f"edit {number} has no SEARCH text")
    if name is not None and name not in files:
        raise EditError(f"edit {number} is for {name}, which does not exist")
    names = [name] if name else list(files)
    lines = r"[ \t]*\n".join(re.escape(line.rstrip()) for line in search.split("\n"))
    # Whole lines first, so that `n = 1` does not also match inside `n = 16`. The look-ahead finds overlaps too.
    for pattern in (rf"^(?=({lines}[ \t]*$))", f"(?=({re.escape(search)}))"):
        found = [(file, match.span(1)) for file in names for match in re.finditer(pattern, files[file], re.M)]
        if found:
            break
    if len(found) != 1:
        where = f"occurs {len(found)} times; add lines that make it unique" if found else "is not in the source"
        raise EditError(f"the SEARCH text of edit {number}, starting {search.strip().splitlines()[0][:80]!r}, {where}")
    file, (start, end) = found[0]
    head, tail = files[file][:start], files[file][end:]
    if not replacement and head[-1:] in ("", "\n"):
        tail = tail.removeprefix("\n")
    files[file] = head + replacement + tail


def _in_use(files: dict[str, str], written: set[str]) -> dict[str, str]:
    """After a rewrite, the parent's other files stay only if something that stays names them."""
    kept = set(written)
    while more := {
        name
        for name in files.keys() - kept
        for part in (PurePosixPath(name).stem, *PurePosixPath(name).parts[:-1])
        if any(part in files[other] for other in kept)
    }:
        kept |= more
    return {name: text for name, text in files.items() if name in kept}
