"""A long message as one line."""

import re

_ERROR = re.compile(r"\berror\b|(Error|Exception)\b")


def gist(text: str, width: int = 100) -> str:
    """The first line. Where that only introduces a traceback or a compiler's log, its first error or its last line."""
    line, *rest = text.strip().split("\n")
    if rest and line.endswith(":"):
        line = next((line for line in rest if not line.startswith(" ") and _ERROR.search(line)), rest[-1])
    line = line.strip()
    return line if len(line) <= width else line[: width - 3] + "..."
