"""Read a problem's files, so that an error names the file and the field. No torch."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from warpwright.errors import UsageError

M = TypeVar("M", bound=BaseModel)


def read(path: Path, max_mib: int = 1) -> str:
    """The text, the same however it was saved: no BOM, LF line ends and one final newline."""
    if not path.is_file():
        raise UsageError(f"{path}: there is no such file")
    try:
        if path.stat().st_size > max_mib << 20:
            raise UsageError(f"{path}: this file may be at most {max_mib} MiB")
        return path.read_text(encoding="utf-8-sig").rstrip() + "\n"
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: cannot be read as UTF-8 text: {error}") from error


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: is not JSON: {error}") from error


def validated(model: type[M], value: Any, where: object) -> M:
    if not isinstance(value, dict):
        raise UsageError(f"{where}: must hold an object with the fields {', '.join(model.model_fields)}")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        message = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{where}: {field}: {message}" if field else f"{where}: {message}") from error


def fenced(source: str, language: str = "python") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", source)), default=0))
    return f"{fence}{language}\n{source.rstrip()}\n{fence}"
