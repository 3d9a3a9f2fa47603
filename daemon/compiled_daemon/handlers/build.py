"""The way of a build request: routine, snapshot, key, caches, farm."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from compiled import backend as backends
from compiled import messages as m
from compiled import routines
from compiled.errors import CompileError, RequestError, UnservableError
from compiled.records import Routine
from compiled.routines import Part
from compiled_daemon.caches import programs
from compiled_daemon.caches.entry import Entry, Label, Meta
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.farm.queues import Priority
from compiled_daemon.keys.headers import Search
from compiled_daemon.keys.inventory import Target
from compiled_daemon.keys.order import Naming, Order, binary_digest

_MAX_NAME = 1024


class Plan(NamedTuple):
    order: Order
    naming: Naming
    parameters: dict[str, int]
    closed: bool = False


async def build(core: Core, caller: Caller, request: m.Build) -> m.Built:
    with counted(core):
        if max(map(len, (request.routine, request.context, request.precision))) > _MAX_NAME:
            raise RequestError(f"a name is over the limit of {_MAX_NAME} characters")
        plan = await (_plan_by_name if request.source is None else _plan)(core, caller, request)
        entry, origin = await carry_out(core, plan, Priority.WAITING, request.context)
    order = plan.order
    return m.Built(
        digest=order.digest,
        origin=origin,
        binary=b"" if request.have == order.digest else entry.binary,
        log=plan.naming.render(entry.meta.log, order.target),
        kernels=entry.meta.kernels,
        device=order.target.device.name,
        seconds=entry.meta.seconds,
        flags=order.job.flags,
        parameters=plan.parameters,
        closed=plan.closed,
    )


@contextmanager
def counted(core: Core) -> Iterator[None]:
    core.counters.requests += 1
    try:
        yield
    except UnservableError as error:
        core.counters.passed(error.reason)
        raise
    except CompileError:
        core.counters.failures += 1
        raise


async def _plan(core: Core, caller: Caller, request: m.Build) -> Plan:
    assert request.source is not None
    backend = backends.get(request.backend)
    if request.headers:
        routines.check_header_names(request.headers)
    if request.arch is not None:
        raise RequestError(f"the {backend.name} back end builds for a device, not for an `arch`")
    target = await core.inventory.target(backend, request.environment, request.device, caller)
    options = backend.parse(request.options)
    search = Search(tuple(dict.fromkeys(options.folders)), request.headers, working_folder=True)
    snapshot = await core.snapshots.take(caller, backend.name, request.source, options, search)
    label = Label(caller.uid, request.routine, request.precision)
    digest = binary_digest(target, snapshot.digest)
    order = Order(digest, snapshot.digest, snapshot.job, target, label, caller.pid, request.export)
    parts = (Part(request.name, 1),) if request.name else ()
    return Plan(order, Naming(parts, snapshot.renames), {}, closed=not snapshot.read)


async def _plan_by_name(core: Core, caller: Caller, request: m.Build) -> Plan:
    if not request.routine:
        raise RequestError("a build needs a source or the name of a routine")
    routine, reader = core.routine(request.routine, caller)
    backend = backends.get(routine.backend)
    target = await core.inventory.target(backend, request.environment, request.device, caller)
    extra = (request.options,) if isinstance(request.options, bytes) else request.options
    precision = routines.choose_precision(routine, request.precision)
    return await plan_routine(
        core, caller, reader, routine, target, precision, extra, request.parameters
    )


async def plan_routine(
    core: Core,
    caller: Caller,
    reader: Caller,
    routine: Routine,
    target: Target,
    precision: str,
    extra: Sequence[bytes],
    parameters: Mapping[str, int],
) -> Plan:
    backend = backends.get(routine.backend)
    sources = await reader.read(routine.sources)
    values = routine.parameters | dict(parameters)
    expansion = routines.expand(routine, sources, precision, values, extra)
    options = backend.parse(expansion.options)
    own = routines.expand(routine, sources, precision, values).options if extra else None
    if own is not None and not set(options.folders) <= set(backend.parse(own).folders):
        reader = caller  # the daemon opens no folder on a client's word
    search = Search(tuple(dict.fromkeys(options.folders)), {}, working_folder=False)
    snapshot = await core.snapshots.take(reader, backend.name, expansion.source, options, search)
    label = Label(caller.uid, routine.name, precision)
    digest = binary_digest(target, snapshot.digest)
    order = Order(digest, snapshot.digest, snapshot.job, target, label, caller.pid)
    return Plan(order, Naming(expansion.parts, snapshot.renames), expansion.parameters)


async def carry_out(
    core: Core, plan: Plan, priority: Priority, context: str = "", cost: float = 0.0
) -> tuple[Entry, str]:
    order = plan.order
    program = _program(core, order, context) if context else None
    try:
        entry, origin = await core.builder.obtain(order, priority, cost)
    except BaseException as error:
        if program and program.state == "building":
            program.state = "failed"
        if not isinstance(error, CompileError):
            raise
        # All waiters get the same error object, and each needs its own names in the log.
        log = plan.naming.render(error.log.encode(), order.target).decode(errors="replace")
        raise type(error)(error.message, log=log, reason=error.reason) from None
    if program:
        core.counters.program_hits += program.state == "ready"
        program.meta, program.state, program.size = entry.meta, "ready", len(entry.binary)
    return entry, origin


def _program(core: Core, order: Order, context: str) -> programs.Program:
    label, device = order.label, order.target.device
    content = "" if label.routine else order.content
    key = programs.Key(
        label.uid,
        context,
        order.target.queue,
        label.precision,
        label.routine,
        order.job.flags,
        content,
    )
    return core.programs.enter(
        key, order.digest, lambda: Meta(order.digest, device.backend, device.name, device.kind)
    )


async def report(core: Core, caller: Caller, request: m.Report) -> m.Done:
    core.counters.passed(request.reason)
    if re.fullmatch("[0-9a-f]{64}", request.digest):
        await core.binaries.refuse(request.digest)
        core.programs.remove(lambda _, program: program.meta.digest == request.digest)
    return m.Done()
