"""The part of a Python file that some of its names need."""

import ast
from collections.abc import Iterable


def excerpt(text: str, names: Iterable[str]) -> str:
    """The top-level statements that define `names`, and those that they use. Only for files with no side effects."""
    statements = ast.parse(text).body
    wanted, kept = set(names), set[ast.stmt]()
    while more := [node for node in statements if node not in kept and _defined(node) & wanted]:
        kept.update(more)
        wanted.update(node.id for statement in more for node in ast.walk(statement) if isinstance(node, ast.Name))
    lines, parts = text.split("\n"), []
    for node in filter(kept.__contains__, statements):
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        part = "\n".join(lines[first - 1 : node.end_lineno])
        parts.append(f"\n\n{part}\n" if isinstance(node, ast.FunctionDef | ast.ClassDef) else f"{part}\n")
    return "".join(dict.fromkeys(parts))


def _defined(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        ours = (getattr(node, "module", None) or "").startswith("warpwright")
        return set() if ours else {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}
