"""The judge's process: answers a link's requests until its standard input closes."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from warpwright.errors import WarpwrightError
from warpwright.evaluator import cards, parcel, sandbox
from warpwright.evaluator.link import Message, serve
from warpwright.evaluator.processes import ForkServer
from warpwright.records import Source, Verdict

if TYPE_CHECKING:
    from warpwright.evaluator.judge import Judge


class Server:
    def __init__(self) -> None:
        self._forks: ForkServer | None = None
        self._judge: Judge | None = None

    def act(self, verb: str, arguments: Message) -> Any:
        if verb == "hello":  # every version must answer this alike
            return {"version": parcel.version(), "no_sandbox": sandbox.unavailable()}
        if verb == "open":
            return self._open(**arguments)
        from warpwright.evaluator import duel, sweep

        ours = self._judge
        assert ours
        source = Source(**arguments["source"]) if "source" in arguments else None
        best = arguments.get("best")
        verbs: dict[str, Callable[..., Any]] = {
            "yardsticks": lambda _: [item.yardstick for item in ours.calibration.result()],
            "evaluate": lambda source: ours.evaluate(source, best and Verdict(**best)),
            "duel": lambda source: duel.duel(ours, source, best and Source(**best), arguments["inspect"]),
            "sweep": lambda source: sweep.sweep(ours, source, arguments["configurations"]),
        }
        return verbs[verb](source)

    def _open(
        self, problem: str, target: str | None, card: str | None, files: Message | None, private: list[str], **rest: Any
    ) -> Message:
        # The first card is nearly always the one, so PyTorch's import need not wait for the driver's list.
        survey = cards.Survey() if card is None and target != "cpu" else None
        forks = self._pin(survey.first if survey else card or "")
        from warpwright.evaluator.judge import Judge

        alike = survey.alike(target) if survey else [card or ""]
        if survey and alike[0] != survey.first:
            forks.close()
            forks = self._pin(alike[0])
        copy = forks.root / "problem"
        if files:
            parcel.Parcel(**files).unpack(copy)
            problem = f"{copy}{problem}"
        try:
            self._judge = Judge(forks, problem, target, private=[str(Path.home()), os.getcwd(), *private], **rest)
        except WarpwrightError as error:
            raise type(error)(str(error).replace(str(copy), "")) from error
        return {"setup": self._judge.setup, "cards": alike if self._judge.device.gpu else alike[:1]}

    def _pin(self, card: str) -> ForkServer:
        """Neither the judge nor a candidate sees any other GPU."""
        os.environ[cards.VISIBLE] = card
        self._forks = ForkServer()
        return self._forks

    def status(self) -> Message:
        return {"device_seconds": self._judge.device.held_seconds if self._judge else 0.0}

    def close(self) -> None:
        if self._forks and self._judge:
            self._forks.close()
        elif self._forks:  # it has run nothing yet, and may be seconds from the end of its imports
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            shutil.rmtree(self._forks.root, ignore_errors=True)


def main() -> None:
    # The thread that holds the device must not wait 5 ms for the interpreter after each call.
    sys.setswitchinterval(0.0002)
    server = Server()
    try:
        serve(server.act, server.status)
    finally:
        server.close()
        os._exit(0)


if __name__ == "__main__":
    main()
