"""Queries that only the search needs."""

from warpwright.db.store import Store


def tuned_sources(store: Store, board: str, run: int | None = None) -> set[str]:
    """The sources that the tuner has swept on a board; with `run`, only those that it swept in that run."""
    rows = store.db.query("select source from tunings where board = ? and (? is null or run = ?)", board, run, run)
    return {source for (source,) in rows}
