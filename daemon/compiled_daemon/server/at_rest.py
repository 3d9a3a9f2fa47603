"""The stats of a cache that no daemon is serving."""

from __future__ import annotations

import contextlib
from typing import Any

from compiled.config import Config
from compiled.version import __version__
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.folders import Folders
from compiled_daemon.store.database.totals import Totals
from compiled_daemon.store.disk import Disk


async def stats(config: Config, *, zero: bool) -> dict[str, Any]:
    with contextlib.closing(Folders(service=False)) as folders:
        totals = Totals(folders, Counters())
        if zero:
            await totals.save(zero=True)
        await totals.close()
    sizes = [each.size for each in Disk(folders.cache).scan()]
    return Counters().values() | {
        "totals": totals.values(),
        "entries": len(sizes),
        "disk_bytes": sum(sizes),
        "max_bytes": int(config.cache.max_size),
        "cache": str(folders.cache),
        "version": __version__,
        "problems": [],
    }
