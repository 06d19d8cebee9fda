"""How much of the device's memory the judge keeps. Runners and other judges need the rest."""

import psutil
import torch

_GIB = 1 << 30


class Allowance:
    """Decides which input sets are kept."""

    def __init__(self, device: str) -> None:
        self._gpu = device == "cuda"
        self._limit = (
            0.3 * torch.cuda.mem_get_info()[0] if self._gpu else min(psutil.virtual_memory().available / 5, 4 * _GIB)
        )
        self._used = self._working = 0

    def grant(self, size: int) -> bool:
        # A cache of one or two huge sets would save little, and take the room that making the others needs.
        granted = size <= min(self._limit - self._used, self._limit / 4) and not (self._gpu and self._crowded())
        self._used += size * granted
        return granted

    def revoke(self) -> None:
        self._limit = 0

    def _crowded(self) -> bool:
        """A runner may need as much as the reference and the check have, or half of the device."""
        self._working = max(self._working, torch.cuda.max_memory_allocated() - self._used)
        free, total = torch.cuda.mem_get_info()
        return free + _spare() < max(total / 2, 2 * self._working)


def _spare() -> int:
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def make_room() -> None:
    """Before a runner's call. Giving memory back and getting it again is slow, so this waits until it is short."""
    free, total = torch.cuda.mem_get_info()
    if free < total / 2:
        give_back()


def give_back() -> None:
    """Return to the driver what the allocator holds unused, if that is much."""
    if _spare() > _GIB:
        torch.cuda.empty_cache()
