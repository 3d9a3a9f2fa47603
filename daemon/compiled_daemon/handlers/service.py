"""Requests about the daemon as a whole."""

from __future__ import annotations

import os
import time

from compiled import messages as m
from compiled import selectors
from compiled.version import __version__
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core


async def stats(core: Core, caller: Caller, request: m.GetStats) -> m.Stats:
    queues = core.builder.queues
    gauges = {
        "queued": len(queues.queued),
        "building": len(queues.running),
        "workers": len(core.pool),
        "budget": queues.budget,
        "entries": core.binaries.disk_entries,
        "disk_bytes": core.binaries.disk_bytes,
        "memory_bytes": int(core.binaries.memory.currsize),
        "programs": len(core.programs),
        "uptime": round(time.monotonic() - core.started),
        "pid": os.getpid(),
        "version": __version__,
    }
    return m.Stats(core.counters.values() | gauges)


async def devices(core: Core, caller: Caller, request: m.GetDevices) -> m.Devices:
    views = await core.inventory.views(request.environment, caller)
    found = [device for view in views for device in view.devices]
    return m.Devices(tuple(selectors.select(found, request.selector)))


async def stop(core: Core, caller: Caller, request: m.Stop) -> m.Done:
    await core.stop()
    return m.Done()
