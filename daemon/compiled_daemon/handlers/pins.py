"""Pins and unpins hand-written programs."""

from __future__ import annotations

from compiled import backend as backends
from compiled import messages as m
from compiled.errors import RequestError, unknown
from compiled.records import Launch, PinEntry
from compiled_daemon.caches.entry import Meta
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.database.pins import Pin
from compiled_daemon.farm.queues import Priority
from compiled_daemon.handlers.build import Counted, carry_out
from compiled_daemon.handlers.caches import choose_targets
from compiled_daemon.handlers.planning import plan_source, target_of


def _shown(pin: Pin) -> PinEntry:
    return PinEntry(pin.routine, pin.shapes, pin.device, pin.launches, pin.digest)


async def pin(core: Core, caller: Caller, request: m.Pin) -> m.Pins:
    """It is built first, so that a source that does not compile replaces nothing."""
    build = request.build
    if build.source is None or not (build.routine and build.shapes and request.launches):
        raise RequestError("a pin needs a source, a routine, shapes and at least one launch")
    backend = backends.get(build.backend)
    with Counted(core, caller):
        target = await target_of(core, caller, build, backend)
        order, _ = await plan_source(core, caller, build, target)
        entry, _ = await carry_out(core, order, Priority.WAITING)
    for launch in request.launches:
        _check(launch, entry.meta)
    where = build.routine, target.device.platform, target.device.name, build.shapes
    made = Pin(caller.scope, *where, request.launches, order.job, order.digest)
    await core.pins.put(made)
    if not core.binaries.on_disk(order.digest):
        await core.binaries.store(entry)
    return m.Pins((_shown(made),))


def _check(launch: Launch, meta: Meta) -> None:
    names = [kernel.name for kernel in meta.kernels] + list(meta.lowered)
    if launch.kernel not in names:
        raise RequestError(unknown("kernel", launch.kernel, names))
    sizes = launch.global_size, launch.local_size or launch.global_size
    if not 1 <= len(sizes[0]) == len(sizes[1]) <= 3 or min(*sizes[0], *sizes[1]) < 1:
        raise RequestError(
            f"{launch.kernel} needs a global and a local size of the same 1 to 3 positive numbers"
        )


async def get_pins(core: Core, caller: Caller, request: m.GetPins) -> m.Pins:
    found = [
        each
        for each in core.pins.visible(caller)
        if request.routine in (None, each.routine) and request.shapes in (None, each.shapes)
    ]
    if request.device is not None:
        targets = await choose_targets(core, caller, request.device, request.environment)
        devices = {(each.device.platform, each.device.name) for each in targets}
        found = [each for each in found if (each.platform, each.device) in devices]
    if request.remove:
        found = [each for each in found if each.owner == caller.scope]
        await core.pins.delete(found)
    return m.Pins(tuple(map(_shown, found)))
