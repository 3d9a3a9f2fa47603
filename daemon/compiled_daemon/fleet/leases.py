"""Leases in Redis, so that one daemon compiles a program while the others wait.

A lease only saves work. Whenever it is in doubt, the daemon compiles.
"""

from __future__ import annotations

import asyncio
import contextlib
import os

from compiled.errors import UnavailableError
from compiled.fleet_config import Remote
from compiled_daemon.fleet.link import Link
from compiled_daemon.tasks import Tasks

_LOOK_SECONDS = 0.1
_FAILED = b"failed"  # in place of a holder: each should see the error for itself, all at once
# Answers with the holder, or with nothing if the entry has come meanwhile.
_CLAIM = """
if ARGV[3] == 'new' and redis.call('exists', KEYS[2]) == 1 then return false end
redis.call('set', KEYS[1], ARGV[1], 'nx', 'px', ARGV[2])
return redis.call('get', KEYS[1])
"""
# Only for its holder: a new value and lifetime, or with no value, its end.
_CHANGE = """
if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end
if ARGV[3] == '' then return redis.call('del', KEYS[1]) end
return redis.call('set', KEYS[1], ARGV[3], 'px', ARGV[2])
"""


class Lease:
    """The right to compile. Without `renewal`, nobody else knows of it."""

    def __init__(self, key: str = "") -> None:
        self.key = key
        self.token = os.urandom(12).hex().encode()
        self.renewal: asyncio.Task[None] | None = None


class Leases:
    def __init__(self, link: Link, config: Remote) -> None:
        self.tasks = Tasks()
        self._link = link
        self._config = config
        self._milliseconds = max(1, round(config.lease * 1000))
        self._awaited: dict[str, asyncio.Event] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def claim(self, key: str, entry_key: str, *, replace: bool) -> Lease | None:
        """None: wait, and look for the entry again. Raises UnavailableError."""
        lease = Lease(key)
        if self._config.read_only:
            free = await self._link.call("GET", key) in (None, _FAILED)
            return (
                lease
                if free and (replace or not await self._link.call("EXISTS", entry_key))
                else None
            )
        arguments = lease.token, self._milliseconds, "replace" if replace else "new"
        holder = await self._link.call("EVAL", _CLAIM, 2, key, entry_key, *arguments)
        if holder == lease.token:
            lease.renewal = self.tasks.start(self._renew(lease))
        return lease if holder in (lease.token, _FAILED) else None

    async def _renew(self, lease: Lease) -> None:
        while True:
            await asyncio.sleep(self._config.lease / 4)
            await self._change(lease, lease.token)

    async def _change(self, lease: Lease, value: bytes) -> None:
        with contextlib.suppress(UnavailableError):
            arguments = lease.key, lease.token, self._milliseconds, value
            await self._link.call("EVAL", _CHANGE, 1, *arguments)

    async def release(self, lease: Lease, *, failed: bool = False) -> None:
        if lease.renewal:
            lease.renewal.cancel()
            await self._change(lease, _FAILED if failed else b"")

    async def wait(self, key: str, seconds: float) -> None:
        """Until nobody holds it, or Redis fails."""
        event = self._awaited[key] = asyncio.Event()
        if self._watcher is None or self._watcher.done():
            self._watcher = self.tasks.start(self._watch())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), seconds)
        finally:
            if self._awaited.get(key) is event:
                del self._awaited[key]

    async def _watch(self) -> None:
        """One command for all the leases that this daemon waits for."""
        while awaited := dict(self._awaited):
            holders = [None] * len(awaited)
            with contextlib.suppress(UnavailableError):
                holders = await self._link.call("MGET", *awaited)
            for event, holder in zip(awaited.values(), holders, strict=True):
                if holder in (None, _FAILED):
                    event.set()
            await asyncio.sleep(_LOOK_SECONDS)
