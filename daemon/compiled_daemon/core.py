"""The daemon's parts, put together."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

from cachetools import LRUCache

from compiled import config as configs
from compiled import settings
from compiled.config import Config
from compiled.errors import RequestError, unknown
from compiled.records import Miss, Routine, TuningEntry
from compiled_daemon.caches.binaries import Binaries
from compiled_daemon.caches.programs import Programs
from compiled_daemon.caller import DAEMON, Caller
from compiled_daemon.counters import Counters
from compiled_daemon.database.parameters import Parameters
from compiled_daemon.database.pins import Pins
from compiled_daemon.database.recipes import Recipes
from compiled_daemon.database.runtimes import Runtimes
from compiled_daemon.database.schema import tuning_database
from compiled_daemon.farm import budget
from compiled_daemon.farm.builder import Builder
from compiled_daemon.farm.finishing import Finishing
from compiled_daemon.farm.pool import Pool
from compiled_daemon.fleet.tier import open_tier
from compiled_daemon.folders import Folders
from compiled_daemon.keys.inventory import Inventory
from compiled_daemon.keys.probes import Probes
from compiled_daemon.keys.snapshots import Snapshots
from compiled_daemon.tasks import Tasks


def _by_name(config: Config) -> dict[str, Routine]:
    return {each.name: each for each in (*configs.catalogue(), *config.routines)}


class Core:
    stop: Callable[[], Awaitable[None]]
    """Drains the daemon. The server sets it."""

    def __init__(self, config: Config, folders: Folders, workers: int | None) -> None:
        self.config = config
        self.folders = folders
        self.started = time.monotonic()
        self.counters = Counters()
        self.background = Tasks()
        self._workers = workers
        self.pool = Pool(config, self._budget(), folders, self.counters)
        self.inventory = Inventory(self.pool, Probes(folders.host))
        self.snapshots = Snapshots(config.limits)
        lower = [Path(each) for each in (*config.cache.read_only, *settings.read_only_dirs())]
        self.database = tuning_database(folders, lower)
        self.parameters = Parameters(self.database)
        self.runtimes = Runtimes(self.database)
        self.pins = Pins(self.database)
        self.recipes = Recipes(folders, config.cache.recipe_size)
        self.binaries = Binaries(
            folders.cache, lower, config.cache, self.counters, self.pins.digests
        )
        self.passes: deque[tuple[int, Miss]] = deque(maxlen=200)  # the latest, by user
        self.programs = Programs(config.cache.programs)
        self.tier, self.tier_off = open_tier(config.remote, self.counters)
        self.builder = Builder(self.binaries, self.pool, self.counters, self.recipes, self.tier)
        queues = self.builder.queues
        self.finishing = Finishing(self.binaries, self.pool, queues, self.counters, self.tier)
        self.routines = _by_name(config)
        self.refused: LRUCache[tuple[int, str], bool] = LRUCache(4096)  # by a guest's driver
        self.lent_routines: LRUCache[tuple[int, str], Routine] = LRUCache(8192)  # by user

    def _budget(self) -> int:
        return self._workers or self.config.workers or budget.cpus()

    def reconfigure(self, config: Config) -> None:
        self.config = self.pool.config = config
        self.routines = _by_name(config)
        self.pool.budget = self.builder.queues.budget = self._budget()
        self.snapshots.limits = config.limits
        self.programs.capacity = config.cache.programs
        self.recipes.max_size = config.cache.recipe_size
        self.binaries.configure(config.cache)
        self.pool.retire_idle()
        self.builder.fatal.clear()  # the limits may be higher now
        self.builder.queues.dispatch()

    def gauges(self) -> dict[str, int]:
        queues = self.builder.queues
        return {
            "queued": len(queues.queued),
            "building": len(queues.running),
            "workers": len(self.pool),
            "budget": queues.budget,
            "entries": self.binaries.disk_entries,
            "disk_bytes": self.binaries.disk_bytes,
            "memory_bytes": int(self.binaries.memory.currsize),
            "programs": len(self.programs),
            "uptime": round(time.monotonic() - self.started),
        }

    def known_routine(self, name: str, caller: Caller) -> Routine | None:
        return self.lent_routines.get((caller.uid, name)) or self.routines.get(name)

    def fixed_tuning(self, kernel: str, routine: Routine | None) -> list[TuningEntry]:
        """The entries that come from the config, and from the routine of the kernel's name."""
        entries = [each for each in self.config.tuning_entries if each.kernel == kernel]
        if routine and routine.parameters:
            entries.append(TuningEntry(kernel, routine.parameters, source="default"))
        return entries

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
        await self.finishing.tasks.cancel()
        self.pool.close()
        await self.builder.flights.cancel()
        for part in self.builder.overflow, self.tier:
            if part:
                await part.close()
        await self.binaries.close()
        await self.recipes.close()
        self.database.close()
