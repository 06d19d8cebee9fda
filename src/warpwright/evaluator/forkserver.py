"""The parent of every sandboxed process. It has imported PyTorch, holds no secret and never touches the GPU.

When the judge goes away, for whatever reason, it ends them all and removes their folders.
"""

import ctypes
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from warpwright.evaluator import watchdog

_TICK_S = 0.01
_WATCH_EVERY_S = 0.04
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def serve(judge: socket.socket, root: Path) -> None:
    # Unbound, OpenMP's threads are often woken on one core, which doubles a CPU kernel's time. OpenMP reads this as
    # PyTorch loads it, and then binds this thread too, which every build would inherit.
    os.environ["OMP_PROC_BIND"], cores = "true", os.sched_getaffinity(0)
    from warpwright.evaluator import child

    del os.environ["OMP_PROC_BIND"]
    os.sched_setaffinity(0, cores)
    groups: dict[int, watchdog.Watched] = {}
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        if not (message := judge.recv(1 << 20)):
            return
        settings = json.loads(message)
        child.preload(settings, root)
        gc.freeze()
        watched = 0.0
        while True:
            if select.select([judge], [], [], _TICK_S if groups else 1)[0]:
                message, descriptors, _, _ = socket.recv_fds(judge, 1 << 20, 3)
                if not message:
                    return
                job = settings | json.loads(message)
                channel, log, status = descriptors
                if (pid := os.fork()) == 0:
                    _become(job, channel, log)
                with suppress(PermissionError):  # it has done this itself, and then run another program
                    os.setpgid(pid, pid)
                os.close(channel)
                groups[pid] = watchdog.Watched(log, status, Path(job["scratch"]), job["max_memory"])
                _report(status, {"pid": pid})
            if groups and time.monotonic() > watched + _WATCH_EVERY_S:
                watched = time.monotonic()
                watchdog.inspect(groups)
                for pid in (pid for pid, group in groups.items() if group.reason):
                    os.killpg(pid, signal.SIGKILL)
            _reap(groups)
    finally:
        for pid in groups:
            os.killpg(pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while groups:
                groups.pop(os.wait()[0], None)


def _become(job: dict[str, Any], channel: int, log: int) -> NoReturn:
    from warpwright.evaluator import child

    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.dup2(channel, child.CHANNEL)
        os.closerange(child.CHANNEL + 1, 1 << 20)
        if job["wrapper"]:
            child.enter(job)
            os.execvp(job["wrapper"][0], [*job["wrapper"], sys.executable, "-P", "-m", child.__name__, json.dumps(job)])
        child.main(job)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _report(descriptor: int, event: dict[str, Any]) -> None:
    with suppress(BrokenPipeError):
        os.write(descriptor, json.dumps(event).encode() + b"\n")


def _reap(groups: dict[int, watchdog.Watched]) -> None:
    with suppress(ChildProcessError):
        # Looking first keeps the group's number from being reused before the rest of the group is killed.
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if group := groups.pop(ended.si_pid, None):
                os.killpg(ended.si_pid, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            if group:
                _report(group.status, {"code": code, "reason": group.reason})
                os.close(group.status)
                os.close(group.log)


if __name__ == "__main__":
    connection = socket.socket(fileno=int(sys.argv[1]))
    try:
        with suppress(ConnectionError):
            serve(connection, Path(sys.argv[2]))
    except BaseException:
        traceback.print_exc()
    finally:
        # A candidate can leave folders that are unreadable, or nested too deeply for Python's own removal.
        subprocess.run(["sh", "-c", 'chmod -R u+rwX "$0"; rm -rf "$0"', sys.argv[2]], check=False, capture_output=True)
        os._exit(0)
