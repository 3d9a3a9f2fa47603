"""The way of a build request: plan, caches, farm, reply."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from compiled import messages as m
from compiled.errors import CompileError, UnservableError
from compiled.records import Miss
from compiled.text import encodable
from compiled_daemon.caches import programs
from compiled_daemon.caches.entry import Entry, Meta
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.farm.finishing import Served, cubin_of
from compiled_daemon.farm.queues import Priority
from compiled_daemon.handlers import planning
from compiled_daemon.keys.order import Order


async def build(core: Core, caller: Caller, request: m.Build) -> m.Built:
    with Counted(core, caller):
        order, closed, launches = await planning.plan(core, caller, request)
        if core.refused and (caller.uid, order.digest) in core.refused:
            raise UnservableError("the driver refused this binary before", reason="refused")
        entry, origin = await carry_out(core, order, Priority.WAITING, request.context)
    binary, target = entry.binary, order.target
    cache: tuple[str, ...] = ()
    if entry.meta.native and core.config.native_binaries:
        binary = cubin_of(entry)
    elif (entry.files or entry.meta.launch_folder) and core.config.fill_driver_caches:
        cache = target.view.backend.driver_cache(target.device, request.environment)
        core.finishing.served[caller.uid, order.digest] = Served.of(order)
    core.finishing.check_cubin(order, entry, Priority.BACKGROUND)
    return m.Built(
        digest=order.digest,
        origin=origin,
        binary=b"" if request.have == order.digest else binary,
        log=order.naming.render(entry.meta.log, order.target),
        kernels=entry.meta.kernels,
        device=order.target.device.name,
        seconds=entry.meta.seconds,
        flags=order.job.flags,
        parameters=dict(order.parameters),
        closed=closed,
        launches=launches,
        lowered=entry.meta.lowered,
        backend=entry.meta.backend,
        driver_cache=cache,
        driver_files=tuple(entry.files) if cache else (),
        launch_folder=entry.meta.launch_folder if cache else "",
    )


async def driver_files(core: Core, caller: Caller, request: m.GetDriverFiles) -> m.DriverFiles:
    served = core.finishing.served.get((caller.uid, request.digest))
    entry = (await core.binaries.get(request.digest))[0] if served else None
    if served is None or entry is None or len(set(request.paths)) < len(request.paths):
        return m.DriverFiles((b"",) * len(request.paths))
    contents = []
    for path in request.paths:
        known = entry.files.get(path)
        content = known or await core.finishing.launch_code(served, entry, path, request.wait)
        contents.append(content if request.wait else b"")
    return m.DriverFiles(tuple(contents))


class Counted(NamedTuple):
    """Counts a request, and how it fails. A class, since a generator would slow each hit."""

    core: Core
    caller: Caller

    def __enter__(self) -> None:
        self.core.counters.requests += 1

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, UnservableError):
            _passed(self.core, self.caller, error.reason, encodable(error.message))
        elif isinstance(error, CompileError):
            self.core.counters.failures += 1


def _passed(core: Core, caller: Caller, reason: str, detail: str) -> None:
    core.counters.passed(reason)
    miss = Miss(time.time(), f"process {caller.pid}", "", reason[:40], (detail[:1000],))
    core.passes.append((caller.uid, miss))


async def carry_out(
    core: Core, order: Order, priority: Priority, context: str = "", cost: float = 0.0
) -> tuple[Entry, str]:
    program = _program(core, order, context) if context else None
    try:
        entry, origin = await core.builder.obtain(order, priority, cost)
    except BaseException as error:
        if program and program.state == "building":
            program.state = "failed"
        if not isinstance(error, CompileError):
            raise
        # All waiters get the same error object, and each needs its own names in the log.
        log = order.naming.render(error.log.encode(), order.target).decode(errors="replace")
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
    _passed(core, caller, request.reason, "the caller built by itself")
    if re.fullmatch("[0-9a-f]{64}", request.digest):
        if not caller.trusted:  # one user's word takes nothing from the others
            core.refused[caller.uid, request.digest] = True
            return m.Done()
        await core.binaries.refuse(request.digest)
        core.programs.remove(lambda _, program: program.meta.digest == request.digest)
    return m.Done()
