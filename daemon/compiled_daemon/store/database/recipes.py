"""Remembers what was built, so that it can be built again and a miss can be explained."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from compiled.compilers.job import Job
from compiled.errors import DatabaseError
from compiled_daemon.base.folders import Folders
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.model.entry import Meta
from compiled_daemon.model.order import Order
from compiled_daemon.model.recipe import Recipe, RecipeDetails
from compiled_daemon.store.database import jobs
from compiled_daemon.store.database.sqlite import Row, expendable

_FLUSH_SECONDS = 1.0
_MOST_LAUNCHES = 64
_ROW_BYTES = 300  # keys and indexes
MIGRATIONS = (
    """
    CREATE TABLE jobs (content TEXT PRIMARY KEY, size INTEGER, job BLOB);  -- zlib of msgpack
    CREATE TABLE recipes (
        uid INTEGER, digest TEXT, content TEXT,
        details BLOB,      -- msgpack
        uses INTEGER, used REAL, created REAL,
        missed REAL, reason TEXT,  -- its latest miss
        replaced INTEGER,  -- built again for a newer driver
        source TEXT, family TEXT, seconds REAL,  -- to find its relatives
        backend TEXT, driver TEXT,
        PRIMARY KEY (uid, digest));
    CREATE INDEX by_content ON recipes (content);
    CREATE INDEX by_driver ON recipes (backend, driver);
    CREATE INDEX by_miss ON recipes (missed)
    """,
    """
    CREATE TABLE headers (digest BLOB PRIMARY KEY, text BLOB);  -- zlib
    CREATE TABLE reads (content TEXT, digest BLOB, PRIMARY KEY (content, digest)) WITHOUT ROWID
    """,
)


def _from_row(row: Row) -> Recipe:
    return Recipe._make((*row[:3], msgspec.msgpack.decode(row[3], type=RecipeDetails), *row[4:13]))


def _add_launches(db: sqlite3.Connection, uid: int, digest: str, paths: tuple[str, ...]) -> None:
    where = "WHERE uid = ? AND digest = ?"
    row = paths and db.execute(f"SELECT details FROM recipes {where}", (uid, digest)).fetchone()
    if row:
        details = msgspec.msgpack.decode(row[0], type=RecipeDetails)
        launches = tuple(dict.fromkeys((*details.launches, *paths)))[-_MOST_LAUNCHES:]
        if launches != details.launches:
            packed = msgspec.msgpack.encode(msgspec.structs.replace(details, launches=launches))
            db.execute(f"UPDATE recipes SET details = ? {where}", (packed, uid, digest))


@dataclass(slots=True)
class _Note:
    order: Order
    meta: Meta
    first: float
    uses: int = 0
    missed: float = 0.0
    reason: str = ""

    def add(self, uses: int, miss_reason: str) -> None:
        self.uses += uses
        if miss_reason:
            self.missed, self.reason = time.time(), miss_reason

    def recipe(self) -> Recipe:
        order, device = self.order, self.order.target.device
        details = RecipeDetails(
            backend=device.backend,
            platform=device.platform,
            device=device.name,
            architecture=device.architecture,
            driver=device.driver,
            driver_version=device.driver_version,
            environment=order.target.profile.environment,
            steering=order.target.steering,
            routine=order.label.routine,
            precision=order.label.precision,
            name=order.naming.parts[-1].name if order.naming.parts else b"",
            kernels=tuple(kernel.name for kernel in self.meta.kernels),
            parameters=dict(order.parameters),
            renames=dict(order.naming.renames),
            launches=self.meta.launches,
        )
        made = Recipe.new(order.label.uid, order.digest, order.job_digest, details, order.job)
        return made._replace(
            uses=self.uses,
            used=time.time(),
            created=self.first,
            missed=self.missed,
            reason=self.reason,
            seconds=self.meta.seconds,
        )


class Recipes:
    """Notes gather in memory and are written together, off the path of a hit."""

    def __init__(self, folders: Folders, config: LiveConfig) -> None:
        self._config = config
        self._database = expendable(folders.databases / "recipes.sqlite", MIGRATIONS)
        self._notes: dict[tuple[int, str], _Note] = {}
        self._tasks = Tasks()
        self._size: int | None = None

    @property
    def max_size(self) -> int:
        return self._config.now.cache.recipe_size

    def note(self, order: Order, meta: Meta, uses: int = 0, missed: str = "") -> None:
        # What a link takes is of no use to another driver.
        if order.job.inputs or order.job.size > self.max_size or not self.max_size:
            return
        if not self._notes:
            loop = asyncio.get_running_loop()
            loop.call_later(_FLUSH_SECONDS, lambda: self._notes and self._tasks.start(self.flush()))
        key = order.label.uid, order.digest
        note = self._notes.get(key) or self._notes.setdefault(key, _Note(order, meta, time.time()))
        note.add(uses, missed)

    async def flush(self) -> None:
        notes, self._notes = list(self._notes.values()), {}
        # Recipes are a convenience, and a full disk may lose some.
        with contextlib.suppress(DatabaseError):
            await self.add((note.recipe(), note.order.job) for note in notes)

    async def add(self, recipes: Iterable[tuple[Recipe, Job]], *, merge: bool = False) -> None:
        """Uses add up; with `merge` the higher count stays, so that it can be repeated."""
        uses = "max(uses, excluded.uses)" if merge else "uses + excluded.uses"

        def change(db: sqlite3.Connection) -> None:
            size = self._measure(db) if self._size is None else self._size
            for recipe, job in recipes:
                size += jobs.add(db, recipe.content, job)
                details = msgspec.msgpack.encode(recipe.details)
                size += len(details) + _ROW_BYTES  # too much if it is there; `_shrink` counts anew
                db.execute(
                    "INSERT INTO recipes VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?) "
                    f"ON CONFLICT (uid, digest) DO UPDATE SET uses = {uses}, "
                    "used = max(used, excluded.used), replaced = 0, "
                    "reason = CASE WHEN excluded.missed THEN excluded.reason ELSE reason END, "
                    "missed = max(missed, excluded.missed)",
                    (
                        *recipe[:3],
                        details,
                        *recipe[4:],
                        recipe.details.backend,
                        recipe.details.driver,
                    ),
                )
                _add_launches(db, recipe.uid, recipe.digest, recipe.details.launches)
            self._size = self._shrink(db) if size > self.max_size else size

        await self._database.write(change)

    async def note_launches(self, uid: int, meta: Meta) -> None:
        await self.flush()
        with contextlib.suppress(DatabaseError):
            await self._database.write(
                lambda db: _add_launches(db, uid, meta.digest, meta.launches)
            )

    async def launches(self, uid: int, content: str) -> list[str]:
        """Returns the launch code that this job has needed, under any driver."""
        with contextlib.suppress(DatabaseError):
            recipes = await self._select(uid, "AND content = ?", content)
            return [path for each in recipes for path in each.details.launches]
        return []

    def _measure(self, db: sqlite3.Connection) -> int:
        rows = f"SELECT total(length(details) + {_ROW_BYTES}) FROM recipes"
        return int(db.execute(f"SELECT ({jobs.SIZE_QUERY}) + ({rows})").fetchone()[0])

    def _shrink(self, db: sqlite3.Connection) -> int:
        """Forget the least recently used, a tenth at a time."""
        while (size := self._measure(db)) > self.max_size * 0.9:
            db.execute(
                "DELETE FROM recipes WHERE rowid IN (SELECT rowid FROM recipes "
                "ORDER BY replaced DESC, used LIMIT (SELECT count(*) / 10 + 1 FROM recipes))"
            )
            jobs.drop_unused(db)
        return size

    async def forget(self, before: float, wanted: Callable[[Recipe], bool]) -> None:
        """Drops the recipes that match, and were last used before that time."""

        def change(db: sqlite3.Connection) -> None:
            old = map(_from_row, db.execute("SELECT * FROM recipes WHERE used < ?", [before]))
            keys = [(each.uid, each.digest) for each in old if wanted(each)]
            db.executemany("DELETE FROM recipes WHERE uid = ? AND digest = ?", keys)
            jobs.drop_unused(db)
            self._size = None

        await self.flush()
        with contextlib.suppress(DatabaseError):
            await self._database.write(change)

    async def most_used(self, uid: int | None) -> list[Recipe]:
        """Returns one user's recipes, or everybody's, the most used first."""
        return await self._select(uid, "ORDER BY uses DESC, used DESC")

    async def current(self, uid: int) -> list[Recipe]:
        """Returns a user's recipes, without those that a newer driver has built again."""
        return await self._select(uid, "AND NOT replaced")

    async def latest_misses(self, uid: int, limit: int) -> list[Recipe]:
        return await self._select(uid, "AND missed ORDER BY missed DESC LIMIT ?", limit)

    async def relatives(self, recipe: Recipe, limit: int) -> list[Recipe]:
        """Returns earlier recipes with its source or its name, the most alike first."""
        rest = (
            "AND created < ? AND (source = ? OR family = ?) "
            "ORDER BY content = ? DESC, source = ? DESC, created DESC LIMIT ?"
        )
        values = recipe.created, recipe.source, recipe.family, recipe.content, recipe.source, limit
        return await self._select(recipe.uid, rest, *values)

    async def _select(self, uid: int | None, rest: str = "", *values: object) -> list[Recipe]:
        """One user's recipes, or everybody's. `rest` goes on from the WHERE clause."""
        await self.flush()
        query = f"SELECT * FROM recipes WHERE (? IS NULL OR uid = ?) {rest}"
        return await self._database.write(
            lambda db: list(map(_from_row, db.execute(query, (uid, uid, *values))))
        )

    async def outdated(self, backend: str, drivers: set[str]) -> list[Recipe]:
        """Those of a back end that none of these drivers built, the most used first."""
        marks = ",".join("?" * len(drivers))
        rest = f"AND NOT replaced AND backend = ? AND driver NOT IN ({marks}) ORDER BY uses DESC"
        return await self._select(None, rest, backend, *drivers)

    def backends(self) -> list[str]:
        return [name for (name,) in self._read("SELECT DISTINCT backend FROM recipes")]

    def empty(self) -> bool:
        return not self._read("SELECT 1 FROM recipes LIMIT 1")

    async def job(self, content: str) -> Job | None:
        # On the writer's thread, since a job is large.
        with contextlib.suppress(DatabaseError, zlib.error, msgspec.DecodeError):
            return await self._database.write(lambda db: jobs.read(db, content))
        return None

    def seconds(self, content: str) -> float:
        """What this job took to compile, on any device; 0 if that is not known."""
        rows = self._read("SELECT max(seconds) FROM recipes WHERE content = ?", content)
        return float(rows[0][0] or 0) if rows else 0.0

    def _read(self, query: str, *values: object) -> list[Row]:
        with contextlib.suppress(DatabaseError):
            return self._database.read(query, *values)
        return []

    async def hand_over(self, old: Recipe, digests: Iterable[str]) -> None:
        """The builds for a newer driver take the old recipe's place, and its count of uses."""
        await self.flush()
        where = "WHERE uid = ? AND digest = ?"
        heirs = ((old.uses, old.uid, digest) for digest in digests)
        await self._database.execute(f"UPDATE recipes SET uses = max(uses, ?) {where}", *heirs)
        await self._database.execute(f"UPDATE recipes SET replaced = 1 {where}", old[:2])

    async def close(self) -> None:
        await self._tasks.finish()
        if self._notes:  # Even an empty write would bring back a folder that was removed.
            await self.flush()
        self._database.close()
