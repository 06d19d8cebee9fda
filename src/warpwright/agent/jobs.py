"""Work in threads that never hold up the end of the process, as a pool's would while a server is silent."""

import queue
import threading
from collections import Counter
from collections.abc import Callable


class Jobs:
    """Started and waited for by one thread."""

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self._ended: queue.SimpleQueue[tuple[str, BaseException | None]] = queue.SimpleQueue()

    def __len__(self) -> int:
        return self.running.total()

    def start(self, kind: str, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._ended.put((kind, error))
            else:
                self._ended.put((kind, None))

        self.running[kind] += 1
        threading.Thread(target=run, name=kind, daemon=True).start()

    def wait(self, seconds: float = 1.0) -> None:
        """Return when a job ends or the time is up. A job's exception is raised here."""
        try:
            kind, error = self._ended.get(timeout=max(seconds, 0.0))
        except queue.Empty:
            return
        self.running[kind] -= 1
        if error:
            raise error
