"""Puts the daemon's parts together, and gives each what it uses."""

from __future__ import annotations

from pathlib import Path

from compiled.base import settings
from compiled.protocol import messages as m
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.folders import Folders
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.shutdown import Shutdown
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.commands.probes import Findings
from compiled_daemon.devices.inventory import Inventory
from compiled_daemon.devices.probes import Probes
from compiled_daemon.handlers.builds import BuildHandlers
from compiled_daemon.handlers.caches import CacheHandlers
from compiled_daemon.handlers.commands import CommandHandlers
from compiled_daemon.handlers.export_bundle import ExportHandler
from compiled_daemon.handlers.import_bundle import ImportHandler
from compiled_daemon.handlers.leaving import LeavingHandlers
from compiled_daemon.handlers.made import MadeHandlers
from compiled_daemon.handlers.pins import PinHandlers
from compiled_daemon.handlers.service import ServiceHandlers
from compiled_daemon.handlers.sharing import SharingHandlers
from compiled_daemon.handlers.status import Status
from compiled_daemon.handlers.tuning import TuningHandlers
from compiled_daemon.headers.file_digests import FileDigests
from compiled_daemon.headers.header_cache import HeaderCache
from compiled_daemon.headers.snapshots import Snapshots
from compiled_daemon.pipeline.builder import Builder
from compiled_daemon.pipeline.caller_builds import Makers
from compiled_daemon.pipeline.dask.overflow import Overflow
from compiled_daemon.pipeline.driver_files import DriverCacheFiller
from compiled_daemon.pipeline.fatal import FatalBuilds
from compiled_daemon.pipeline.flights import Flights
from compiled_daemon.pipeline.leases import MakerLeases
from compiled_daemon.pipeline.misses import MissLog
from compiled_daemon.pipeline.observed import ObservedBuilds
from compiled_daemon.pipeline.pipeline import Pipeline
from compiled_daemon.pipeline.planner import Planner
from compiled_daemon.pipeline.queues import Queues
from compiled_daemon.pipeline.routine_book import RoutineBook
from compiled_daemon.pipeline.worker_builds import Workers
from compiled_daemon.prewarm.clblast import ClblastItems
from compiled_daemon.prewarm.prewarmer import Prewarmer
from compiled_daemon.prewarm.recorded import RecordedBuilds
from compiled_daemon.prewarm.routines import RoutineItems
from compiled_daemon.prewarm.runner import PrewarmRunner
from compiled_daemon.server.connection import Handlers
from compiled_daemon.store.binaries import Binaries
from compiled_daemon.store.database.parameters import ParameterTable
from compiled_daemon.store.database.pins import PinTable
from compiled_daemon.store.database.recipes import Recipes
from compiled_daemon.store.database.runtimes import RuntimeTable
from compiled_daemon.store.database.schema import tuning_database
from compiled_daemon.store.database.totals import Totals
from compiled_daemon.store.database.user_data import UserData
from compiled_daemon.store.programs import Programs
from compiled_daemon.store.remote.tier import open_tier
from compiled_daemon.worker.blame import Blame
from compiled_daemon.worker.pool import WorkerPool


