"""Decides what a prewarm covers: routines, CLBlast, or recorded recipes."""

from __future__ import annotations

from compiled import config as configs
from compiled import messages as m
from compiled.errors import CompiledError
from compiled_daemon.caller import DAEMON, Caller
from compiled_daemon.core import Core
from compiled_daemon.farm.queues import Priority
from compiled_daemon.handlers import clblast, prewarm, recorded
from compiled_daemon.handlers.prewarm import Item
from compiled_daemon.logs import log


async def on_request(core: Core, caller: Caller, request: m.Prewarm) -> m.Prewarmed:
    items = await _items(core, caller, request)
    return m.Prewarmed(await prewarm.run(core, caller, items, Priority.PREWARM))


async def at_start(core: Core) -> None:
    if core.config.prewarm_on_start and (core.config.routines or core.config.clblast):
        try:
            items = await _items(core, DAEMON, m.Prewarm(environment=core.pool.environment))
        except CompiledError as error:
            log.warning("cannot prewarm: %s", error)
        else:
            await prewarm.run_in_background(core, items)


async def _items(core: Core, caller: Caller, request: m.Prewarm) -> list[Item]:
    environment, config = request.environment, core.config
    routines, reader, with_clblast = request.routines or (), caller, request.clblast
    if request.routines is None and not (request.recorded or request.clblast):
        routines, reader, with_clblast = config.routines, DAEMON, config.clblast
        if not (routines or with_clblast):
            routines = configs.catalogue()
    for routine in request.routines or ():
        core.lent_routines[caller.uid, routine.name] = routine
    items = await prewarm.routine_items(core, caller, reader, routines, environment)
    if with_clblast:
        items += await clblast.items(core, caller, environment)
    if request.recorded:
        items += await recorded.items(core, caller, environment)
    return items
