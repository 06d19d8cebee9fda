"""GPU MODE's submission: one Python file, within that venue's rules."""

import ast
import re
import shlex
from pathlib import Path

from warpwright.candidates.bundle import bundle, with_kit
from warpwright.candidates.files import KIT, imports
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source, Venue

MAX_BYTES = 1_000_000
_BANNED = re.compile("stream", re.I)
_DIRECTIVE = re.compile(r"^[ \t]*(?:#|//)!POPCORN\b.*\n?", re.M | re.I)
_HARNESS_MODULES = ("utils", "reference", "eval", "submission")
_CARDS = {"NVIDIA": "B200", "B200_Nebius": "B200", "L4x4": "L4", "MI300x8": "MI300"}


def render(source: Source, venue: Venue | None) -> str:
    _keep_rules(source)
    # The venue's client obeys the last directive anywhere in the file.
    source = Source(files={name: _DIRECTIVE.sub("", text) for name, text in source.files.items()})
    others = with_kit(source)
    if venue and venue.details.get("graph") and "def _queue" in others.get(KIT.name, ""):
        raise UsageError(
            f"{venue.leaderboard} times a CUDA graph, which cannot capture warpkit's launches within the venue's rules"
        )
    if KIT.name in others:
        others[KIT.name] = _on_default_queue(others[KIT.name])
    directives = {"leaderboard": venue.leaderboard, "gpu": venue.gpu} if venue else {}
    header = "".join(f"#!POPCORN {name} {_word(name, value)}\n" for name, value in directives.items() if value)
    text = header + "\n" * bool(header) + bundle(others.pop(ENTRY), others).lstrip("\n")
    if _BANNED.search(text):
        raise UsageError('GPU MODE refuses any file with the word "stream", which a name in this export holds')
    if len(text.encode()) > MAX_BYTES:
        raise UsageError(f"the export has {len(text.encode()):,} bytes, and GPU MODE accepts {MAX_BYTES:,}")
    return text


def submit_arguments(path: Path, venue: Venue | None, mode: str) -> list[str]:
    leaderboard, gpu = (venue.leaderboard, venue.gpu) if venue else (None, None)
    flags = ["--leaderboard", leaderboard or "LEADERBOARD", "--gpu", gpu or "GPU", "--mode", mode]
    return ["submit", "--no-tui", *flags, str(path)]


def submit_command(path: Path, venue: Venue | None) -> str:
    return shlex.join(["popcorn-cli", *submit_arguments(path, venue, "leaderboard")])


def card(gpu: str) -> str:
    """The card behind one of the venue's names for a machine."""
    return _CARDS.get(gpu, gpu)


def offered(venue: Venue, gpu: str) -> str:
    """The leaderboard's name for that GPU: some call their B200 `NVIDIA`."""
    names: list[str] = venue.details.get("gpus") or ([venue.gpu] if venue.gpu else [])
    exact = [name for name in names if name.lower() == gpu.lower()]
    fitting = exact or [name for name in names if card(name).lower() in (gpu.lower(), gpu.lower().rstrip("x"))]
    if names and not fitting:
        raise UsageError(f"the leaderboard {venue.leaderboard} has no {gpu}, only {', '.join(names)}")
    return fitting[0] if fitting else gpu.upper()


def _keep_rules(source: Source) -> None:
    for name, text in source.files.items():
        if found := _BANNED.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise UsageError(f'GPU MODE refuses any file with the word "stream", and {name} has it on line {line}')
    for module in _HARNESS_MODULES:
        if imports(source.files, module) and any(re.match(rf"{module}(\.py$|/)", name) for name in source.files):
            raise UsageError(f"GPU MODE's harness has its own module named {module}: rename the kernel's")


def _word(name: str, value: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", value):
        raise UsageError(f"{value!r} cannot be the name of a GPU MODE {name}")
    return value


def _on_default_queue(kit: str) -> str:
    """The venue allows launches on the default queue alone, so the exported kit uses no other."""
    lines = kit.split("\n")
    for node in ast.parse(kit).body:
        if isinstance(node, ast.FunctionDef) and node.name == "_queue":
            lines[node.body[0].lineno - 1 : node.end_lineno] = ["    return 0  # the default queue"]
    return "\n".join(lines)