class Parts:
    """Builds and connects the daemon's parts. Only `Lifecycle` uses it."""

    def __init__(self, config: LiveConfig, folders: Folders) -> None:
        self.counters = counters = Counters()
        self.totals = totals = Totals(folders, counters)
        self.background = background = Tasks()
        self.shutdown = Shutdown()
        self._pool = pool = WorkerPool(config, folders, counters)

        lower = [Path(each) for each in (*config.now.cache.read_only, *settings.read_only_dirs())]
        self._database = database = tuning_database(folders, lower)
        parameters, runtimes, pins = (
            ParameterTable(database),
            RuntimeTable(database),
            PinTable(database),
        )
        user_data = UserData(database)
        self._recipes = recipes = Recipes(folders, config)
        self._binaries = binaries = Binaries(folders, lower, config, counters, pins.digests)
        programs = Programs(config)
        tier, tier_off = open_tier(config.now.remote, counters, binaries)
        self.tier = tier

        inventory = Inventory(pool, Probes(folders.host), config)
        routines = RoutineBook(config)
        queues = Queues(config.budget)
        config.follow_budget(lambda: queues.resize(config.budget))
        dask = config.now.dask
        self._overflow = overflow = Overflow(dask, queues, counters) if dask.scheduler else None
        self.flights = Flights(queues)
        pipeline, fatal = Pipeline(self.flights, binaries, tier), FatalBuilds()
        config.follow(fatal.clear)  # The limits may be higher now.
        workers = Workers(
            config,
            queues,
            Blame(pool, folders),
            overflow,
            ObservedBuilds(config),
            fatal,
            folders,
            binaries,
            recipes,
            counters,
        )
        builder = Builder(pipeline, workers, binaries, programs, recipes, counters)
        header_cache = HeaderCache()
        planner = Planner(
            routines,
            inventory,
            Snapshots(config),
            header_cache,
            builder,
            parameters,
            runtimes,
            pins,
        )
        self._filler = filler = DriverCacheFiller(
            config, folders, binaries, recipes, pool, queues, counters, tier
        )
        misses = MissLog(recipes, counters)

        runner = PrewarmRunner(builder, binaries, recipes, tier, filler, misses)
        self.recorded = RecordedBuilds(
            config, recipes, inventory, pool, runner, background, header_cache
        )
        self.prewarmer = Prewarmer(
            config,
            routines,
            RoutineItems(inventory, planner),
            ClblastItems(inventory, pool, planner),
            self.recorded,
            runner,
            binaries,
            inventory,
            pool,
            background,
        )

        self.status = Status(
            config,
            folders,
            counters,
            totals,
            queues,
            pool,
            binaries,
            programs,
            database,
            overflow,
            tier,
            tier_off,
        )
        builds = BuildHandlers(config, planner, builder, filler, misses, binaries, programs)
        caches = CacheHandlers(inventory, binaries, programs, pins, builder)
        tuning = TuningHandlers(routines, inventory, parameters, runtimes, queues)
        pinning = PinHandlers(inventory, planner, builder, misses, binaries, pins)
        exports = ExportHandler(config, inventory, routines, user_data, binaries, recipes, filler)
        imports = ImportHandler(config, folders, inventory, user_data, binaries, recipes)
        service = ServiceHandlers(self.status, totals, inventory, self.shutdown)
        makers = Makers(config, MakerLeases(), queues, misses, counters, self.shutdown)
        digests = FileDigests()
        made = MadeHandlers(pipeline, makers, binaries, digests)
        commands = CommandHandlers(makers, made, Findings(digests))
        saves = recipes.flush, binaries.flush, totals.save
        leaving = LeavingHandlers(
            config, self.flights, makers.leases, filler.tasks, saves, tier, tier_off
        )
        self.handlers: Handlers = {
            m.Claim: made.claim,
            m.Read: made.read,
            m.Open: made.open,
            m.Deliver: made.deliver,
            m.Identify: made.identify,
            m.Command: commands.command,
            m.Ran: commands.ran,
            m.Build: builds.build,
            m.Loaded: builds.loaded,
            m.GetDriverFiles: builds.driver_files,
            m.Report: builds.report,
            m.Why: builds.why,
            m.Prewarm: self.prewarmer.on_request,
            m.Get: caches.get,
            m.List: caches.list_entries,
            m.Remove: caches.remove,
            m.RemoveOld: caches.remove,
            m.GetParameters: tuning.get_parameters,
            m.SetParameters: tuning.set_parameters,
            m.ResetParameters: tuning.reset_parameters,
            m.ImportParameters: tuning.import_parameters,
            m.ListParameters: tuning.list_parameters,
            m.RecordRuntime: tuning.record_runtime,
            m.GetRuntimes: tuning.get_runtimes,
            m.Hold: tuning.hold,
            m.Pin: pinning.pin,
            m.GetPins: pinning.get_pins,
            m.Export: exports.export,
            m.Import: imports.import_bundle,
            m.ShareTuning: SharingHandlers(user_data, tier, tier_off).share_tuning,
            m.GetStats: service.stats,
            m.ZeroStats: service.zero_stats,
            m.GetSettings: service.settings,
            m.GetDevices: service.devices,
            m.StartSpare: service.start_spare,
            m.Stop: service.stop,
            m.CheckRemote: leaving.check_remote,
            m.Flush: leaving.flush,
        }

    async def finish_work(self) -> None:
        """Waits for the builds that have begun, and for what they write."""
        await self.flights.finish()
        await self._filler.tasks.finish()
        if self.tier:
            await self.tier.finish_writes()

    async def close(self, *, saves_totals: bool = True) -> None:
        await self.background.cancel()
        await self._filler.tasks.cancel()
        self._pool.close()
        await self.flights.cancel()
        for part in self._overflow, self.tier:
            if part:
                await part.close()
        await self._binaries.close()
        await self._recipes.close()
        await self.totals.close(saves=saves_totals)
        self._database.close()
