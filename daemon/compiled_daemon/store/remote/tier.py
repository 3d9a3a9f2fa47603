"""The shared tier: entries and tuning results in a store, under PREFIX:1:KIND:NAME.

No method that builds depend on fails. During an outage, each answers as if it were empty.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from cachetools import LRUCache

from compiled.config.fleet import Remote
from compiled.errors import ConfigError, DeniedError, UnavailableError
from compiled_daemon.base.blocking import by_size
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.logs import log
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.model.caller import OWNER
from compiled_daemon.model.entry import Entry, Label, Meta
from compiled_daemon.store import entry_file as entries
from compiled_daemon.store import manifest_index
from compiled_daemon.store.binaries import Binaries
from compiled_daemon.store.entry_file import DamagedError
from compiled_daemon.store.remote import pieces, seal, stores
from compiled_daemon.store.remote.backlog import Backlog
from compiled_daemon.store.remote.interface import RefusedError
from compiled_daemon.store.remote.leases import FleetLease, FleetLeases
from compiled_daemon.store.remote.link import Link, Operation
from compiled_daemon.store.remote.trails import Trails

T = TypeVar("T")
_AT_ONCE = 4  # transfers that a client waits for, and as many others
_FAR_SECONDS = 0.005  # of a round trip
_PATIENCE = 10  # times the timeout, for a write
_REFUSAL_SECONDS = 10  # after which the server may have changed its mind


class Shared(NamedTuple):
    content: bytes | None  # None unless it is genuine
    sealed: bytes


class Tier:
    def __init__(self, config: Remote, counters: Counters, binaries: Binaries) -> None:
        """Raises ConfigError with the reason why the tier must stay off."""
        self.config = config
        # The digests whose stored value the next build must replace.
        self._rejected: LRUCache[str, bool] = LRUCache(4096)
        self._secret = seal.find_secret(config)
        self._link = Link(stores.connect(config), config, counters, self._catch_up)
        self.uploads = Tasks()
        self.will_be_flushed = False  # by a `compiled run`, before its machine goes away
        self._listings = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.lookups = Tasks()  # that may outlive their requests
        self._writes = Tasks()  # of leases
        self._leases = FleetLeases(self._link, config, self._writes)
        self.trails = Trails(self._read_trail, self._write_trail, self._read_ahead)
        self._counters = counters
        self._binaries = binaries
        self._backlog = Backlog(Path(binaries.disk.folder).parent)
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._urgent_turns = asyncio.Semaphore(_AT_ONCE)
        self._refusal, self._refusal_ends = "", 0.0
        self._checking: asyncio.Task[None] | None = None
        self._checked = self._last_refusal = self.last_rejection = 0.0  # Unix times

    @property
    def status(self) -> str:
        problem = self._link.problem
        return f"{self._link.name}: {problem}" if problem else self._refusing() or "ok"

    @property
    def round_trip(self) -> float:
        return self._link.round_trip

    @property
    def is_far(self) -> bool:
        """Whether a few round trips would be a notable part of a short build."""
        return self.round_trip > _FAR_SECONDS

    def problem_since(self, since: float) -> str:
        """Returns why the tier does not work, or else what it has refused since that time."""
        if self.status != "ok":
            return self.status
        return self._refusal if self._last_refusal > since else ""

    def _refusing(self) -> str:
        return self._refusal if time.monotonic() < self._refusal_ends else ""

    async def _in_turn(self, operation: Operation[T], *, urgent: bool, patience: float = 1) -> T:
        """Calls the store once a turn is free. An urgent call raises TimeoutError if none is."""
        turns = self._urgent_turns if urgent else self._turns
        async with asyncio.timeout(2 * self.config.timeout if urgent else None):
            await turns.acquire()
        try:
            return await self._link.call(operation, patience)
        finally:
            turns.release()

    def _key(self, kind: str, name: str) -> str:
        return f"{self.config.prefix}:1:{kind}:{name}"

    async def check(self) -> None:
        """Makes a call, unless one was just made, so that a wrong address or password shows."""
        if not self._checking or time.time() - self._checked > _REFUSAL_SECONDS:
            self._checked, self._checking = time.time(), self._leases.tasks.start(self._ping())
        await asyncio.wait([self._checking])

    async def _ping(self) -> None:
        try:
            await self._link.call(lambda store: store.ping())
        except UnavailableError as error:
            self._refused(error)
        else:
            self._catch_up()

    async def connect_ahead(self) -> None:
        """Opens a second connection beside that of `check`, since a first build reads an entry and
        a trail at once."""
        with contextlib.suppress(UnavailableError):
            await self._link.call(lambda store: store.exists(self._key("trail", "0" * 64)))

    def _catch_up(self) -> None:
        """Uploads what was built while the store was away."""

        async def work() -> None:
            for digest in await asyncio.to_thread(self._backlog.digests):
                entry, _ = await self._binaries.get(digest)
                if entry and not await self.offer(entry):
                    return
                await asyncio.to_thread(self._backlog.remove, digest)

        if not self.config.read_only:
            self.uploads.start(work())

    async def fetch(self, digest: str, *, urgent: bool = True) -> Entry | None:
        """A large value goes straight to the disk."""
        with contextlib.suppress(DamagedError, UnavailableError):
            if (content := await self._read(digest, urgent)) is None:
                return None
            if head := pieces.head_in(content):
                meta = msgspec.structs.replace(head.meta, labels=(Label(OWNER),))
                transfers = (self._read_piece(each, digest) for each in head.pieces)
                return await self._binaries.store_large(meta, pieces.in_order(transfers))
            return await by_size(len(content), lambda: entries.decode(content, digest))
        self._rejected[digest] = True
        return None

    async def _read_piece(self, name: str, digest: str) -> bytes:
        if (content := await self._read(name, urgent=False, patience=_PATIENCE)) is None:
            raise UnavailableError(f"a piece of {digest} is gone")
        return content

    async def _read(self, digest: str, urgent: bool, patience: float = 1) -> bytes | None:
        """Returns what is stored under a digest, if it is there and genuine."""
        key = self._key("entry", digest)
        renew = self._may_renew()
        try:
            if sealed := await self.trails.take(digest):
                self._counters.add("remote_foreseen")
            else:
                sealed = await self._in_turn(
                    lambda store: store.read(key, renew=renew), urgent=urgent, patience=patience
                )
        except RefusedError as error:
            self._refused(error)
            return await self._read(digest, urgent, patience) if renew else None
        except (UnavailableError, TimeoutError):
            return None
        if sealed is None:
            return None
        if content := await by_size(
            8 * len(sealed), lambda: seal.unseal(self._secret, key, sealed)
        ):
            self._rejected.pop(digest, None)
            return content
        if not self._counters.remote_rejected:
            log.warning("%s is altered, or sealed with another secret; ignoring it", key)
        self._counters.add("remote_rejected")
        self._rejected[digest], self.last_rejection = True, time.time()
        return None

    def _may_renew(self) -> bool:
        return bool(self.config.expiry) and not self.config.read_only and not self._refusing()

    async def _read_ahead(self, names: Sequence[str]) -> dict[str, bytes]:
        """Returns the sealed values of those entries and lists that only the store has."""
        names, renew = await self._binaries.lacking(names), self._may_renew()
        keys = [self._key("entry", each) for each in names]
        with contextlib.suppress(UnavailableError, TimeoutError):
            values = await self._in_turn(lambda s: s.read_many(keys, renew=renew), urgent=True)
            return {name: value for name, value in zip(names, values, strict=True) if value}
        return {}

    async def _read_trail(self, start: str) -> bytes | None:
        key, renew = self._key("trail", start), self._may_renew()
        with contextlib.suppress(UnavailableError, TimeoutError):
            sealed = await self._in_turn(lambda store: store.read(key, renew=renew), urgent=True)
            return sealed and seal.unseal(self._secret, key, sealed)
        return None

    def _write_trail(self, start: str, content: bytes) -> None:
        async def work() -> None:
            with contextlib.suppress(UnavailableError):
                await self._write_sealed(start, content, "trail")

        if not self.config.read_only:
            self.uploads.start(work())

    def reject(self, digest: str) -> None:
        """The stored value is of no use, and the next build is to replace it."""
        self._rejected[digest] = True

    def is_rejected(self, digest: str) -> bool:
        return digest in self._rejected

    async def listed_under(self, name: str, *, urgent: bool = True) -> list[str]:
        """Returns the digests of the entries that are listed under `name`, the newest first."""
        listing = await self.fetch(name, urgent=urgent)
        return manifest_index.decode(listing.binary) if listing else []

    async def claim(self, digest: str, *, is_list: bool = False) -> FleetLease | None:
        """Returns None if another daemon has built it, or is at it. Then `wait` and fetch again.

        The entries of a list may not suit this caller, so a list stands in no lease's way.
        """
        unless = None if is_list or self.is_rejected(digest) else self._key("entry", digest)
        try:
            return await self._leases.claim(self._key("lease", digest), unless=unless)
        except UnavailableError as error:
            self._refused(error)
            return FleetLease()

    async def wait(self, digest: str, seconds: float) -> None:
        self._counters.add("remote_waits")
        await self._leases.wait(self._key("lease", digest), seconds)

    def publish(self, entry: Entry, lease: FleetLease) -> asyncio.Task[None]:
        """The upload takes the lease over, and holds it until the entry is there."""

        async def work() -> None:
            stored = False
            try:
                stored = await self._store(entry)
            finally:
                lease.release(failed=not stored)
                if not (stored or self.config.read_only):
                    self._backlog.add(entry.meta.digest)

        self.trails.note_answer(entry)
        lease.holder = self.uploads.start(work())
        return lease.holder

    def give_up_leases(self, holders: Collection[asyncio.Task[Any]]) -> None:
        """Lets other nodes go ahead, though these builds and uploads have not ended."""
        for lease in [each for each in self._leases.held.values() if each.holder in holders]:
            lease.release()

    async def offer(self, entry: Entry) -> bool:
        """Stores what was built earlier, if the store lacks it. Returns whether it is there now."""
        with contextlib.suppress(UnavailableError):
            async with self._turns:
                key = self._key("entry", entry.meta.digest)
                there = self.config.read_only or await self._link.call(
                    lambda store: store.exists(key)
                )
            return there or await self._store(entry)
        return False

    def add_launch_code(self, entry: Entry) -> None:
        async def work() -> None:
            theirs = await self.fetch(entry.meta.digest, urgent=False)
            if theirs is None:
                await self._store(entry)
            elif merged := theirs.with_launch_code_of(entry):
                await self._store(merged)

        if not self.config.read_only:
            self.uploads.start(work())

    async def _store(self, entry: Entry) -> bool:
        stored = await self._write(entry)
        self._counters.add("remote_stores", stored)
        if stored and (name := entry.meta.listed_under):
            async with self._listings.setdefault(name, asyncio.Lock()):
                listed = await self.listed_under(name, urgent=False)
                if entry.meta.digest not in listed:
                    # A list is stored as an entry whose binary it is.
                    content = manifest_index.encode([entry.meta.digest, *listed])
                    await self._write(Entry(Meta(name, entry.meta.backend, "", ""), content))
        return stored

    async def _write(self, entry: Entry) -> bool:
        if self.config.read_only:
            return False
        entry = entry.with_labels(()) if not entry.large else entry
        try:
            if entry.large:
                content = await self._write_pieces(entry)
            else:
                content = await by_size(entry.size, lambda: entries.encode(entry))
            await self._write_sealed(entry.meta.digest, content)
        except UnavailableError as error:
            self._refused(error)
            return False
        self._refusal = ""
        self._rejected.pop(entry.meta.digest, None)
        return True

    async def _write_pieces(self, entry: Entry) -> bytes:
        """Returns the head, which must be written after them."""
        if not (entry.large and (file := await self._binaries.open_large(entry))):
            raise UnavailableError("the value was evicted before its upload")

        async def write(offset: int) -> str:
            piece = await asyncio.to_thread(os.pread, file.fileno(), pieces.SIZE, offset)
            name = await asyncio.to_thread(lambda: hashlib.sha256(piece).hexdigest())
            await self._write_sealed(name, piece)
            return name

        with file:
            offsets = range(file.tell(), file.tell() + entry.large.size, pieces.SIZE)
            names = [each async for each in pieces.in_order(map(write, offsets))]
        return pieces.Head(entry.with_labels(()).meta, tuple(names)).encode()

    async def _write_sealed(self, digest: str, content: bytes, kind: str = "entry") -> None:
        key = self._key(kind, digest)
        self.trails.forget(digest)
        async with self._turns:
            sealed = await asyncio.to_thread(seal.seal, self._secret, key, content)
            await self._link.call(lambda store: store.write(key, sealed), _PATIENCE)

    def _refused(self, error: UnavailableError) -> None:
        if isinstance(error, RefusedError):
            self._counters.add("remote_errors")
            if not self._refusal:
                log.warning("%s", error.message)
            self._refusal, self._refusal_ends = error.message, time.monotonic() + _REFUSAL_SECONDS
            self._last_refusal = time.time()

    async def tuning(self) -> dict[str, Shared]:
        """Returns the published results by name. Raises UnavailableError."""
        key, result = self._key("tuning", "all"), {}
        table = await self._link.call(lambda store: store.read_table(key), _PATIENCE)
        for name, sealed in table.items():
            content = seal.unseal(self._secret, f"{key} {name}", sealed)
            self._counters.add("remote_rejected", content is None)
            result[name] = Shared(content, sealed)
        return result

    async def add_tuning(self, records: Mapping[str, bytes], seen: Mapping[str, Shared]) -> bool:
        """False if some were left out, because another node has changed them since `seen`."""
        if self.config.read_only:
            raise DeniedError("[remote] is `read_only`, so nothing can be published")
        key = self._key("tuning", "all")
        changes = {
            name: (
                seen[name].sealed if name in seen else b"",
                seal.seal(self._secret, f"{key} {name}", content),
            )
            for name, content in records.items()
        }
        return await self._link.call(lambda store: store.swap(key, changes), _PATIENCE)

    async def finish_writes(self) -> None:
        self.trails.end_run()
        await self.uploads.finish_present()
        await self.finish_releases()  # The end of an upload releases its lease.

    async def finish_releases(self) -> None:
        await self._writes.finish_present()
        await self._link.finish_changes()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.uploads.finish(), self.config.timeout)
        if self.uploads:
            log.warning("%d writes to %s are dropped", len(self.uploads), self._link.name)
        await self.uploads.cancel()
        await self._writes.finish()
        await self._leases.tasks.cancel()
        await self.lookups.cancel()
        await self.trails.tasks.cancel()
        await self._link.close()


def open_tier(config: Remote, counters: Counters, binaries: Binaries) -> tuple[Tier | None, str]:
    """The tier, or why it is off though it has a `url`."""
    try:
        return Tier(config, counters, binaries) if config.url else None, ""
    except ConfigError as error:
        log.warning("[remote] stays off: %s", error.message)
        return None, f"off: {error.message}"
