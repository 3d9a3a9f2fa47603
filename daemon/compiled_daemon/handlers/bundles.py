"""Export and import. The client writes and reads the file, with its own rights."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import os
import re
import sqlite3
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from typing import BinaryIO

import msgspec

from compiled import backend as backends
from compiled import messages as m
from compiled import tuning
from compiled.errors import CompiledError, RequestError, UnservableError
from compiled.records import BundleSummary, TuningEntry
from compiled.scan import scan
from compiled.version import __version__
from compiled_daemon import bundle
from compiled_daemon.caches import entry as entries
from compiled_daemon.caches.entry import DamagedError, Label
from compiled_daemon.caller import SHARED, Caller
from compiled_daemon.core import Core
from compiled_daemon.database import parameters
from compiled_daemon.database.pins import Pin
from compiled_daemon.database.recipes import Recipe
from compiled_daemon.database.runtimes import as_json
from compiled_daemon.handlers.caches import Filter, bind
from compiled_daemon.keys.snapshots import check_plain
from compiled_daemon.keys.view import digest_of
from compiled_daemon.worker.jobs import Job

_PIECE = 1 << 20
_COUNTED = {
    bundle.Binary: "binaries",
    bundle.Tuned: "tuning",
    bundle.Runtime: "runtimes",
    bundle.Pinned: "pins",
    bundle.Recorded: "recipes",
}


def _summary(counts: Counter[type], warnings: list[str]) -> m.Bundled:
    numbers = {name: counts[kind] for kind, name in _COUNTED.items()}
    return m.Bundled(BundleSummary(**numbers, warnings=tuple(warnings)))


async def export(core: Core, caller: Caller, request: m.Export) -> m.Bundled:
    wanted = await bind(core, caller, request.query, request.environment)
    with contextlib.suppress(TimeoutError):  # for the launch code of a run that has just ended
        await asyncio.wait_for(core.finishing.tasks.finish(), core.config.limits.drain_time)
    writer, offset = bundle.Writer(), 0
    counts: Counter[type] = Counter()

    async def send(data: bytes) -> None:
        nonlocal offset
        if data:
            await caller.tell(m.Data(offset, data))
            offset += len(data)

    await send(writer.begin() + writer.add(bundle.Head(__version__)))
    async for record in _contents(core, caller, wanted):
        counts[type(record)] += 1
        await send(await asyncio.to_thread(writer.add, record))
    await send(writer.end())
    return _summary(counts, [] if counts else ["nothing matched, so the bundle is empty"])


async def _contents(core: Core, caller: Caller, wanted: Filter) -> AsyncIterator[bundle.Record]:
    for record in user_data(core, caller, wanted):
        yield record
    for _, meta in reversed(await core.binaries.find(wanted.digest, wanted.binary)):
        entry, _ = await core.binaries.get(meta.digest)
        if entry:
            labels = (Label(0, each.routine, each.precision) for each in wanted.labels(meta))
            yield bundle.Binary(meta.digest, entries.encode(entry.with_labels(tuple(labels))))
    for recipe in await core.recipes.select(caller.uid, "AND NOT replaced"):
        details = recipe.details
        named = wanted.named(details.routine, details.precision)
        job = core.recipes.job(recipe.content)
        if job and named and _on_device(wanted, details.platform, details.device):
            yield bundle.Recorded(recipe.digest, details, job, *recipe[4:6], recipe.seconds)


def _on_device(wanted: Filter, platform: str, name: str) -> bool:
    targets = wanted.targets
    return targets is None or any(
        (t.device.platform, t.device.name) == (platform, name) for t in targets
    )


def user_data(core: Core, caller: Caller, wanted: Filter) -> Iterator[bundle.Record]:
    """The tuning parameters, runtimes and pins that match."""

    def rows(table: str) -> list[tuple[object, ...]]:
        query = f"SELECT * FROM {table} WHERE owner IN (?, ?)"
        return core.database.read(query, caller.scope, SHARED)

    routine = core.known_routine(wanted.routine or "", caller)
    kernels = (wanted.routine, *(routine.kernels if routine else ()))
    for *_, text, changed in rows("parameters"):
        entry = msgspec.json.decode(str(text), type=TuningEntry)
        exact = (tuning.entry_for(t.device, "", "", {}, "override") for t in wanted.targets or ())
        applies = any(parameters.rank(entry, entry.precision, each) for each in exact)
        if (wanted.routine is None or entry.kernel in kernels) and (applies or not wanted.targets):
            yield bundle.Tuned(entry, float(str(changed)))
    for table, kind in ("runtimes", bundle.Runtime), ("pins", bundle.Pinned):
        for _, name, platform, device, shapes, listed, *rest in rows(table):
            if wanted.routine in (None, name) and _on_device(wanted, str(platform), str(device)):
                if kind is bundle.Pinned:
                    rest[0] = msgspec.msgpack.decode(rest[0])  # type: ignore[call-overload]
                parsed = msgspec.json.decode(str(shapes)), msgspec.json.decode(str(listed))
                values = zip(
                    kind.__struct_fields__, (name, platform, device, *parsed, *rest), strict=True
                )
                yield msgspec.convert(dict(values), kind)


async def take_in(core: Core, caller: Caller, request: m.Import) -> m.Bundled:
    """The whole file is checked before anything changes."""
    try:
        with tempfile.TemporaryFile(dir=core.folders.scratch) as file:
            most = math.inf if caller.trusted else core.config.cache.max_size
            await _receive(caller, request.path, file, most)
            product, kinds = await asyncio.to_thread(_check, file)
            counts = await _merge(core, caller, file)
    except OSError as error:
        raise CompiledError(f"the daemon has no room for the bundle: {error.strerror}") from None
    except RequestError as error:
        raise RequestError(f"cannot import {os.fsdecode(request.path)}: {error}") from None

    warnings = []
    if product != __version__:
        warnings.append(f"the bundle is from compiled {product}, and this is {__version__}")
    if lost := kinds.total() - counts[bundle.Binary]:
        why = "there is no room" if caller.trusted else "only the daemon's owner may import them"
        warnings.append(f"{lost} binaries were left out: {why}")
    if not caller.trusted:
        warnings.append("pins and recipes with headers are imported only for the daemon's owner")
    with contextlib.suppress(UnservableError):
        present = await _present(core, caller, request, kinds)
        warnings += (
            f"{count} binaries for {device} are from a driver or device that is not here, and will "
            "not be served; `compiled prewarm --recorded` builds their recipes"
            for (_, kind, device), count in kinds.items()
            if kind not in present
        )
    return _summary(counts, warnings)


async def _present(
    core: Core, caller: Caller, request: m.Import, kinds: Collection[tuple[str, str, str]]
) -> set[str]:
    """The kinds of device that can be asked for here, of the bundle's back ends."""
    present: set[str] = set()
    names = [name for name in backends.names() if any(name == each[0] for each in kinds)]
    for view in await core.inventory.views(request.environment, caller, names):
        present.update(device.kind for device in view.devices)
        for *_, device in kinds:
            with contextlib.suppress(RequestError):
                present.add(view.pick(arch=device).kind)
    return present


