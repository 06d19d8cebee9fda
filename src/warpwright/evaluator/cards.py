"""Which of this machine's GPUs a target means. Each is named as CUDA_VISIBLE_DEVICES would name it."""

import ctypes
import os
import re
import subprocess
import sys

VISIBLE = "CUDA_VISIBLE_DEVICES"


def means(word: str, card: str) -> bool:
    """Whether a target such as `h100` is a word of the card's name."""
    return word in re.split(r"[\s-]", card.lower())


class Survey:
    """Asks the driver in another process, since a process that has asked can no longer choose its GPU."""

    def __init__(self) -> None:
        given = os.environ.get(VISIBLE)
        self._entries = None if given is None else [entry.strip() for entry in given.split(",")]
        self.first = self._entries[0] if self._entries else "0"
        command = [sys.executable, "-I", "-S", __file__]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)

    def alike(self, target: str | None) -> list[str]:
        """The first card that `target` names, or else the first of all, and every other of the same model."""
        names, word = self._process.communicate()[0].splitlines(), (target or "").lower()
        named = [name for name in names if means(word, name)]
        models = names if word in ("", "gpu") else named
        numbers = [number for number, name in enumerate(names) if [name] == models[:1]]
        return [self._entries[number] if self._entries else str(number) for number in numbers] or [self.first]


def _names() -> list[str]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, name = ctypes.c_int(0), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return ["?" if driver.cuDeviceGetName(name, len(name), n) else name.value.decode() for n in range(count.value)]


if __name__ == "__main__":
    print("".join(f"{name}\n" for name in _names()), end="")
