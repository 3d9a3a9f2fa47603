"""A SQLite file that the event loop reads and one thread writes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from compiled.errors import DatabaseError
from compiled_daemon.base.logs import log

T = TypeVar("T")
Row = tuple[Any, ...]


class Database:
    """`migrations[n]` leads from version n to n + 1. With a write-ahead log, reads never wait.

    `lower` files lie under this one, read-only. If the file cannot be opened it is left as it is,
    `problem` says why, reads find nothing in it, and writes fail.
    """

    def __init__(
        self, path: Path, migrations: Sequence[str], *, durable: bool, lower: Sequence[Path] = ()
    ) -> None:
        self.path = path
        self.problem = ""
        self._thread = ThreadPoolExecutor(1, "database")
        self._migrations = migrations
        self._durable = durable
        self._writer: sqlite3.Connection | None = None
        self._own_reader: sqlite3.Connection | None = None
        self._file: os.stat_result | None = None  # It is None unless both connections are open.
        self._reading = threading.Lock()  # It is held while the reader is used or replaced.
        self._lower: list[sqlite3.Connection] = []
        try:
            self._connect()
        except (sqlite3.Error, OSError, DatabaseError) as error:
            self.problem = f"cannot use {path}: {error}"
        for each in lower:
            with contextlib.suppress(sqlite3.Error):
                self._lower.append(copy_of(each, migrations))

    def _connect(self) -> None:
        self._writer = _open(self.path, self._migrations, self._durable)
        file = self.path.stat()  # The reader would make a new file if the writer's were gone.
        self._own_reader = sqlite3.connect(self.path, check_same_thread=False)
        self._file = file

    def _is_removed(self) -> bool:
        """SQLite would go on writing to a file that has no name, and all would be lost."""
        try:
            return not (self._file and os.path.samestat(self._file, self.path.stat()))
        except FileNotFoundError:
            return True

    def _begin_anew(self) -> None:
        with self._reading:
            for connection in filter(None, (self._own_reader, self._writer)):
                connection.close()
            self._own_reader = self._file = None
        for folder in reversed(self.path.parents):
            if not folder.exists():
                folder.mkdir(mode=0o700, exist_ok=True)
        self._connect()

    def read(self, query: str, *values: object) -> list[Row]:
        """The rows of this file, then those of each lower one."""
        rows: list[Row] = []
        try:
            with self._reading:
                for reader in filter(None, (self._own_reader, *self._lower)):
                    rows += reader.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise DatabaseError(f"cannot read {self.path}: {error}") from None
        return rows

    async def write(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Run `change` as one transaction, which is committed when this returns."""

        def transact() -> T:
            if self.problem or self._writer is None:
                raise DatabaseError(self.problem)
            try:
                if self._is_removed():
                    self._begin_anew()
                with self._writer:
                    self._writer.execute("BEGIN IMMEDIATE")
                    result = change(self._writer)
                if self._is_removed():
                    raise OSError("it was removed meanwhile")
                return result
            except (sqlite3.Error, OSError, OverflowError) as error:
                raise DatabaseError(f"cannot write {self.path}: {error}") from None

        return await asyncio.get_running_loop().run_in_executor(self._thread, transact)

    async def execute(self, statement: str, *rows: Sequence[object]) -> int:
        return await self.write(lambda db: db.executemany(statement, rows).rowcount)

    def close(self) -> None:
        self._thread.shutdown()
        for connection in (self._own_reader, *self._lower, self._writer):
            if connection:
                connection.close()


def _open(path: Path, migrations: Sequence[str], durable: bool) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=10, check_same_thread=False, isolation_level=None)
    try:
        _check_version(connection, migrations)
        # This goes first, since the next two write to a new file.
        connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        if not durable:
            connection.execute("PRAGMA auto_vacuum = FULL")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA journal_size_limit = 4194304")
        _migrate(connection, migrations)
    except BaseException:
        connection.close()
        raise
    return connection


def _check_version(connection: sqlite3.Connection, migrations: Sequence[str]) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(migrations):
        raise DatabaseError(f"its format {version} is from a newer release")
    return version


def _migrate(connection: sqlite3.Connection, migrations: Sequence[str]) -> None:
    if _check_version(connection, migrations) == len(migrations):
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")  # another daemon may be at it too
        for script in migrations[_check_version(connection, migrations) :]:
            for statement in script.split(";"):
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {len(migrations)}")


def copy_of(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """In memory, where an older format can be migrated."""
    copy = sqlite3.connect(":memory:", isolation_level=None)
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1&mode=ro"
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as original:
        original.backup(copy)
    try:
        _migrate(copy, migrations)
    except DatabaseError as error:
        raise sqlite3.DatabaseError(error) from None
    return copy


def copy(source: Path, target: Path) -> None:
    with (
        contextlib.closing(sqlite3.connect(source)) as original,
        contextlib.closing(sqlite3.connect(target)) as duplicate,
    ):
        original.backup(duplicate)


def expendable(path: Path, migrations: Sequence[str]) -> Database:
    """Opens a database that holds no user data, and begins anew if it is damaged."""
    database = Database(path, migrations, durable=False)
    if "not a database" not in database.problem and "malformed" not in database.problem:
        return database
    log.warning("%s; starting anew", database.problem)
    for suffix in "", "-wal", "-shm":
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    return Database(path, migrations, durable=False)
