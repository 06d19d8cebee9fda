"""A judge whose device only waits. It speaks the real link's protocol, and reads its timings from the source.

python simulated_judge.py SECONDS [NAME OF ITS GPU]
"""

import os
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "agent"))

from scripted import HOPPER, ScriptedEvaluator

from warpwright.evaluator.link import serve
from warpwright.records import Source


class Judge:
    def __init__(self, seconds, name=HOPPER.name):
        self.scripted = ScriptedEvaluator(hardware=HOPPER.model_copy(update={"name": name}))
        self.seconds, self.held, self.device = float(seconds), 0.0, threading.Lock()

    def act(self, verb, arguments):
        if verb == "open":
            return {"setup": self.scripted.setup, "cards": ["0"]}
        if verb == "yardsticks":
            return self.scripted.yardsticks()
        source, best = Source(**arguments["source"]), arguments.get("best")
        with self.device:
            time.sleep(seconds := self.seconds * (2 if verb == "duel" else 1))
            self.held += seconds
        if verb == "duel":
            duel = self.scripted.duel(source, best and Source(**best))
            return duel.model_copy(update={"won": not best or duel.verdict.score_us < 0.98 * duel.best_us})
        return (
            self.scripted.evaluate(source)
            if verb == "evaluate"
            else self.scripted.sweep(source, arguments["configurations"])
        )

    def status(self):
        return {"device_seconds": self.held}


if __name__ == "__main__":
    judge = Judge(*sys.argv[1:])
    serve(judge.act, judge.status)
    os._exit(0)
