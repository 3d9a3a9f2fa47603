"""Tuning parameters and measured runtimes."""

from __future__ import annotations

import itertools
import math

import msgspec

from compiled import backend as backends
from compiled import messages as m
from compiled import routines, tuning
from compiled.errors import RequestError, unknown
from compiled.records import Device, DeviceRef, Measurement, TuningEntry
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.database.parameters import merged, rank
from compiled_daemon.handlers.caches import choose_targets

_MAX_HOLD_SECONDS = 60


async def _device(
    core: Core, caller: Caller, request: m.Request, name: str, wanted: DeviceRef | str | None
) -> Device:
    """As for a build: the first that matches, of the routine's back end if `name` is a routine."""
    if routine := core.known_routine(name, caller):
        backend = backends.get(routine.backend)
        return (await core.inventory.target(backend, request.environment, wanted, caller)).device
    return (await choose_targets(core, caller, wanted, request.environment))[0].device


def _fixed(core: Core, caller: Caller, kernel: str) -> list[TuningEntry]:
    return core.fixed_tuning(kernel, core.known_routine(kernel, caller))


def _all_entries(core: Core, caller: Caller) -> list[TuningEntry]:
    lent = (name for uid, name in core.lent_routines if uid == caller.uid)
    names = dict.fromkeys((*core.routines, *lent, *(e.kernel for e in core.config.tuning_entries)))
    fixed = (entry for name in names for entry in _fixed(core, caller, name))
    return [*(each.entry for each in merged(core.parameters.stored(caller, None))), *fixed]


def _names(core: Core, caller: Caller, kernel: str) -> list[str]:
    names = core.parameters.names(caller, kernel, _fixed(core, caller, kernel))
    if not names:
        known = dict.fromkeys(entry.kernel for entry in _all_entries(core, caller))
        raise RequestError(unknown("kernel", kernel, known), reason="unknown-kernel")
    return names


def _precision(core: Core, caller: Caller, kernel: str, given: str) -> str:
    if routine := core.known_routine(kernel, caller):
        return routines.choose_precision(routine, given if routine.precisions else "")
    return routines.precision_name(given or "single")


def _resolved(core: Core, caller: Caller, kernel: str, precision: str, device: Device) -> m.Reply:
    found = core.parameters.resolve(caller, kernel, precision, device, _fixed(core, caller, kernel))
    if found is None:
        raise RequestError(
            f"no entry of {kernel} is for {precision} precision on {device.name}; "
            f"`compiled db ls {kernel}` lists them",
            reason="no-entry",
        )
    return m.Parameters(found)


async def get_parameters(core: Core, caller: Caller, request: m.GetParameters) -> m.Reply:
    kernel = request.kernel
    _names(core, caller, kernel)
    device = await _device(core, caller, request, kernel, request.device)
    return _resolved(
        core, caller, kernel, _precision(core, caller, kernel, request.precision), device
    )


async def set_parameters(core: Core, caller: Caller, request: m.SetParameters) -> m.Reply:
    kernel = request.kernel
    tuning.check_complete(kernel, request.parameters, _names(core, caller, kernel))
    precision = _precision(core, caller, kernel, request.precision)
    device = await _device(core, caller, request, kernel, request.device)
    source = "tuned" if request.tuned else "override"
    entry = tuning.entry_for(device, kernel, precision, request.parameters, source)
    await core.parameters.put(caller, [entry])
    return _resolved(core, caller, kernel, precision, device)


async def reset_parameters(core: Core, caller: Caller, request: m.ResetParameters) -> m.Done:
    kernel = request.kernel
    _names(core, caller, kernel)
    precision = request.precision and routines.precision_name(request.precision)
    device = await _device(core, caller, request, kernel, request.device)
    exact = tuning.entry_for(device, kernel, precision, {}, "override")
    doomed = [
        entry
        for _, entry in core.parameters.stored(caller, kernel)
        if (request.results or entry.source == "override")
        and rank(entry, precision or entry.precision, exact)
    ]
    return m.Done(await core.parameters.delete(caller, doomed))


async def import_parameters(core: Core, caller: Caller, request: m.ImportParameters) -> m.Reply:
    entries = [
        tuning.normalised(msgspec.structs.replace(each, source="imported", slot=""))
        for each in request.entries
    ]
    await core.parameters.put(caller, entries)
    touched = {(each.kernel, each.precision, each.device) for each in entries}
    return m.TuningEntries(
        tuple(
            each
            for _, each in merged(core.parameters.stored(caller, None))
            if each.source == "imported" and (each.kernel, each.precision, each.device) in touched
        )
    )


async def list_parameters(core: Core, caller: Caller, request: m.ListParameters) -> m.Reply:
    if request.kernel is not None:
        _names(core, caller, request.kernel)
    entries = (each for each in _all_entries(core, caller) if request.kernel in (None, each.kernel))
    return m.TuningEntries(tuple(sorted(entries, key=lambda each: each.kernel)))


async def record_runtime(core: Core, caller: Caller, request: m.RecordRuntime) -> m.Done:
    if not request.seconds or not all(0 < each < math.inf for each in request.seconds):
        raise RequestError("runtimes must be positive numbers of seconds")
    if not request.routine:
        raise RequestError("a runtime needs the name of a routine")
    tuning.check_values(request.parameters)
    device = await _device(core, caller, request, request.routine, request.device)
    await core.runtimes.record(caller, request, device)
    return m.Done(len(request.seconds))


async def get_runtimes(core: Core, caller: Caller, request: m.GetRuntimes) -> m.Runtimes:
    if request.count is not None and request.count < 0:
        raise RequestError(f"the count cannot be {request.count}")
    device = await _device(core, caller, request, request.routine, request.device)
    ranked = core.runtimes.ranked(caller, request.routine, request.shapes, device)
    winners: list[Measurement] = []
    losers: list[Measurement] = []
    for _, group in itertools.groupby(ranked, lambda each: each.shapes):
        winners += itertools.islice(group, request.count)
        losers += group  # noqa: B031 (what is left of it)
    if request.prune:
        await core.runtimes.delete(caller, losers, device)
    return m.Runtimes(tuple(winners), len(losers) * request.prune)


async def hold(core: Core, caller: Caller, request: m.Hold) -> m.Done:
    queues = core.builder.queues
    if not request.seconds > 0:
        return m.Done(queues.release(caller.pid))
    try:
        await queues.hold(caller.pid, max(1, min(request.seconds, _MAX_HOLD_SECONDS)))
    except BaseException:
        queues.release(caller.pid)
        raise
    return m.Done()
