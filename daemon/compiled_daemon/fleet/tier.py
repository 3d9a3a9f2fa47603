"""The shared tier: entries and tuning results in Redis, under PREFIX:1:KIND:NAME.

No method that builds depend on fails. Without Redis, each answers as if it were empty.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from cachetools import LRUCache

from compiled.errors import ConfigError, DeniedError, UnavailableError
from compiled.fleet_config import Remote
from compiled_daemon.caches import entry as entries
from compiled_daemon.caches.entry import DamagedError, Entry
from compiled_daemon.counters import Counters
from compiled_daemon.fleet import seal
from compiled_daemon.fleet.leases import Lease, Leases
from compiled_daemon.fleet.link import Link, RefusedError
from compiled_daemon.logs import log
from compiled_daemon.tasks import Tasks

_AT_ONCE = 4  # transfers that a client waits for, and as many others
_PATIENCE = 10  # times the timeout, for a write
_REFUSAL_SECONDS = 10  # after which the server may have changed its mind
# Triples of a field, the SHA-1 of the value that it must still have, and its new value.
_SWAP = """
local stale = 0
for i = 1, #ARGV, 3 do
  if redis.sha1hex(redis.call('hget', KEYS[1], ARGV[i]) or '') == ARGV[i + 1] then
    redis.call('hset', KEYS[1], ARGV[i], ARGV[i + 2])
  else stale = stale + 1 end
end
return stale
"""


class Shared(NamedTuple):
    content: bytes | None  # None unless it is genuine
    sealed: bytes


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
        self._urgent_turns = asyncio.Semaphore(_AT_ONCE)
        self._refusal, self._refusal_ends = "", 0.0
        self._expiry = ("PX", max(1, round(config.expiry * 1000))) if config.expiry else ()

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
        """So that a wrong address or password shows at the start."""
        with contextlib.suppress(UnavailableError):
            await self._link.call("EXISTS", self._key("tuning", "all"))

    async def fetch(self, digest: str, *, urgent: bool = True) -> Entry | None:
        key = self._key("entry", digest)
        renewing = self._expiry and not self.config.read_only and not self._refusing()
        try:
            async with self._turn(urgent):
                sealed = await self._link.call(
                    *("GETEX", key, *self._expiry) if renewing else ("GET", key)
                )
        except RefusedError as error:
            if "WRONGTYPE" not in error.message:
                self._refused(error)
                return await self.fetch(digest, urgent=urgent) if renewing else None
            sealed = b""
        except (UnavailableError, TimeoutError):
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
            self._refusal, self._refusal_ends = error.message, time.monotonic() + _REFUSAL_SECONDS

    async def tuning(self) -> dict[str, Shared]:
        """By name. Raises UnavailableError."""
        key, result = self._key("tuning", "all"), {}
        for field, sealed in (await self._link.call("HGETALL", key, patience=_PATIENCE)).items():
            name = field.decode(errors="replace")
            content = seal.unseal(self._secret, f"{key} {name}", sealed)
            self._counters.remote_rejected += content is None
            result[name] = Shared(content, sealed)
        return result

    async def add_tuning(self, records: Mapping[str, bytes], seen: Mapping[str, Shared]) -> bool:
        """False if some were left out, because another node has changed them since `seen`."""
        if self.config.read_only:
            raise DeniedError("[remote] is `read_only`, so nothing can be published")
        key = self._key("tuning", "all")
        triples: list[str | bytes] = []
        for name, content in records.items():
            former = hashlib.sha1(seen[name].sealed if name in seen else b"").hexdigest()
            triples += name, former, seal.seal(self._secret, f"{key} {name}", content)
        return not await self._link.call("EVAL", _SWAP, 1, key, *triples, patience=_PATIENCE)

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
