"""Resolves a request to an order: device, pin, options, parameters, snapshot, key."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from compiled import backend as backends
from compiled import messages as m
from compiled import routines
from compiled.backend import Backend
from compiled.errors import RequestError
from compiled.records import Launch, Routine
from compiled.routines import Part
from compiled_daemon.caches.entry import Label
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.keys.headers import Search
from compiled_daemon.keys.order import Naming, Order, binary_digest
from compiled_daemon.keys.view import Target

_MAX_NAME = 1024


class Plan(NamedTuple):
    order: Order
    closed: bool = False  # nothing outside the request can change it
    launches: tuple[Launch, ...] = ()


async def plan(core: Core, caller: Caller, request: m.Build) -> Plan:
    if max(map(len, (request.routine, request.context, request.precision))) > _MAX_NAME:
        raise RequestError(f"a name is over the limit of {_MAX_NAME} characters")
    if request.source is None and not request.routine:
        raise RequestError("a build needs a source or the name of a routine")
    if (request.best and not request.shapes) or (request.shapes and not request.routine):
        raise RequestError("`best` needs `shapes`, and `shapes` needs the name of a routine")
    known = core.known_routine(request.routine, caller) if request.source is None else None
    backend = backends.get(known.backend if known else request.backend)
    target = await target_of(core, caller, request, backend)

    if request.shapes:
        if pin := core.pins.find(caller, request.routine, request.shapes, target.device):
            label = Label(caller.uid, request.routine, request.precision)
            order = Order.of(pin.job, target, label, caller.pid)
            await core.pins.follow(pin, order.digest)
            return Plan(order, launches=pin.launches)
        if request.best:
            request = _with_best(core, caller, request, target)
    if request.source is not None:
        order, closed = await plan_source(core, caller, request, target)
        return Plan(order, closed and not request.shapes)
    routine, reader = core.routine(request.routine, caller)
    if request.names:
        routine = msgspec.structs.replace(routine, names=routine.names + request.names)
    precision = routines.choose_precision(routine, request.precision)
    given = _listed(request.options), request.parameters
    return Plan(await plan_routine(core, caller, reader, routine, target, precision, *given))


async def target_of(core: Core, caller: Caller, request: m.Build, backend: Backend) -> Target:
    arch = request.arch
    if backend.by_architecture:
        arch = routines.chosen_arch(arch, backend.parse(request.options).arch)
    return await core.inventory.target(backend, request.environment, request.device, caller, arch)


def _listed(options: bytes | tuple[bytes, ...]) -> tuple[bytes, ...]:
    return (options,) if isinstance(options, bytes) else options


def _with_best(core: Core, caller: Caller, request: m.Build, target: Target) -> m.Build:
    ranked = core.runtimes.ranked(caller, request.routine, request.shapes, target.device)
    if not ranked:
        return request
    options = (*map(os.fsencode, ranked[0].options), *_listed(request.options))
    parameters = ranked[0].parameters | request.parameters
    if request.source is not None:
        options = (*(f"-D{n}={v}".encode() for n, v in sorted(parameters.items())), *options)
    return msgspec.structs.replace(request, options=options, parameters=parameters)


async def plan_source(
    core: Core, caller: Caller, request: m.Build, target: Target
) -> tuple[Order, bool]:
    """With whether the request alone decides it."""
    assert request.source is not None
    backend = backends.get(target.device.backend)
    if request.headers:
        routines.check_header_names(request.headers)
    options = backend.parse(request.options)
    search = Search(tuple(dict.fromkeys(options.folders)), request.headers, working_folder=True)
    snapshot = await core.snapshots.take(
        caller, backend.name, request.source, options, search, request.names
    )
    order = Order(
        digest=binary_digest(target, snapshot.digest),
        content=snapshot.digest,
        job=snapshot.job,
        target=target,
        label=Label(caller.uid, request.routine, request.precision),
        pid=caller.pid,
        export=request.export,
        parameters=request.parameters,
        naming=Naming((Part(request.name, 1),) if request.name else (), snapshot.renames),
    )
    return order, not snapshot.read


async def plan_routine(
    core: Core,
    caller: Caller,
    reader: Caller,
    routine: Routine,
    target: Target,
    precision: str,
    extra: Sequence[bytes],
    parameters: Mapping[str, int],
) -> Order:
    backend = backends.get(routine.backend)
    sources = await reader.read(routine.sources)
    values = _tuned(core, caller, routine, target, precision) | dict(parameters)
    expansion = routines.expand(routine, sources, precision, values, extra)
    options = backend.parse(expansion.options)
    own = routines.expand(routine, sources, precision, values).options if extra else None
    if own is not None and not set(options.folders) <= set(backend.parse(own).folders):
        reader = caller  # the daemon opens no folder on a client's word
    search = Search(tuple(dict.fromkeys(options.folders)), {}, working_folder=False)
    snapshot = await core.snapshots.take(
        reader, backend.name, expansion.source, options, search, routine.names
    )
    return Order(
        digest=binary_digest(target, snapshot.digest),
        content=snapshot.digest,
        job=snapshot.job,
        target=target,
        label=Label(caller.uid, routine.name, precision),
        pid=caller.pid,
        parameters=expansion.parameters,
        naming=Naming(expansion.parts, snapshot.renames),
    )


def _tuned(
    core: Core, caller: Caller, routine: Routine, target: Target, precision: str
) -> dict[str, int]:
    """A kernel with no whole entry for the device adds nothing: the source's defaults hold."""
    values = dict(routine.parameters)
    for kernel in (routine.name, *routine.kernels):
        fixed = core.fixed_tuning(kernel, routine if kernel == routine.name else None)
        found = core.parameters.resolve(caller, kernel, precision, target.device, fixed)
        if found and not found.missing:
            values |= found.parameters
    return values
