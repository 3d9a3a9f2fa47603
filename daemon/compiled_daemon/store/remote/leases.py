"""Leases in the shared tier, so that one daemon compiles a program while the others wait.

A lease only saves work. Whenever it is in doubt, the daemon compiles.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

from compiled.config.fleet import Remote
from compiled.errors import CompileError, UnavailableError
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.store.remote.link import Link

# This stands in place of a holder after a failed build, so that all daemons compile at once and
# each sees the error for itself.
_FAILED = b"failed"


class FleetLease:
    """The right to compile. Unless it `is_held`, no other daemon knows of it.

    Leaving its context releases it, unless an upload has taken it over.
    """

    def __init__(self, release: Callable[[bool], None] | None = None) -> None:
        self._release = release
        self.holder: asyncio.Task[Any] | None = None  # the build, or else its upload

    @property
    def is_held(self) -> bool:
        return self._release is not None

    def release(self, *, failed: bool = False) -> None:
        """The store is told in the background, unless it was released before."""
        release, self._release = self._release, None
        if release:
            release(failed)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self.holder is asyncio.current_task():
            self.release(failed=isinstance(error, CompileError))


class FleetLeases:
    def __init__(self, link: Link, config: Remote, writes: Tasks) -> None:
        self._writes = writes
        self.tasks = Tasks()
        self.held: dict[bytes, FleetLease] = {}  # by token
        self._link = link
        self._config = config
        self._awaited: dict[asyncio.Event, str] = {}
        self._latest_wait = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def claim(self, key: str, *, unless: str | None) -> FleetLease | None:
        """Returns None if the lease is taken, or the entry `unless` has come meanwhile.

        Raises UnavailableError.
        """
        if self._config.read_only:
            (holder,) = await self._link.call(lambda store: store.holders([key]))
            if holder not in (None, _FAILED):
                return None
            if unless is not None and await self._link.call(methodcaller("exists", unless)):
                return None
            return FleetLease()
        token = os.urandom(12).hex().encode()
        holder = await self._link.call(lambda store: store.claim(key, token, unless=unless))
        if holder == token:
            renewal = self.tasks.start(self._renew(key, token))
            lease = FleetLease(functools.partial(self._release, key, token, renewal))
            lease.holder, self.held[token] = asyncio.current_task(), lease
            return lease
        return FleetLease() if holder == _FAILED else None

    async def _renew(self, key: str, token: bytes) -> None:
        while True:
            await asyncio.sleep(self._config.lease / 4)
            await self._change(key, token, token)

    async def _change(self, key: str, token: bytes, value: bytes) -> None:
        with contextlib.suppress(UnavailableError):
            await self._link.call(lambda store: store.change_lease(key, token, value))

    def _release(self, key: str, token: bytes, renewal: asyncio.Task[None], failed: bool) -> None:
        renewal.cancel()
        del self.held[token]
        self._writes.start(self._change(key, token, _FAILED if failed else b""))

    async def wait(self, key: str, seconds: float) -> None:
        """Returns when nobody holds the lease, the store fails, or the time is up."""
        event = asyncio.Event()
        self._awaited[event], self._latest_wait = key, time.monotonic()
        if self._watcher is None or self._watcher.done():
            self._watcher = self.tasks.start(self._watch())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), seconds)
        finally:
            del self._awaited[event]

    async def _watch(self) -> None:
        """Asks once for all the leases that this daemon waits for."""
        while awaited := dict(self._awaited):
            holders: Sequence[bytes | None] = [None] * len(awaited)
            with contextlib.suppress(UnavailableError):
                holders = await self._link.call(lambda store: store.holders(list(awaited.values())))
            for event, holder in zip(awaited, holders, strict=True):
                if holder in (None, _FAILED):
                    event.set()
            waited = time.monotonic() - self._latest_wait
            await asyncio.sleep(self._link.pause_between_looks(len(awaited), waited))
