"""Decides what a prewarm covers: routines, CLBlast, or recorded recipes."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from compiled import backend as backends
from compiled import config as configs
from compiled import messages as m
from compiled.errors import CompiledError, RequestError
from compiled.records import Routine
from compiled_daemon.caller import DAEMON, Caller
from compiled_daemon.core import Core
from compiled_daemon.farm.queues import Priority
from compiled_daemon.handlers import clblast, prewarm, recorded
from compiled_daemon.handlers.prewarm import Item
from compiled_daemon.logs import log


async def on_request(core: Core, caller: Caller, request: m.Prewarm) -> m.Prewarmed:
    if request.clblast and caller.trusted and not core.binaries.disk_entries:
        opencl = backends.get("opencl")
        core.background.start(core.inventory.start_workers(opencl, request.environment))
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
    routines = _for_architectures(routines, request.architectures)
    items = await prewarm.routine_items(core, caller, reader, routines, environment)
    if with_clblast:
        items += await clblast.items(core, caller, environment)
    if request.recorded:
        items += await recorded.items(core, caller, environment)
    return items


def _for_architectures(routines: Sequence[Routine], names: Sequence[str]) -> tuple[Routine, ...]:
    result, unused = [], set(names)
    for routine in routines:
        backend = backends.get(routine.backend)
        native = ["native"] * backend.by_architecture
        if own := tuple(n for n in names if backend.names_architecture(n) or n in native):
            routine = msgspec.structs.replace(routine, architectures=own)
            unused -= set(own)
        result.append(routine)
    if unused:
        raise RequestError(
            f"no routine can be built for {min(unused)!r}: CUDA routines take sm_90, compute_90, "
            "lto_90 and the like, and HIP routines such names as gfx90a"
        )
    return tuple(result)
