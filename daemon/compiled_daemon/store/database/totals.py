"""The counters' totals, which outlive a daemon."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import time
from collections import Counter
from typing import Any

from compiled.errors import DatabaseError
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.folders import Folders
from compiled_daemon.store.database.sqlite import expendable

MIGRATIONS = ("CREATE TABLE totals (name TEXT, key TEXT, value NUMERIC, PRIMARY KEY (name, key))",)
_SAVE_SECONDS = 2
Numbers = dict[tuple[str, str], float]  # by counter, and by key within one that is a table


class Totals:
    """Only differences are written, so daemons that share a folder add up."""

    def __init__(self, folders: Folders, counters: Counters) -> None:
        self._database = expendable(folders.databases / "totals.sqlite", MIGRATIONS)
        self._counters = counters
        self._saved: Numbers = {}  # this daemon's counters, as far as `_stored` includes them
        self._stored: Numbers = {}
        with contextlib.suppress(DatabaseError):
            self._stored = {(n, k): v for n, k, v in self._database.read("SELECT * FROM totals")}
        self._began = time.time()
        self._saving = asyncio.Lock()

    def _counted(self) -> Numbers:
        return {
            (name, key): number
            for name, value in self._counters.values().items()
            for key, number in (value.items() if isinstance(value, dict) else [("", value)])
        }

    def values(self) -> dict[str, Any]:
        numbers: dict[tuple[str, str], Any] = Counter(self._stored)
        for place, number in self._counted().items():
            numbers[place] += number - self._saved.get(place, 0)
        result: dict[str, Any] = Counters().values() | {"since": round(self._began)}
        for (name, key), number in numbers.items():
            (result.setdefault(name, {}) if key else result)[key or name] = round(number, 3)
        return {
            n: {k: v for k, v in t.items() if v} if isinstance(t, dict) else t
            for n, t in result.items()
        }

    async def save(self, *, zero: bool = False) -> None:
        """Raises DatabaseError. What could not be written is added the next time."""
        async with self._saving:
            counted = self._counted()
            added = [(*at, n - self._saved.get(at, 0)) for at, n in counted.items()]
            since = round(time.time() if zero else self._began)

            def change(db: sqlite3.Connection) -> Numbers:
                db.executemany(
                    "INSERT INTO totals VALUES (?, ?, ?) "
                    "ON CONFLICT (name, key) DO UPDATE SET value = value + excluded.value",
                    added,
                )
                if zero:
                    db.execute("DELETE FROM totals")
                db.execute("INSERT OR IGNORE INTO totals VALUES ('since', '', ?)", [since])
                return {(n, k): v for n, k, v in db.execute("SELECT * FROM totals")}

            if zero or any(number for *_, number in added):
                self._stored, self._saved = await self._database.write(change), counted

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            await asyncio.shield(self._try_to_save())  # A write that is cut off would count twice.

    async def _try_to_save(self) -> None:
        with contextlib.suppress(DatabaseError):
            await self.save()

    async def close(self, *, saves: bool = True) -> None:
        if saves:
            await self._try_to_save()
        self._database.close()
