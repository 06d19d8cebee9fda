"""What an export format is given, and what it gives back."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from warpwright.records import Brief, Hardware, Source, Venue


@dataclass(frozen=True)
class Order:
    """A candidate, with all that the store knows of it."""

    id: str
    source: Source
    brief: Brief
    hardware: Hardware
    venue: Venue | None  # where it is to go, which need not be the problem's own
    path: Path  # where it will be written
    location: str | None = None  # the problem's path, if that still exists

    @property
    def takes_tuple(self) -> bool:
        """Whether `data` is a tuple of arguments, and not the only one."""
        return not self.brief.forms or bool({"tuple", "list"} & set(self.brief.forms[0]["inputs"]))

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, text) for text in self.source.files.values())


@dataclass(frozen=True)
class Draft:
    text: str
    command: str
    notes: list[str] = field(default_factory=list)
    probe: Source | None = None  # a candidate that calls the file, if `read` cannot make one of it
    fallback: "Draft | None" = None  # a more cautious export, for when this one fails


def identifier(name: str) -> str:
    return re.sub(r"^(?=\d|$)", "op_", re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_"))