async def _receive(caller: Caller, path: bytes, file: BinaryIO, most: float) -> None:
    for offset in itertools.count(0, _PIECE):
        (piece,) = await caller.read([path], (offset, _PIECE))
        if piece is None or piece.error:
            raise RequestError(piece.error if piece else "no such file")
        if not offset:
            bundle.check_start(piece.content)
        if offset > most:
            raise RequestError("it is larger than the daemon's `max_size`")
        await asyncio.to_thread(file.write, piece.content)
        if len(piece.content) < _PIECE:
            break
    file.flush()


def _check(file: BinaryIO) -> tuple[str, Counter[tuple[str, str, str]]]:
    """The version that made it, and how many binaries it has for each kind of device."""
    bundle.verify(file)
    records = bundle.records(file)
    head = next(records, None)
    if not isinstance(head, bundle.Head):
        raise RequestError("it does not begin as a bundle does")
    kinds: Counter[tuple[str, str, str]] = Counter()
    for record in records:
        if not re.fullmatch("[0-9a-f]{64}", getattr(record, "digest", "0" * 64)):
            raise RequestError("one of its keys is no digest")
        if isinstance(record, bundle.Binary):
            try:
                meta = entries.decode(record.entry, record.digest).meta
            except DamagedError as error:
                raise RequestError(f"a binary in it is damaged: {error}") from None
            kinds[meta.backend, meta.kind, meta.device] += 1
        elif isinstance(record, bundle.Tuned):
            tuning.normalised(record.entry)
    return head.product, kinds


