"""Keeping the names of a user's folders out of a page that is meant to be passed on."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable

_SHARED = {"", "/tmp", "/usr", "/usr/local", "/opt", "/home"}  # these say nothing of anybody


def local_folders(paths: Iterable[str | None]) -> list[str]:
    """The home, the current and Python's folder, and the folder of each absolute path among `paths`."""
    folders = [os.path.expanduser("~"), os.getcwd(), sys.prefix, sys.base_prefix]
    folders += [os.path.dirname(path) for path in paths if path and os.path.isabs(path)]
    spellings = {spell(folder).rstrip("/") for folder in folders for spell in (os.path.abspath, os.path.realpath)}
    return sorted(spellings - _SHARED, key=len, reverse=True)


def masker(folders: list[str]) -> Callable[[bytes], bytes]:
    """A function that puts `~` in place of `folders`, and of any machine's home folders, in JSON."""
    # The store's JSON escapes what is not ASCII, and the page's does not.
    names = [re.escape(json.dumps(folder[1:], ensure_ascii=only)[1:-1]) for folder in folders for only in (True, False)]
    names += [r"(?:home|Users)/[\w.@-]+", "root"]
    # The slash comes first, so that the search skips to it. `\n` is a line's end and no part of a word.
    pattern = rf"/(?:(?<![\w.)\]~]/)|(?<=\\[nt]/)|(?<=-[IL]/))(?:{'|'.join(names)})(?![\w-])"
    compiled = re.compile(pattern.encode(errors="replace"))
    return lambda text: compiled.sub(b"~", text)
