"""The process that is a Ray cluster's driver. It passes a link's requests to actors, each of which owns one judge.

Ray takes over its driver's signals and output, and ends it when the head is lost, so it is kept out of the search.
"""

import logging
import os
import sys
import threading
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warpwright.errors import MachineError
from warpwright.evaluator.link import Message, serve

_IN_FLIGHT = 64  # requests to one judge; more wait in Ray


class Relay:
    """Sent to the node by value, as part of `__main__`, so that a node without this package can say so."""

    def __init__(self) -> None:
        try:
            from warpwright.evaluator.client import local

            self._judge, self._missing = local(), ""
        except ImportError as error:
            self._missing = f"{sys.executable} on {os.uname().nodename} cannot start Warpwright ({error})"

    def exchange(self, verb: str, arguments: Any) -> Any:
        if self._missing:
            return {"error": f"{self._missing}: install it beside Ray on every node", "exit_code": 2}
        from warpwright.evaluator.link import LostError

        try:
            return self._judge.exchange(verb, arguments)
        except LostError as error:
            return {"lost": str(error)}


class Bridge:
    def __init__(self, address: str) -> None:
        self._address, self._joining = address, threading.Lock()
        self._actors: dict[str, Any] = {}
        self._relay: Any = ray.remote(Relay)

    def act(self, verb: str, arguments: Message) -> Any:
        with self._joining:
            if not ray.is_initialized():
                self._join()
        return getattr(self, verb)(**arguments)

    def _join(self) -> None:
        try:
            ray.init(self._address, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:
            raise MachineError(f"cannot join the Ray cluster at {self._address}: {_gist(error)}") from None

    def nodes(self) -> list[Message]:
        alive = [node for node in ray.nodes() if node["Alive"]]
        return [{"id": n["NodeID"], "host": n["NodeManagerAddress"], "resources": n["Resources"]} for n in alive]

    def place(self, name: str, node: str | None, resources: dict[str, float]) -> None:
        options: dict[str, Any] = {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0)}
        if node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
        self._actors[name] = self._relay.options(max_concurrency=_IN_FLIGHT, resources=resources, **options).remote()

    def relay(self, name: str, verb: str, arguments: Message) -> Any:
        if (actor := self._actors.get(name)) is None:
            return {"lost": "it has been closed"}
        try:
            return ray.get(actor.exchange.remote(verb, arguments))
        except RayActorError:
            return {"lost": "its process or its node has gone"}
        except (RayError, ConnectionError) as error:
            return {"lost": _gist(error)}

    def remove(self, name: str) -> None:
        if actor := self._actors.pop(name, None):
            ray.kill(actor)


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:600]


if __name__ == "__main__":
    try:
        serve(Bridge(sys.argv[1]).act)
    finally:
        os._exit(0)
