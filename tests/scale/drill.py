"""A real search on the CPU, run as a user runs it, during which a test breaks something."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
from scripted import Server

from warpwright.db import Store

KEY = "sk-not-a-real-key"
PROBLEM = """import torch
SHAPES = [{"n": 4096}]
def inputs(device, n):
    return (torch.randn(n, device=device),)
def reference(data):
    return data[0] * 3 + 1
"""
# Its import lasts long enough for a test to see that a candidate is in flight.
REPLY = """IDEA: attempt {0}
```python
import subprocess
subprocess.run(["sleep", "0.4"])  # {0}
def custom_kernel(data):
    return data[0] * 3 + 1
```
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.03)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def below(process, word):
    """The descendants that have `word` in their command."""
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * any(word in part for part in child.cmdline())
    return found


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def end(process):
    """Kill a process that a test started, and all that it started."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        until(lambda: all(map(gone, family)))


def warpwright(*arguments, folder, **options):
    command = [sys.executable, "-m", "warpwright", *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return psutil.Popen(command, cwd=folder, text=True, env=os.environ | {"OPENAI_API_KEY": KEY}, **pipes | options)


class Search:
    """The model answers only once `answering` is set."""

    def __init__(self, folder, candidates, *options):
        self.folder, self.candidates, self.answering = folder, candidates, threading.Event()
        self.problem = folder / "my problems/it's $affine.py"
        self.problem.parent.mkdir()
        self.problem.write_text(PROBLEM)
        self.model = Server(lambda request, number: self.answering.wait() and REPLY.format(number))
        budget = ["--max-candidates", candidates, "--concurrency", candidates]
        model = ["--model", "scripted", "--base-url", self.model.url]
        with (folder / "notes").open("w") as notes:
            arguments = ["search", self.problem, *options, *budget, *model, "--json"]
            self.process = warpwright(*arguments, folder=folder, stderr=notes)

    @property
    def notes(self):
        return (self.folder / "notes").read_text()

    def until(self, condition):
        def met():
            assert self.process.poll() is None, self.notes
            return condition()

        return until(met)

    def finish(self):
        """Checks that each reply was bought once and has one passing verdict."""
        out, _ = self.process.communicate(timeout=300)
        assert self.process.returncode == 0, self.notes
        outcome = json.loads(out)
        assert outcome["spend"]["candidates"] == len(self.model.requests) == self.candidates
        with Store(self.folder / "warpwright.db") as store:
            [board] = store.boards.find(str(self.problem))
            found = store.candidates.of_board(board.id)
            assert sorted(c.idea for c in found) == [f"attempt {number}" for number in range(self.candidates)]
            assert [(c.status, c.message) for c in found] == [("ok", "")] * self.candidates
            assert store.db.value("select count(*) from evaluations where not in_duel") == self.candidates
            assert store.duels.best(board.id).id == outcome["best"]
            assert store.duels.contender(board.id) is None
        return outcome

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.answering.set()
        end(self.process)
        self.model.close()
