"""Which code may run on a machine that cannot confine it."""

import ast
from functools import cache

from warpwright.candidates.files import read_source
from warpwright.candidates.shipped_kernels import FOLDER
from warpwright.records import ENTRY, Source


def is_shipped(source: Source) -> bool:
    """Whether this is one of our own kernels, with any tuned values."""
    try:
        return list(source.files) == [ENTRY] and _untuned(source) in _shipped()
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return False


@cache
def _shipped() -> set[str]:
    return {_untuned(read_source(path)) for path in FOLDER.glob("*/*.py")}


def _untuned(source: Source) -> str:
    # Parsed from bytes, as an import does, so that an encoding comment cannot change what runs.
    module = ast.parse(source.files[ENTRY].encode())
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="TUNED")]):
                ast.literal_eval(statement.value)
                statement.value = ast.Constant(None)
    return ast.dump(module)
