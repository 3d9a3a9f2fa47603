"""Looks into the binary and program caches, and empties them."""

from __future__ import annotations

import re
from typing import NamedTuple

from msgspec.structs import replace

from compiled import backend as backends
from compiled import messages as m
from compiled import options, routines, selectors
from compiled.backend import Environment
from compiled.errors import RequestError, unknown
from compiled.records import CacheEntry, DeviceRef, Query
from compiled_daemon.caches import programs
from compiled_daemon.caches.entry import Label, Meta
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.keys.view import Target

_CACHES = ("binary", "program")


class Filter(NamedTuple):
    """A query, checked and bound to the one who asks."""

    caller: Caller
    caches: tuple[str, ...]
    digest: str
    targets: list[Target] | None
    routine: str | None
    precision: str | None
    context: str | None

    def labels(self, meta: Meta) -> list[Label]:
        return [each for each in meta.labels if self.sees(each.uid)]

    def sees(self, uid: int) -> bool:
        return self.caller.trusted or uid == self.caller.uid

    def named(self, routine: str, precision: str) -> bool:
        return self.routine in (None, routine) and self.precision in (None, precision)

    def binary(self, meta: Meta) -> bool:
        if self.targets is not None and all(t.device.kind != meta.kind for t in self.targets):
            return False
        labels = self.labels(meta) or [Label(self.caller.uid)] * self.caller.trusted
        return any(self.named(each.routine, each.precision) for each in labels)

    def program(self, key: programs.Key, program: programs.Program) -> bool:
        return (
            self.sees(key.uid)
            and self.named(key.routine, key.precision)
            and self.context in (None, key.context)
            and program.meta.digest.startswith(self.digest)
            and (self.targets is None or any(t.queue == key.device for t in self.targets))
        )


async def choose_targets(
    core: Core, caller: Caller, device: DeviceRef | str | None, environment: Environment
) -> list[Target]:
    """The devices of every back end that a selector or a reference means."""
    if isinstance(device, DeviceRef):
        return [await core.inventory.target(backends.get("opencl"), environment, device, caller)]
    for backend in map(backends.get, backends.names()):
        if device and backend.names_architecture(device):
            named = [await core.inventory.target(backend, environment, device, caller)]
            # An AMD GPU has such a name under OpenCL too.
            others = await core.inventory.view(backends.get("opencl"), environment, caller)
            return [*map(others.target, selectors.matching(others.devices, device)), *named]
    views = await core.inventory.views(environment, caller)
    chosen = selectors.select([each for view in views for each in view.devices], device)
    return [view.target(each) for view in views for each in view.devices if each in chosen]


async def bind(core: Core, caller: Caller, query: Query, environment: Environment) -> Filter:
    cache = (query.cache or "all").lower()
    if cache not in (*_CACHES, "all"):
        raise RequestError(unknown("cache", cache, _CACHES))
    if query.context is not None and cache == "binary":
        raise RequestError("binaries belong to no context; that filter is for the program cache")
    digest = (query.digest or "").lower()
    if not re.fullmatch("[0-9a-f]{0,64}", digest):
        raise RequestError(f"a digest has up to 64 hexadecimal digits, unlike {digest[:80]!r}")
    targets = None
    if query.device is not None:
        targets = await choose_targets(core, caller, query.device, environment)
    caches = ("program",) if query.context is not None else _CACHES if cache == "all" else (cache,)
    precision = routines.precision_name(query.precision) if query.precision else query.precision
    return Filter(caller, caches, digest, targets, query.routine, precision, query.context)


def _line(cache: str, meta: Meta, labels: list[Label], size: int, used: float) -> CacheEntry:
    return CacheEntry(
        cache=cache,
        digest=meta.digest,
        backend=meta.backend,
        device=meta.device,
        routines=tuple(dict.fromkeys(each.routine for each in labels if each.routine)),
        precision=next((each.precision for each in labels if each.precision), ""),
        kernels=tuple(kernel.name for kernel in meta.kernels),
        size=size,
        seconds=meta.seconds,
        used=used,
    )


async def _entries(core: Core, wanted: Filter) -> list[CacheEntry]:
    """Of the binary cache, unless the query is for programs alone."""
    if "binary" in wanted.caches:
        found = await core.binaries.find(wanted.digest, wanted.binary)
        lines = (_line("binary", meta, wanted.labels(meta), s.size, s.used) for s, meta in found)
        pinned = {pin.digest for pin in core.pins.visible(wanted.caller)}
        return [replace(each, pinned=True) if each.digest in pinned else each for each in lines]
    return [
        replace(
            _line("program", p.meta, [Label(key.uid, key.routine, key.precision)], p.size, p.used),
            context=key.context,
            options=options.show(key.flags),
            state=p.state,
        )
        for key, p in core.programs.find(wanted.program)
    ]


async def list_entries(core: Core, caller: Caller, request: m.List) -> m.Listing:
    entries = await _entries(core, await bind(core, caller, request.query, request.environment))
    if request.limit is not None:
        entries = sorted(entries, key=lambda each: each.state != "ready")[: request.limit]
    return m.Listing(tuple(entries))


async def get(core: Core, caller: Caller, request: m.Get) -> m.Reply:
    for line in await _entries(core, await bind(core, caller, request.query, request.environment)):
        entry, origin = await core.binaries.get(line.digest)
        if entry:
            meta = entry.meta
            about = meta.log, meta.kernels, meta.device, meta.seconds
            return m.Built(
                meta.digest,
                origin,
                entry.binary,
                *about,
                lowered=meta.lowered,
                backend=meta.backend,
            )
    return m.Done()


async def remove(core: Core, caller: Caller, request: m.Remove) -> m.Done:
    """The count is of binaries, or of programs if the query is for those alone."""
    wanted = await bind(core, caller, request.query, request.environment)
    if "binary" not in wanted.caches:
        return m.Done(core.programs.remove(wanted.program))
    caller.require_trust("remove binaries, which all users share")
    core.builder.fatal.clear()
    if request.query in (Query(), Query(cache="binary")):
        core.programs.remove(lambda *_: True)
        core.inventory.probes.clear()
        return m.Done(await core.binaries.clear())
    digests = {meta.digest for _, meta in await core.binaries.find(wanted.digest, wanted.binary)}
    digests -= core.pins.digests()
    await core.binaries.remove(digests, "removed")
    core.programs.remove(lambda _, program: program.meta.digest in digests)
    return m.Done(len(digests))
