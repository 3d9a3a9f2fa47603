"""Requests about the daemon as a whole."""

from __future__ import annotations

from compiled import compilers
from compiled.base.text import encodable
from compiled.compilers import selectors
from compiled.protocol import messages as m
from compiled_daemon.base.shutdown import Shutdown
from compiled_daemon.devices.inventory import Inventory
from compiled_daemon.handlers.status import Status
from compiled_daemon.model.caller import Caller
from compiled_daemon.store.database.totals import Totals


class ServiceHandlers:
    """Reports on the daemon, and stops it."""

    def __init__(
        self, status: Status, totals: Totals, inventory: Inventory, shutdown: Shutdown
    ) -> None:
        self._status = status
        self._totals = totals
        self._inventory = inventory
        self._shutdown = shutdown

    async def stats(self, caller: Caller, request: m.GetStats) -> m.Stats:
        return m.Stats(await self._status.values(caller))

    async def zero_stats(self, caller: Caller, request: m.ZeroStats) -> m.Done:
        caller.require_trust("reset the totals")
        await self._totals.save(zero=True)
        return m.Done()

    async def settings(self, caller: Caller, request: m.GetSettings) -> m.Settings:
        return self._status.settings()

    async def devices(self, caller: Caller, request: m.GetDevices) -> m.Devices:
        views, errors = await self._inventory.working_views(request.environment, caller)
        found = [device for view in views for device in view.devices]
        if errors and not selectors.matching(found, request.selector or "all"):
            raise next(iter(errors.values()))
        problems = {name: encodable(error.message) for name, error in errors.items()}
        return m.Devices(tuple(selectors.select(found, request.selector)), problems=problems)

    async def start_spare(self, caller: Caller, request: m.StartSpare) -> m.Done:
        caller.require_trust("start a spare worker")
        self._inventory.start_spare_worker(compilers.get(request.backend), request.environment)
        return m.Done()

    async def stop(self, caller: Caller, request: m.Stop) -> m.Done:
        caller.require_trust("stop it")
        await self._shutdown.request()
        return m.Done()
