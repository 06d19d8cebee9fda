"""One SQLite connection that many threads share, to a file that is known to be ours."""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from warpwright.db import schema
from warpwright.errors import MachineError, NoResultError, UsageError

BUSY_SECONDS = 60.0


class Connection:
    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self._lock = threading.RLock()
        try:
            found = path.stat() if path.exists() else None
        except OSError as error:
            raise UsageError(f"cannot open the store {path}: {error.strerror}") from error
        if found and not path.is_file():
            raise UsageError(f"{path} is not a Warpwright store: it is not a file")
        if found and found.st_size:
            self._refuse_foreign()
        elif not create:
            raise NoResultError(f"there is no store at {path}: run `warpwright search` or `eval` first, or give --db")
        if create:
            require_writable(path)
        live = _is_writable(path) or os.path.exists(f"{os.path.realpath(path)}-wal")
        with self._guarded():
            # A reader of a WAL database needs to create files beside it, unless it is told that nobody writes.
            self._sqlite = self._connect("mode=rwc" if live else "immutable=1")
            try:
                self._prepare(create)
            except BaseException:
                self._sqlite.close()
                raise

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock:  # not `_guarded`, which would take as long as a small query
            try:
                return self._sqlite.execute(sql, [_storable(value) for value in parameters]).fetchall()
            except sqlite3.Error as error:
                raise self._fault(error) from error

    def value(self, sql: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.query(sql, *parameters)
        return rows[0][0] if rows else None

    def insert(self, table: str, *, if_new: bool = False, **columns: object) -> int:
        """Add a row and return its rowid."""
        sql = f"insert into {table} ({', '.join(columns)}) values ({', '.join('?' * len(columns))})"
        with self._guarded():
            self.query(sql + " on conflict do nothing" * if_new, *columns.values())
            return int(self.value("select last_insert_rowid()"))

    def update(self, table: str, id: object, **columns: object) -> None:
        self.query(f"update {table} set {', '.join(f'{c} = ?' for c in columns)} where id = ?", *columns.values(), id)

    def new_id(self, table: str) -> str:
        """A short random ID that `table` lacks. Call it in the transaction that uses it."""
        while True:
            id = secrets.token_hex(5)
            if not self.value(f"select 1 from {table} where id = ?", id):
                return id

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the block's writes or none. An inner transaction is part of the outer one."""
        with self._guarded():
            if self._sqlite.in_transaction:
                yield
                return
            with self._sqlite:
                # Taking the write lock at once makes another process wait, where upgrading a read lock would fail.
                self._sqlite.execute("begin immediate")
                yield

    def close(self) -> None:
        with self._guarded():
            self._sqlite.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise self._fault(error) from error

    def _fault(self, error: sqlite3.Error) -> MachineError:
        return MachineError(f"the store {self.path}: {error}")

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?{mode}"
        return sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)

    def _refuse_foreign(self) -> None:
        """Read the header without locks or journals, which would change another program's file."""
        try:
            with closing(self._connect("immutable=1")) as header:
                header.execute("pragma writable_schema = on")  # accepts a file that another process is extending
                ours = header.execute("pragma application_id").fetchone()[0] == schema.APPLICATION_ID
        except sqlite3.OperationalError as error:
            raise UsageError(f"cannot open the store {self.path}: {error}") from error
        except sqlite3.DatabaseError:
            ours = False
        if not ours:
            raise UsageError(f"{self.path} is not a Warpwright store, and was left as it is: give --db another path")

    def _prepare(self, create: bool) -> None:
        self.query("pragma foreign_keys = on")
        version = self.value("pragma user_version")
        if version > len(schema.MIGRATIONS):
            raise UsageError(f"{self.path} was written by a newer release of Warpwright: upgrade to open it")
        if version < len(schema.MIGRATIONS):
            with self.transaction():
                schema.migrate(self._sqlite)
        if create:
            self._enable_wal()  # after the first migration, so that the application id is in the file itself
        self.query("pragma synchronous = normal")

    def _enable_wal(self) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self._sqlite.execute("pragma journal_mode = wal").fetchall()
                return
            except sqlite3.OperationalError as error:  # SQLite does not wait for this lock by itself
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def require_writable(path: Path) -> None:
    """Refuse a path where a search could not keep its store."""
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot create the store {path}: there is no folder {path.parent}")
    if not _is_writable(path):
        raise UsageError(f"cannot write to the store {path}: permission denied")


def _is_writable(path: Path) -> bool:
    real = os.path.realpath(path)  # SQLite keeps its log beside the file that a link names
    return os.access(os.path.dirname(real), os.W_OK) and (not os.path.exists(real) or os.access(real, os.W_OK))


def _storable(value: object) -> object:
    """A model's reply can hold half of a surrogate pair, which UTF-8 cannot."""
    return value.encode(errors="replace").decode() if isinstance(value, str) and not value.isascii() else value
