"""Measured runtimes of a routine, by shapes, device and options."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Iterable

import msgspec

from compiled.protocol import messages as m
from compiled.protocol.records import Device, Measurement, Shapes
from compiled_daemon.model.caller import SHARED, Caller
from compiled_daemon.store.database.sqlite import Database

Choice = tuple[tuple[str, ...], dict[str, int]]


def as_json(value: object) -> str:
    """Equal values give equal text."""
    return msgspec.json.encode(value, order="sorted").decode()


class RuntimeTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def record(self, caller: Caller, run: m.RecordRuntime, device: Device) -> None:
        key = caller.scope, run.routine, device.platform, device.name, as_json(run.shapes)
        choice = as_json((run.options, run.parameters))
        rows = ((*key, choice, os.urandom(8), seconds, time.time()) for seconds in run.seconds)
        await self._database.execute("INSERT INTO runtimes VALUES (?,?,?,?,?,?,?,?,?)", *rows)

    def ranked(
        self, caller: Caller, routine: str, shapes: Shapes | None, device: Device
    ) -> list[Measurement]:
        """Grouped by shapes, the lowest median first."""
        rows = self._database.read(
            "SELECT shapes, choice, id, seconds FROM runtimes "
            "WHERE routine = ? AND platform = ? AND device = ? AND owner IN (?, ?) AND "
            + ("shapes = ?" if shapes else "? IS NULL"),
            *(routine, device.platform, device.name, caller.scope, SHARED),
            shapes and as_json(shapes),
        )
        samples: dict[tuple[str, str], list[float]] = {}
        for its_shapes, choice, _, seconds in set(rows):
            samples.setdefault((its_shapes, choice), []).append(seconds)
        order = sorted(
            (s, statistics.median(each), c, len(each)) for (s, c), each in samples.items()
        )
        result = []
        for its_shapes, median, choice, count in order:
            options, parameters = msgspec.json.decode(choice, type=Choice)
            decoded = msgspec.json.decode(its_shapes, type=Shapes)
            result.append(
                Measurement(routine, decoded, device.name, options, parameters, median, count)
            )
        return result

    async def delete(self, caller: Caller, losers: Iterable[Measurement], device: Device) -> None:
        await self._database.execute(
            "DELETE FROM runtimes WHERE owner = ? AND platform = ? AND device = ? "
            "AND routine = ? AND shapes = ? AND choice = ?",
            *(
                (
                    *(caller.scope, device.platform, device.name, each.routine),
                    *(as_json(each.shapes), as_json((each.options, each.parameters))),
                )
                for each in losers
            ),
        )
