"""Requests about the daemon as a whole."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator

from compiled import messages as m
from compiled import selectors
from compiled.text import encodable
from compiled.version import __version__
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.worker.confine import landlock_version


async def stats(core: Core, caller: Caller, request: m.GetStats) -> m.Stats:
    queues, now = core.builder.queues, time.monotonic()
    builds = [
        {
            "program": ticket.title
            if caller.trusted or ticket.uid == caller.uid
            else "(another user's)",
            "device": ticket.away or ticket.device,
            "priority": ticket.priority.name.lower(),
            "seconds": round(now - (ticket.started or now), 1),
        }
        for ticket in sorted(queues.running | queues.away, key=lambda each: each.started or now)
    ]
    fleet = {
        "remote": core.tier.status if core.tier else core.tier_off,
        "dask": core.builder.overflow.status if core.builder.overflow else "",
    }
    about = {
        "queues": dict(Counter(ticket.device for ticket in queues.queued)),
        "builds": builds,
        "fleet": {name: encodable(status) for name, status in fleet.items() if status},
        "pid": os.getpid(),
        "version": __version__,
        "cache": encodable(str(core.folders.cache)),
        "confined": core.config.confine
        and core.config.isolation == "process"
        and landlock_version() > 0,
        "problems": list(map(encodable, _problems(core))),
    }
    return m.Stats(core.counters.values() | core.gauges() | about)


def _problems(core: Core) -> Iterator[str]:
    if core.database.problem:
        yield f"{core.database.problem}; restore it or move it aside, and restart the daemon"
    if core.pool.disk_full():
        yield f"the disk of {core.folders.cache} is full; free some space"
    elif core.binaries.store_problem:
        yield f"{core.binaries.store_problem}; check the folder's owner and mode"


async def devices(core: Core, caller: Caller, request: m.GetDevices) -> m.Devices:
    views = await core.inventory.views(request.environment, caller)
    found = [device for view in views for device in view.devices]
    return m.Devices(tuple(selectors.select(found, request.selector)))


async def stop(core: Core, caller: Caller, request: m.Stop) -> m.Done:
    caller.require_trust("stop it")
    await core.stop()
    return m.Done()
