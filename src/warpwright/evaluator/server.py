"""The judge's process: answers JSON lines on standard input, many at a time, until that closes."""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from warpwright.errors import WarpwrightError
from warpwright.evaluator.processes import ForkServer
from warpwright.records import Source, Verdict

if TYPE_CHECKING:
    from warpwright.evaluator.judge import Judge


class Server:
    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._judge: Judge | None = None
        # A problem may print, so the replies get a descriptor of their own.
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._lock = threading.Lock()

    def _act(self, verb: str, arguments: dict[str, Any]) -> Any:
        from warpwright.evaluator import duel, judge, sweep

        if self._judge is None:
            self._judge = judge.Judge(self._forks, **arguments)
            return self._judge.setup
        ours = self._judge
        source = Source(**arguments["source"]) if "source" in arguments else None
        best = arguments.get("best")
        verbs: dict[str, Callable[..., Any]] = {
            "yardsticks": lambda _: [item.yardstick for item in ours.calibration.result()],
            "evaluate": lambda source: ours.evaluate(source, best and Verdict(**best)),
            "duel": lambda source: duel.duel(ours, source, best and Source(**best), arguments["inspect"]),
            "sweep": lambda source: sweep.sweep(ours, source, arguments["configurations"]),
        }
        return verbs[verb](source)

    def answer(self, request: dict[str, Any]) -> None:
        reply: dict[str, Any] = {"id": request["id"]}
        try:
            reply["result"] = self._act(request["verb"], request["arguments"])
        except WarpwrightError as error:
            reply |= {"error": str(error), "exit_code": error.exit_code}
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(place.filename)}:{place.lineno}"
            reply |= {"error": f"the evaluator failed at {where}: {error!r}", "exit_code": 3}
            reply["traceback"] = traceback.format_exc()
        reply["device_seconds"] = self._judge.device.held_seconds if self._judge else 0.0
        with self._lock:
            self._replies.write(to_json(reply) + b"\n")
            self._replies.flush()


def main() -> None:
    # The thread that holds the device must not wait 5 ms for the interpreter after each call.
    sys.setswitchinterval(0.0002)
    forks = ForkServer()
    try:
        server = Server(forks)
        for line in sys.stdin:
            threading.Thread(target=server.answer, args=[json.loads(line)], daemon=True).start()
    finally:
        forks.close()
        os._exit(0)


if __name__ == "__main__":
    main()
