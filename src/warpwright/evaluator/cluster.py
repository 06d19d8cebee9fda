"""Judges on the nodes of a Ray cluster. Ray itself runs in `ray_bridge`, a process that holds no key and no store."""

import os
import re
import socket
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from warpwright.errors import MachineError, UsageError
from warpwright.evaluator import launch
from warpwright.evaluator.client import Job
from warpwright.evaluator.link import Link, LostError, Message, Pipe, result
from warpwright.evaluator.pool import Pool, Seat

_ADDRESS = re.compile(r"(?:ray://)?(?:(\w[\w.-]*)|\[([0-9a-fA-F:.]+)\]):(\d{1,5})", re.ASCII)
_MODEL = "accelerator_type:"  # how Ray labels a node with its GPUs' model


def on_cluster(address: str, job: Job, *, every_device: bool) -> Pool:
    _require_head(address)
    cluster = _Cluster(address, job.target, every_device)
    return Pool(job, cluster.seats, shared=cluster.close)


def _require_head(address: str) -> None:
    """Ray would try a wrong address for minutes, and given `local` would start a cluster of its own."""
    parts = _ADDRESS.fullmatch(address)
    if address != "auto" and not (parts and 0 < int(parts[3]) < 65536):
        raise UsageError(f"--ray takes auto, HOST:PORT or ray://HOST:PORT, not {address[:200]!r}")
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray: in Warpwright's clone, run pip install '.[ray]'")
    if parts:
        try:
            socket.create_connection((parts[1] or parts[2], int(parts[3])), timeout=10).close()
        except (OSError, UnicodeError) as error:
            raise MachineError(f"no Ray cluster answers at {address}: {error}") from None


def kind_of(nodes: Sequence[Message], target: str | None) -> dict[str, float]:
    """The resources that one judge takes: a GPU of the target's model, or else all cores of the largest node."""
    word, models = (target or "").lower(), Counter[str]()
    for node in nodes:
        labels = [name for name in node["resources"] if name.startswith(_MODEL)]
        models[labels[0] if labels else ""] += int(node["resources"].get("GPU", 0))
    for label, count in sorted(models.items(), key=lambda pair: (-pair[1], pair[0])):
        if count and word != "cpu" and (word in ("", "gpu") or not label or word in re.split(r"[:-]", label.lower())):
            return {"GPU": 1, label: 0.001} if label else {"GPU": 1}
    cores = max((node["resources"].get("CPU", 0) for node in nodes), default=0)
    if word == "gpu" or not cores:
        raise UsageError(f"the Ray cluster has no node with {'a GPU' if word == 'gpu' else 'a CPU or a GPU'} to offer")
    return {"CPU": cores}


def places(nodes: Sequence[Message], kind: Mapping[str, float]) -> dict[str, str]:
    """The name of each seat, and its node."""
    found: dict[str, str] = {}
    for node in nodes:
        if all(node["resources"].get(name, 0) >= amount for name, amount in kind.items()):
            name = f"node {node['id'][:6]} ({node['host']})"
            gpus = [f"GPU {number} of {name}" for number in range(int(node["resources"].get("GPU", 0)))]
            found |= dict.fromkeys(gpus if "GPU" in kind else [name], str(node["id"]))
    return found


class _Cluster:
    def __init__(self, address: str, target: str | None, every_device: bool) -> None:
        self._address, self._target, self._every_device = address, target, every_device
        self._kind: dict[str, float] = {}
        self._lock, self._closed = threading.Lock(), False
        self._pipe = self._start()

    def _start(self) -> Pipe:
        settings = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        command = [sys.executable, "-P", "-m", "warpwright.evaluator.ray_bridge", self._address]
        return _Bridge(command, launch.environment() | settings | {"RAY_USAGE_STATS_ENABLED": "0"})

    def _bridge(self) -> Pipe:
        with self._lock:
            if not self._closed and self._pipe.process.poll() is not None:  # Ray ends it when the head is lost
                self._pipe.close()
                self._pipe = self._start()
            return self._pipe

    def seats(self) -> dict[str, Seat]:
        nodes = result(self._bridge().exchange("nodes", {}))
        self._kind = self._kind or kind_of(nodes, self._target)
        chosen: Mapping[str, str | None] = places(nodes, self._kind) if self._every_device else {"the cluster": None}
        return {name: Seat(partial(self._connect, node)) for name, node in chosen.items()}

    def _connect(self, node: str | None) -> Link:
        return _Actor(self._bridge(), node, self._kind)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._pipe.close(0)
        self._pipe.process.kill()  # Ray ends the actors of a driver that has gone
        self._pipe.process.wait()


class _Bridge(Pipe):
    def overhear(self, line: str) -> None:
        """Ray tells of every node that is lost, and the pool does so in fewer words."""

    def explain(self, code: int | None, complaint: str) -> str:
        return f"the connection to the Ray cluster has ended ({complaint or f'exit code {code}'})"


class _Actor:
    """A link to one judge, through the bridge and an actor on the judge's node."""

    remote = True

    def __init__(self, bridge: Pipe, node: str | None, resources: Mapping[str, float]) -> None:
        self._bridge, self._name = bridge, uuid.uuid4().hex
        result(bridge.exchange("place", {"name": self._name, "node": node, "resources": resources}))

    def exchange(self, verb: str, arguments: Mapping[str, Any]) -> Message:
        request = {"name": self._name, "verb": verb, "arguments": arguments}
        reply: Message = result(self._bridge.exchange("relay", request))
        if "lost" in reply:
            raise LostError(reply["lost"])
        return reply

    def close(self, seconds: float | None = None) -> None:
        with suppress(LostError):
            self._bridge.exchange("remove", {"name": self._name})