def merge_user_data(db: sqlite3.Connection, owner: int, record: bundle.Record) -> None:
    """Of two entries with one key, the one that was changed later stays."""
    if isinstance(record, bundle.Tuned):
        table, row = "parameters", parameters.row(owner, tuning.normalised(record.entry))
        key = {"owner": owner, "kernel": row[1], "place": row[2]}
    elif isinstance(record, bundle.Pinned):
        pin = Pin(owner, *msgspec.structs.astuple(record)[:-1])
        table, row = "pins", pin.row()
        key = dict(zip(("owner", "routine", "platform", "device", "shapes"), pin.key, strict=True))
    elif isinstance(record, bundle.Runtime):
        where = record.routine, record.platform, record.device, as_json(record.shapes)
        sample = as_json(record.choice), record.id, record.seconds, record.changed
        db.execute("REPLACE INTO runtimes VALUES (?,?,?,?,?,?,?,?,?)", (owner, *where, *sample))
        return
    else:
        return
    same = " AND ".join(f"{column} = ?" for column in key)
    query = f"SELECT 1 FROM {table} WHERE {same} AND changed >= ?"
    if not db.execute(query, (*key.values(), record.changed)).fetchone():
        marks = ",".join("?" * len(row))
        db.execute(f"REPLACE INTO {table} VALUES ({marks})", (*row[:-1], record.changed))


def admissible(caller: Caller, record: bundle.Record) -> bool:
    """The daemon did not take a bundle's snapshots itself. From another user it accepts only jobs
    that are just a source and options, and would pass as a request."""
    if caller.trusted or not isinstance(record, bundle.Pinned | bundle.Recorded):
        return True
    job = record.job
    try:
        compiler = backends.get(job.backend)
        options = compiler.parse(job.flags)
        check_plain(compiler, job.source, options, job.names)
    except CompiledError:
        return False
    bare = msgspec.structs.replace(
        Job(job.backend, job.source), flags=options.flags, names=job.names
    )
    return job == bare and scan(job.source).closed


async def _merge(core: Core, caller: Caller, file: BinaryIO) -> Counter[type]:
    counts: Counter[type] = Counter()

    def user_data_first(db: sqlite3.Connection) -> None:
        for record in bundle.records(file):
            if admissible(caller, record):
                merge_user_data(db, caller.scope, record)
                counts[type(record)] += 1

    await core.database.write(user_data_first)
    counts[bundle.Binary] = 0
    records = bundle.records(file)
    while record := await asyncio.to_thread(next, records, None):
        if isinstance(record, bundle.Binary) and caller.trusted:
            entry = entries.decode(record.entry, record.digest)
            held, _ = await core.binaries.get(record.digest)
            labels = [Label(caller.uid, each.routine, each.precision) for each in entry.meta.labels]
            if held and core.binaries.on_disk(record.digest):
                for label in labels:
                    core.binaries.used(held, label)
                await core.binaries.adopt_launch_code(entry)
            elif not await core.binaries.store(entry.with_labels(tuple(labels))):
                continue
            counts[bundle.Binary] += 1
        elif isinstance(record, bundle.Recorded) and admissible(caller, record):
            await core.recipes.add([(_recipe(caller, record), record.job)], merge=True)
    return counts


def _recipe(caller: Caller, record: bundle.Recorded) -> Recipe:
    details = record.details
    if not caller.trusted:  # the daemon may build it by itself later, with these variables
        details = msgspec.structs.replace(details, environment=(), steering=())
    made = Recipe.new(caller.uid, record.digest, digest_of(record.job), details, record.job)
    return made._replace(
        uses=record.uses, used=record.used, created=record.used, seconds=record.seconds
    )
