"""The search, driven by a model's server or through files."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from warpwright.api.lookup import StorePath, open_store
from warpwright.api.targets import HERE, Where, opener
from warpwright.errors import UsageError
from warpwright.evaluator.interface import AnyEvaluator
from warpwright.problems import resolve

if TYPE_CHECKING:
    from warpwright.agent.settings import Event, Outcome, Settings, Steering

Notify = Callable[["Event"], None]


def _ignore(event: "Event") -> None:
    pass


def search(
    problem: str, settings: "Settings", where: Where = HERE, *, notify: Notify = _ignore, db: StorePath = None
) -> "Outcome":
    """Search until the budget is spent. `notify` is called from other threads, one call at a time."""
    location = resolve(problem)
    with open_store(db, create=True) as store:
        from warpwright.agent.search import search

        start = opener(store, where, every_device=True)
        return search(store, start, location, where.target, where.data, settings, notify)


def ask(
    problem: str,
    folder: Path | str,
    count: int,
    steering: "Steering",
    where: Where = HERE,
    *,
    fresh: bool = False,
    notify: Notify = _ignore,
    db: StorePath = None,
) -> "Outcome":
    """Write the next `count` prompts to `folder`. `fresh` begins a new run."""
    location = resolve(problem)
    with open_store(db, create=True) as store:
        from warpwright.agent.exchange import ask

        start, folder = opener(store, where), Path(folder)
        return ask(store, start, location, where.target, where.data, folder, count, steering, notify, fresh=fresh)


def tell(
    folder: Path | str,
    where: Where = HERE,
    *,
    then_ask: int = 0,
    tune_seconds: float = 60,
    notify: Notify = _ignore,
    db: StorePath = None,
) -> "Outcome":
    """Evaluate the replies in `folder`, on the hardware and data that their prompts were written for."""
    with open_store(db) as store:
        from warpwright.agent.exchange import tell
        from warpwright.evaluator.ssh import is_ssh

        def start(problem: str, target: str | None, data: str | None) -> AnyEvaluator:
            # A host is never taken from the store: whoever wrote the file would choose where to log in.
            if is_ssh(target) and not where.target:
                raise UsageError(f"these prompts were written for {target!r}: name that machine again with --target")
            return opener(store, where, every_device=True)(problem, where.target or target, data)

        return tell(store, start, Path(folder), notify, then_ask=then_ask, tune_seconds=tune_seconds)
