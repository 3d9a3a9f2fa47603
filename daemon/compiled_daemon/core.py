"""The daemon's parts, put together."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable

from cachetools import LRUCache

from compiled import config as configs
from compiled.config import Config
from compiled.errors import RequestError, unknown
from compiled.records import Routine
from compiled_daemon.caches.binaries import Binaries
from compiled_daemon.caches.programs import Programs
from compiled_daemon.caller import DAEMON, Caller
from compiled_daemon.counters import Counters
from compiled_daemon.farm import budget
from compiled_daemon.farm.builder import Builder
from compiled_daemon.farm.pool import Pool
from compiled_daemon.folders import Folders
from compiled_daemon.keys.inventory import Inventory
from compiled_daemon.keys.snapshots import Snapshots
from compiled_daemon.tasks import Tasks


class Core:
    stop: Callable[[], Awaitable[None]]
    """Drains the daemon. The server sets it."""

    def __init__(self, config: Config, folders: Folders, workers: int | None) -> None:
        self.config = config
        self.folders = folders
        self.started = time.monotonic()
        self.counters = Counters()
        self.background = Tasks()
        count = workers or config.workers or budget.cpus()
        self.pool = Pool(config, count, folders.scratch, self.counters)
        self.inventory = Inventory(self.pool)
        self.snapshots = Snapshots(config.limits)
        self.binaries = Binaries(folders.cache, config.cache, self.counters)
        self.programs = Programs(config.cache.programs)
        self.builder = Builder(self.binaries, self.pool, self.counters)
        self.routines = {each.name: each for each in (*configs.catalogue(), *config.routines)}
        self.lent_routines: LRUCache[tuple[int, str], Routine] = LRUCache(8192)  # by user

    def routine(self, name: str, caller: Caller) -> tuple[Routine, Caller]:
        """The routine of that name, and who reads its files."""
        if lent := self.lent_routines.get((caller.uid, name)):
            return lent, caller
        if name not in self.routines:
            own = [each for uid, each in self.lent_routines if uid == caller.uid]
            raise RequestError(unknown("routine", name, [*self.routines, *own]))
        return self.routines[name], DAEMON

    async def close(self) -> None:
        await self.background.cancel()
        self.pool.close()
        await self.builder.flights.cancel()
        await self.binaries.close()
