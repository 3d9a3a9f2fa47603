"""Hand-written programs that win over a routine's own."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

import msgspec

from compiled.compilers.job import Job
from compiled.errors import DatabaseError
from compiled.protocol.records import Device, Launch, Shapes
from compiled_daemon.model.caller import SHARED, Caller
from compiled_daemon.store.database.runtimes import as_json
from compiled_daemon.store.database.sqlite import Database, Row

_KEY = "owner = ? AND routine = ? AND platform = ? AND device = ? AND shapes = ?"


class PinnedProgram(NamedTuple):
    owner: int
    routine: str
    platform: str
    device: str
    shapes: Shapes
    launches: tuple[Launch, ...]
    job: Job
    digest: str

    @classmethod
    def of(cls, row: Row) -> PinnedProgram:
        return cls(
            row[0],
            row[1],
            row[2],
            row[3],
            msgspec.json.decode(row[4], type=Shapes),
            msgspec.json.decode(row[5], type=tuple[Launch, ...]),
            msgspec.msgpack.decode(row[6], type=Job),
            row[7],
        )

    @property
    def key(self) -> Row:
        return self.owner, self.routine, self.platform, self.device, as_json(self.shapes)

    def row(self) -> Row:
        job = msgspec.msgpack.encode(self.job)
        return *self.key, as_json(self.launches), job, self.digest, time.time()


class PinTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(
        self, caller: Caller, routine: str, shapes: Shapes, device: Device
    ) -> PinnedProgram | None:
        for owner in dict.fromkeys((caller.scope, SHARED)):
            key = owner, routine, device.platform, device.name, as_json(shapes)
            if rows := self._database.read(f"SELECT * FROM pins WHERE {_KEY}", *key):
                return PinnedProgram.of(rows[0])
        return None

    def visible(self, caller: Caller) -> list[PinnedProgram]:
        query = "SELECT * FROM pins WHERE owner IN (?, ?)"
        return list(map(PinnedProgram.of, self._database.read(query, caller.scope, SHARED)))

    def digests(self) -> set[str]:
        """The binaries that are never evicted."""
        with contextlib.suppress(DatabaseError):
            return {digest for (digest,) in self._database.read("SELECT digest FROM pins")}
        return set()

    async def put(self, pin: PinnedProgram) -> None:
        await self._database.execute("REPLACE INTO pins VALUES (?,?,?,?,?,?,?,?,?)", pin.row())

    async def follow(self, pin: PinnedProgram, digest: str) -> None:
        """After a driver upgrade the pin has another binary."""
        if digest != pin.digest:
            with contextlib.suppress(DatabaseError):
                statement = f"UPDATE pins SET digest = ? WHERE {_KEY}"
                await self._database.execute(statement, (digest, *pin.key))

    async def delete(self, pins: list[PinnedProgram]) -> None:
        await self._database.execute(f"DELETE FROM pins WHERE {_KEY}", *(p.key for p in pins))
