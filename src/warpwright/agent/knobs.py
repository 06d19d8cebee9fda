"""Read and rewrite a candidate's `KNOBS` and `TUNED` without running it."""

import ast
import contextlib
import functools
import math
import warnings
from collections.abc import Hashable
from typing import Any

from warpwright.records import ENTRY, Knobs, Source

Space = dict[str, list[Any]]
Tuned = dict[Hashable, Knobs]

_NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError)


def space(source: Source) -> Space:
    """The declared values of each knob, default first; empty unless the tuner can both read and write them."""
    knobs = _value(source, "KNOBS")
    if not isinstance(knobs, dict) or not isinstance(_value(source, "TUNED"), dict):
        return {}
    return {
        name: list(dict.fromkeys(values))
        for name, values in knobs.items()
        if isinstance(name, str) and isinstance(values, list | tuple) and values and all(map(_is_scalar, values))
    }


def size(knobs: Space) -> int:
    return math.prod(map(len, knobs.values()))


def tuned(source: Source) -> Tuned:
    table = _value(source, "TUNED")
    return {key: row for key, row in table.items() if isinstance(row, dict)} if isinstance(table, dict) else {}


def parse_key(text: str | None) -> tuple[Hashable] | None:
    """The key whose `repr` a candidate reported, boxed because None is a key too; None unless it is a literal."""
    if text is None or len(text) > 2000:
        return None
    try:
        key = ast.literal_eval(text)
        hash(key)
        return (key,) if ast.literal_eval(repr(key)) == key else None
    except _NOT_A_LITERAL:
        return None


def with_tuned(source: Source, table: Tuned) -> Source:
    """The same source with another `TUNED`."""
    node = _assignments(source.files[ENTRY])["TUNED"]
    assert node.end_lineno is not None
    rows = "".join(f"    {key!r}: {row!r},\n" for key, row in table.items())
    lines = source.files[ENTRY].encode().splitlines(keepends=True)  # ast counts columns in bytes
    head = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    tail = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    text = head.decode() + (f"{{\n{rows}}}" if table else "{}") + tail.decode()
    return Source(files=source.files | {ENTRY: text})


def without_stale_tuning(child: Source, parents: list[Source]) -> Source:
    """Drop inherited values of knobs whose declaration has changed, which would hide the new defaults."""
    table, knobs = tuned(child), _value(child, "KNOBS")
    if not table or not isinstance(knobs, dict):
        return child
    history = [(tuned(parent), space(parent)) for parent in parents]
    declared = space(child)

    def stale(key: Hashable, name: str, value: object) -> bool:
        from_whom = [old for rows, old in history if rows.get(key, {}).get(name) == value]
        return name not in knobs or (bool(from_whom) and all(old.get(name) != declared.get(name) for old in from_whom))

    kept = {key: {n: v for n, v in row.items() if not stale(key, n, v)} for key, row in table.items()}
    return child if kept == table else with_tuned(child, {key: row for key, row in kept.items() if row})


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


@functools.lru_cache(64)
def _assignments(text: str) -> dict[str, ast.expr]:
    """The last top-level value of each of the two names."""
    found: dict[str, ast.expr] = {}
    if "KNOBS" not in text:
        return found
    with contextlib.suppress(*_NOT_A_LITERAL), warnings.catch_warnings(action="ignore"):  # of bad escapes
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    if name in ("KNOBS", "TUNED"):
                        found[name] = value
    return found


def _value(source: Source, name: str) -> object:
    node = _assignments(source.files[ENTRY]).get(name)
    try:
        return None if node is None else ast.literal_eval(node)
    except _NOT_A_LITERAL:
        return None
