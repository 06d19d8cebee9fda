"""A problem's reference as files that need nothing of ours. `_reference.py` defines `reference(data)`."""

import ast
import re
import textwrap
from importlib import resources

from warpwright.candidates.definition import allocator, definition_of
from warpwright.candidates.excerpt import excerpt
from warpwright.errors import UsageError
from warpwright.problems import BUILT_IN
from warpwright.records import Brief

ENTRY = "_reference.py"
_DEFINITION = """import torch
from _definition import run


{allocate}

def reference(data):
    results = run(*data)
    if isinstance(results, dict):
        results = [results[name] for name in {names}]
    results = results if isinstance(results, (tuple, list)) else [results]
    outputs = tuple(output.copy_(result) for output, result in zip(allocate(data), results, strict=True))
    return outputs if len(outputs) > 1 else outputs[0]
"""


def reference_files(brief: Brief) -> dict[str, str]:
    venue = brief.venue
    if venue and (definition := definition_of(venue)):
        text = _DEFINITION.format(allocate=allocator(venue), names=list(definition["outputs"]))
        return {ENTRY: text, "_definition.py": definition["reference"]}
    if venue and venue.name == "kernelbench":
        return {ENTRY: "def reference(data):\n    return data[0](*data[1:])\n", "_problem.py": venue.details["source"]}
    if venue and (files := venue.details.get("files")):
        if "ref_kernel" not in files.get("reference.py", ""):
            raise UsageError(f"{brief.name} has no ref_kernel, which a module needs for shapes that were not verified")
        return {ENTRY: "from reference import ref_kernel as reference\n", **files}
    # A problem file's description ends with its text.
    blocks = [text for _, text in re.findall(r"(?ms)^(`{3,})python\n(.*?)^\1$", brief.description)]
    if venue is None and blocks and "SHAPES" in blocks[-1]:
        return {ENTRY: _without_markers(blocks[-1], brief.name)}
    if brief.name in BUILT_IN:
        return {ENTRY: _built_in(brief.name)}
    raise UsageError(f"the store has no reference for {brief.name}, which a module needs")


def _without_markers(text: str, name: str) -> str:
    """A problem file in which `constant` and `writable` do nothing, so that it does not import us."""
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, ast.Import | ast.ImportFrom) or not re.search(r" warpwright\b", ast.unparse(node)):
            continue
        if isinstance(node, ast.Import) or {alias.name for alias in node.names} - {"constant", "writable"}:
            raise UsageError(f"a module must stand alone, and line {node.lineno} of {name} needs Warpwright")
        names = " = ".join(alias.asname or alias.name for alias in node.names)
        blank = [""] * ((node.end_lineno or node.lineno) - node.lineno)
        lines[node.lineno - 1 : node.end_lineno] = [f"{' ' * node.col_offset}{names} = lambda tensor: tensor", *blank]
    return "\n".join(lines)


def _built_in(name: str) -> str:
    """The class's `reference` as a function, after what it uses of its module and of the number formats."""
    folder = resources.files("warpwright.problems")
    texts = (path.read_text(encoding="utf-8") for path in folder.iterdir() if path.name.endswith(".py"))
    text = next(text for text in texts if f'    name = "{name}"\n' in text)
    rest = text.partition(f'    name = "{name}"\n')[2]
    method = re.findall(r"(?ms)^    def reference\(self, .*?(?=^ {0,4}\S|\Z)", rest)[0]
    function = textwrap.dedent(method).replace("(self, ", "(", 1)
    return excerpt("\n".join([(folder / "formats.py").read_text(encoding="utf-8"), text, function]), ["reference"])
