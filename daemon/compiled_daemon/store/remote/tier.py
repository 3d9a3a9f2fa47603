"""The shared tier: entries and tuning results in a store, under PREFIX:1:KIND:NAME.

No method that builds depend on fails. During an outage, each answers as if it were empty.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from cachetools import LRUCache

from compiled.config.fleet import Remote
from compiled.errors import ConfigError, DeniedError, UnavailableError
from compiled_daemon.base.blocking import by_size
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.logs import log
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.model.entry import Entry, Meta
from compiled_daemon.store import entry_file as entries
from compiled_daemon.store import lists
from compiled_daemon.store.entry_file import DamagedError
from compiled_daemon.store.remote import seal, stores
from compiled_daemon.store.remote.interface import RefusedError
from compiled_daemon.store.remote.leases import Lease, Leases
from compiled_daemon.store.remote.link import Link

_AT_ONCE = 4  # transfers that a client waits for, and as many others
_PATIENCE = 10  # times the timeout, for a write
_REFUSAL_SECONDS = 10  # after which the server may have changed its mind


class Shared(NamedTuple):
    content: bytes | None  # None unless it is genuine
    sealed: bytes


class Tier:
    def __init__(self, config: Remote, counters: Counters) -> None:
        """Raises ConfigError with the reason why the tier must stay off."""
        self.config = config
        # The digests whose stored value the next build must replace.
        self._rejected: LRUCache[str, bool] = LRUCache(4096)
        self._secret = seal.find_secret(config)
        self._link = Link(stores.connect(config), config, counters)
        self._leases = Leases(self._link, config)
        self._counters = counters
        self._writes = Tasks()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._urgent_turns = asyncio.Semaphore(_AT_ONCE)
        self._refusal, self._refusal_ends = "", 0.0

    @property
    def status(self) -> str:
        problem = self._link.problem
        return f"{self._link.name}: {problem}" if problem else self._refusing() or "ok"

    def _refusing(self) -> str:
        return self._refusal if time.monotonic() < self._refusal_ends else ""

    @contextlib.asynccontextmanager
    async def _turn(self, urgent: bool) -> AsyncIterator[None]:
        turns = self._urgent_turns if urgent else self._turns
        async with asyncio.timeout(2 * self.config.timeout if urgent else None):
            await turns.acquire()
        try:
            yield
        finally:
            turns.release()

    def _key(self, kind: str, name: str) -> str:
        return f"{self.config.prefix}:1:{kind}:{name}"

    async def check(self) -> None:
        """Makes one call, so that a wrong address or password shows at the start."""
        try:
            await self._link.call(lambda store: store.ping())
        except UnavailableError as error:
            self._refused(error)

    async def fetch(self, digest: str, *, urgent: bool = True) -> Entry | None:
        key = self._key("entry", digest)
        renew = bool(self.config.expiry) and not self.config.read_only and not self._refusing()
        try:
            async with self._turn(urgent):
                sealed = await self._link.call(lambda store: store.read(key, renew=renew))
        except RefusedError as error:
            self._refused(error)
            return await self.fetch(digest, urgent=urgent) if renew else None
        except (UnavailableError, TimeoutError):
            return None
        if sealed is None:
            return None
        with contextlib.suppress(DamagedError):
            if content := await asyncio.to_thread(seal.unseal, self._secret, key, sealed):
                self._rejected.pop(digest, None)
                return await by_size(len(content), lambda: entries.decode(content, digest))
        if not self._counters.remote_rejected:
            log.warning("%s is altered, or sealed with another secret; ignoring it", key)
        self._counters.add("remote_rejected")
        self._rejected[digest] = True
        return None

    def reject(self, digest: str) -> None:
        """The stored value is of no use, and the next build is to replace it."""
        self._rejected[digest] = True

    def is_rejected(self, digest: str) -> bool:
        return digest in self._rejected

    async def listed_under(self, name: str, *, urgent: bool = True) -> list[str]:
        """Returns the digests of the entries that were built from the open order `name`."""
        listing = await self.fetch(name, urgent=urgent)
        return lists.decode(listing.binary) if listing else []

    async def claim(self, digest: str, *, is_open: bool = False) -> Lease | None:
        """Returns None if another daemon has built it, or is at it. Then `wait` and fetch again.

        What was built from an open order may not suit this caller, and stands in no lease's way.
        """
        unless = None if is_open or self.is_rejected(digest) else self._key("entry", digest)
        try:
            return await self._leases.claim(self._key("lease", digest), unless=unless)
        except UnavailableError as error:
            self._refused(error)
            return Lease()

    async def wait(self, digest: str, seconds: float) -> None:
        self._counters.add("remote_waits")
        await self._leases.wait(self._key("lease", digest), seconds)

    def give_up(self, lease: Lease, *, failed: bool) -> None:
        self._writes.start(self._leases.release(lease, failed=failed))

    def publish(self, entry: Entry, lease: Lease) -> asyncio.Task[None]:
        """The lease is held until the entry is there."""

        async def work() -> None:
            stored = await self._store(entry)
            await self._leases.release(lease, failed=not stored)

        return self._writes.start(work())

    async def offer(self, entry: Entry) -> None:
        """Store what was built earlier, if the store lacks it."""
        with contextlib.suppress(UnavailableError):
            async with self._turns:
                key = self._key("entry", entry.meta.digest)
                there = self.config.read_only or await self._link.call(
                    lambda store: store.exists(key)
                )
            if not there:
                await self._store(entry)

    def add_launch_code(self, entry: Entry) -> None:
        async def work() -> None:
            theirs = await self.fetch(entry.meta.digest, urgent=False)
            if theirs is None:
                await self._store(entry)
            elif merged := theirs.with_launch_code_of(entry):
                await self._store(merged)

        if not self.config.read_only:
            self._writes.start(work())

    async def _store(self, entry: Entry) -> bool:
        stored = await self._write(entry)
        self._counters.add("remote_stores", stored)
        if stored and (name := entry.meta.listed_under):
            listed = await self.listed_under(name, urgent=False)
            if entry.meta.digest not in listed:
                # A list is stored as an entry whose binary it is.
                content = lists.encode([entry.meta.digest, *listed])
                await self._write(Entry(Meta(name, entry.meta.backend, "", ""), content))
        return stored

    async def _write(self, entry: Entry) -> bool:
        if self.config.read_only:
            return False
        key, content = (
            self._key("entry", entry.meta.digest),
            await by_size(entry.size, lambda: entries.encode(entry.with_labels(()))),
        )
        try:
            async with self._turns:
                sealed = await asyncio.to_thread(seal.seal, self._secret, key, content)
                await self._link.call(lambda store: store.write(key, sealed), _PATIENCE)
        except UnavailableError as error:
            self._refused(error)
            return False
        self._refusal = ""
        self._rejected.pop(entry.meta.digest, None)
        return True

    def _refused(self, error: UnavailableError) -> None:
        if isinstance(error, RefusedError):
            self._counters.add("remote_errors")
            if not self._refusal:
                log.warning("%s; builds stay on this node", error.message)
            self._refusal, self._refusal_ends = error.message, time.monotonic() + _REFUSAL_SECONDS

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
        await self._writes.finish_present()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._writes.finish(), self.config.timeout)
        if self._writes:
            log.warning("%d writes to %s are dropped", len(self._writes), self._link.name)
        await self._writes.cancel()
        await self._leases.tasks.cancel()
        await self._link.close()


def open_tier(config: Remote, counters: Counters) -> tuple[Tier | None, str]:
    """The tier, or why it is off though it has a `url`."""
    try:
        return Tier(config, counters) if config.url else None, ""
    except ConfigError as error:
        log.warning("[remote] stays off: %s", error.message)
        return None, f"off: {error.message}"
