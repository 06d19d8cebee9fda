"""Where candidates are evaluated, and starting the evaluator that such a place calls for."""

from collections.abc import Callable
from dataclasses import replace

from pydantic import PositiveFloat

from warpwright.db import Store
from warpwright.errors import UsageError
from warpwright.evaluator.interface import AnyEvaluator
from warpwright.problems import resolve
from warpwright.records import Record


class Where(Record):
    """Where and how candidates are evaluated."""

    target: str | None = None  # cpu, a GPU's name, ssh://HOST or popcorn:GPU; by default the GPU here, else the CPU
    data: str | None = None  # the kind of data that is timed; by default the problem's first
    timeout: PositiveFloat = 180.0  # seconds for one candidate
    sandbox: bool = True
    ray: str | None = None  # the address of a Ray cluster, on whose nodes `target` is looked for


HERE = Where()


def start_evaluator(store: Store, problem: str, where: Where, *, every_device: bool = False) -> AnyEvaluator:
    """The evaluator for `where`: on one of its devices, or on all that are alike."""
    from warpwright.evaluator import client, cluster, pool, ssh

    scheme, colon, card = (where.target or "").partition(":")
    if colon and where.ray is not None:
        raise UsageError(f"--ray evaluates on the cluster's own nodes, so --target cannot be {where.target!r}")
    if scheme.lower() == "popcorn":
        from warpwright.evaluator.popcorn import Popcorn

        return Popcorn(problem, card, data=where.data, timeout=where.timeout)
    job = client.Job(problem, where.target, where.data, where.timeout, where.sandbox, [store.path])
    if where.ray is not None:
        return cluster.on_cluster(where.ray, job, every_device=every_device)
    if ssh.is_ssh(where.target):
        machine = ssh.Machine.parse(where.target or "")
        job = replace(job, target=machine.target)
        return pool.on_machine(machine.connect, machine.host, job, every_device=every_device)
    return pool.on_machine(client.local, "this machine", job, every_device=every_device)


def opener(
    store: Store, where: Where, *, every_device: bool = False
) -> Callable[[str, str | None, str | None], AnyEvaluator]:
    """A function that starts an evaluator for a problem, target and data, and records how to start it again."""

    def open_evaluator(problem: str, target: str | None, data: str | None) -> AnyEvaluator:
        location, place = resolve(problem), where.model_copy(update={"target": target, "data": data})
        evaluator = start_evaluator(store, location, place, every_device=every_device)
        try:
            with store.transaction():
                store.boards.add(evaluator.setup)
                store.boards.locate(evaluator.setup.board, location, target)
        except BaseException:
            evaluator.close()
            raise
        return evaluator

    return open_evaluator
