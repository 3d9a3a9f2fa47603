"""Takes a snapshot: a job that holds a copy of every header that its source may reach."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from compiled import compilers
from compiled.compilers.interface import Backend, Options
from compiled.compilers.job import Job
from compiled.compilers.scan import scan
from compiled.config.routines import check_name_expressions
from compiled.errors import UnservableError
from compiled.protocol.records import File
from compiled_daemon.base.blocking import by_size
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.headers import mirror
from compiled_daemon.headers import search as headers
from compiled_daemon.headers.search import Search
from compiled_daemon.model.caller import Caller
from compiled_daemon.model.keys import digest_of

_LARGE = 1 << 20
_REMEMBERED_BYTES = 24 << 20


class Snapshot(NamedTuple):
    job: Job
    digest: str
    renames: dict[bytes, bytes]
    read: dict[bytes, File | None]  # all that the caller was asked for


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class Snapshots:
    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._last: LRUCache[object, Snapshot] = LRUCache(_REMEMBERED_BYTES, _size)

    async def take(
        self,
        caller: Caller,
        backend: str,
        source: bytes,
        options: Options,
        search: Search,
        names: tuple[bytes, ...] = (),
    ) -> Snapshot:
        """Files are read anew each time. Only the work on unchanged bytes is saved."""
        # A dictionary hashes and compares bytes several times faster than SHA-256 reads them.
        digest = await asyncio.to_thread(_sha256, source) if len(source) > _LARGE else None
        given = ""
        if search.given:
            size = sum(map(len, search.given.values()))
            given = await by_size(size, lambda: digest_of(search.given))
        key = caller.uid, backend, digest or source, options, given, search.working_folder, names
        known: dict[bytes, File | None] = {}
        if last := self._last.get(key):
            if not last.read:
                return last
            known = dict(zip(last.read, await caller.read(list(last.read)), strict=True))
            if known == last.read:
                return last

        needed: dict[bytes, File | None] = {}

        async def read(paths: Sequence[bytes]) -> list[File | None]:
            if missing := [path for path in dict.fromkeys(paths) if path not in known]:
                known.update(zip(missing, await caller.read(missing), strict=True))
            needed.update((path, known[path]) for path in paths)
            return [known[path] for path in paths]

        compiler = compilers.get(backend)
        names_itself = check_plain(compiler, source, options, names)
        scanned = await headers.scanned(source, b"the source", digest)
        scanned = scanned._replace(names_itself=names_itself or scanned.names_itself)
        found = await headers.gather(scanned, search, read, self._config.now.limits)
        size = len(source) + sum(len(file.content) for file in found.looked.values() if file)
        job, renames = await by_size(
            size, lambda: mirror.arrange(backend, source, options, search, found)
        )
        if compiler.searches_system and (unsure := found.tested_absent):
            text = f"the compiler's own folders may have {os.fsdecode(min(unsure))}"
            raise UnservableError(text, reason="system-header")
        # The compiler's own headers are not scanned, so what they include is not in the snapshot.
        shadowed = bool(compiler.toolkit_names and (found.absent or found.tested_absent))
        shadowed = shadowed and await headers.shadows(compiler.toolkit_names, search, read)
        job = msgspec.structs.replace(job, names=names, without_toolkit=shadowed)
        snapshot = Snapshot(job, await by_size(size, lambda: digest_of(job)), renames, needed)
        if _size(snapshot) <= _REMEMBERED_BYTES:
            self._last[key] = snapshot
        return snapshot


def _size(snapshot: Snapshot) -> int:
    return snapshot.job.size + sum(len(path) + 200 for path in snapshot.read) + 2000


def check_plain(compiler: Backend, source: bytes, options: Options, names: Sequence[bytes]) -> bool:
    """Refuse what is no plain source with plain options. Says whether an option uses __FILE__."""
    check_name_expressions(compiler, names)
    compiler.check_source(source)
    if options.unsupported:
        option = os.fsdecode(options.unsupported[0])
        text = f"the option {option!r} is not known to stay inside the snapshot"
        raise UnservableError(text, reason="option")
    found = scan(b"\n".join(options.flags))
    if not found.self_contained:
        reason, detail = found.obstacle or ("option", "holds an #include")
        raise UnservableError(f"an option {detail}", reason=reason)
    return found.names_itself
