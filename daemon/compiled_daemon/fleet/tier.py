"""The shared tier: entries and tuning results in Redis, under PREFIX:1:KIND:NAME.

No method that builds depend on fails. Without Redis, each answers as if it were empty.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping

from cachetools import LRUCache

from compiled.config import Remote
from compiled.errors import ConfigError, DeniedError, UnavailableError
from compiled_daemon.caches import entry as entries
from compiled_daemon.caches.entry import DamagedError, Entry
from compiled_daemon.counters import Counters
from compiled_daemon.fleet import seal
from compiled_daemon.fleet.leases import Lease, Leases
from compiled_daemon.fleet.link import Link, RefusedError
from compiled_daemon.logs import log
from compiled_daemon.tasks import Tasks

_AT_ONCE = 4  # transfers that no client waits for
_PATIENCE = 10  # times the timeout, for those


class Tier:
    def __init__(self, config: Remote, counters: Counters) -> None:
        """Raises ConfigError with the reason why the tier must stay off."""
        self.config = config
        self.rejected: LRUCache[str, bool] = LRUCache(4096)  # digests whose value is to be replaced
        self._secret = seal.find_secret(config)
        self._link = Link(config, counters)
        self._leases = Leases(self._link, config)
        self._counters = counters
        self._writes = Tasks()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._refusal = ""
        self._expiry = ("PX", max(1, round(config.expiry * 1000))) if config.expiry else ()

    @property
    def status(self) -> str:
        problem = self._link.problem
        return f"{self._link.name}: {problem}" if problem else self._refusal or "ok"

    def _key(self, kind: str, name: str) -> str:
        return f"{self.config.prefix}:1:{kind}:{name}"

    async def check(self) -> None:
        """So that a wrong address or password shows at the start."""
        with contextlib.suppress(UnavailableError):
            await self._link.call("EXISTS", self._key("tuning", "all"))

    async def fetch(self, digest: str, *, urgent: bool = True) -> Entry | None:
        key = self._key("entry", digest)
        renewing = self._expiry and not self.config.read_only and not self._refusal
        try:
            async with contextlib.nullcontext() if urgent else self._turns:
                sealed = await self._link.call(
                    *("GETEX", key, *self._expiry) if renewing else ("GET", key)
                )
        except RefusedError as error:
            self._refused(error)
            self.rejected[digest] = True
            return await self.fetch(digest, urgent=urgent) if renewing else None
        except UnavailableError:
            return None
        if sealed is None:
            return None
        with contextlib.suppress(DamagedError):
            if content := await asyncio.to_thread(seal.unseal, self._secret, key, sealed):
                self.rejected.pop(digest, None)
                return entries.decode(content, digest)
        if not self._counters.remote_rejected:
            log.warning("%s is altered, or sealed with another secret; ignoring it", key)
        self._counters.remote_rejected += 1
        self.rejected[digest] = True
        return None

    async def claim(self, digest: str) -> Lease | None:
        """None: another daemon has built it, or is at it. Then `wait`, and fetch again."""
        keys = self._key("lease", digest), self._key("entry", digest)
        try:
            return await self._leases.claim(*keys, replace=digest in self.rejected)
        except UnavailableError as error:
            self._refused(error)
            return Lease()

    async def wait(self, digest: str, seconds: float) -> None:
        self._counters.remote_waits += 1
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
        """Store what was built earlier, if Redis lacks it."""
        with contextlib.suppress(UnavailableError):
            async with self._turns:
                key = self._key("entry", entry.meta.digest)
                there = self.config.read_only or await self._link.call("EXISTS", key)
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
        if self.config.read_only:
            return False
        key, content = self._key("entry", entry.meta.digest), entries.encode(entry.with_labels(()))
        try:
            async with self._turns:
                sealed = await asyncio.to_thread(seal.seal, self._secret, key, content)
                await self._link.call("SET", key, sealed, *self._expiry, patience=_PATIENCE)
        except UnavailableError as error:
            self._refused(error)
            return False
        self._refusal = ""
        self._counters.remote_stores += 1
        self.rejected.pop(entry.meta.digest, None)
        return True

    def _refused(self, error: UnavailableError) -> None:
        if isinstance(error, RefusedError):
            self._counters.remote_errors += 1
            if not self._refusal:
                log.warning("%s; builds stay on this node", error.message)
            self._refusal = error.message

    async def tuning(self) -> tuple[dict[str, bytes], int]:
        """The genuine records by name, and how many others there are. Raises UnavailableError."""
        key = self._key("tuning", "all")
        stored = await self._link.call("HGETALL", key, patience=_PATIENCE)
        named = {name.decode(errors="replace"): sealed for name, sealed in stored.items()}
        opened = {n: seal.unseal(self._secret, f"{key} {n}", each) for n, each in named.items()}
        genuine = {name: content for name, content in opened.items() if content}
        self._counters.remote_rejected += len(stored) - len(genuine)
        return genuine, len(stored) - len(genuine)

    async def add_tuning(self, records: Mapping[str, bytes]) -> None:
        if self.config.read_only:
            raise DeniedError("[remote] is `read_only`, so nothing can be published")
        key = self._key("tuning", "all")
        pairs = ((n, seal.seal(self._secret, f"{key} {n}", each)) for n, each in records.items())
        if fields := [each for pair in pairs for each in pair]:
            await self._link.call("HSET", key, *fields, patience=_PATIENCE)

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._writes.finish(), 2 * self.config.timeout)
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
