"""Leases under which a caller makes a value, while others who want it wait.

A lease only saves work, so whenever it is in doubt, another caller gets one too.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Collection, Iterator

from compiled.config import Limits
from compiled_daemon.model.caller import Caller
from compiled_daemon.model.entry import Entry
from compiled_daemon.store.remote.leases import Lease as FleetLease
from compiled_daemon.worker.watch import tree_state

LOOK_SECONDS = 0.2
_STOPPED_SECONDS = 1


class Lease:
    def __init__(self, digest: str, holder: Caller, predecessors: int) -> None:
        self.number = secrets.randbits(63)  # A holder may come back to the next daemon with it.
        self.digest = digest
        self.holder = holder
        self.predecessors = predecessors  # who took too long, and may yet deliver
        self.in_fleet = FleetLease()
        self.ended = asyncio.Event()
        self.awaits: list[str] = []  # the digests that its holder waits for in turn
        self.waiters = 0
        self.is_granted = False
        self.entry: Entry | None = None  # for its waiters, even if no cache has room for it
        self.cause = ""  # of its end, if its holder did not deliver
        self._began = self._busy = time.monotonic()
        self._cpu_seconds = -1.0

    def grant(self, in_fleet: FleetLease) -> None:
        """Until now, the daemon was asking the fleet on the holder's behalf."""
        self.in_fleet, self.is_granted = in_fleet, True
        self._began = self._busy = time.monotonic()

    async def wait(self) -> None:
        self.waiters += 1
        try:
            await self.ended.wait()
        finally:
            self.waiters -= 1

    def settle(self, entry: Entry) -> None:
        self.entry = entry

    def finish(self, cause: str) -> None:
        self.cause = cause
        self.ended.set()

    @property
    def successors_rank(self) -> int:
        return self.predecessors + ("[limits]" in self.cause)

    def trouble(self, limits: Limits) -> str:
        """Says why nobody should wait for the holder any longer, if so. This blocks."""
        if not self.is_granted:
            return ""
        pid, now = self.holder.pid, time.monotonic()
        # A process in another container has no pid here, and a fork keeps its parent's socket open.
        state = tree_state(pid) if pid else None
        if not self.holder.is_connected or (state and state.gone):
            return "has left"
        if not (self.waiters or self.in_fleet.renewal):
            self._busy = now
            return ""
        if state is None or self.awaits or state.cpu_seconds != self._cpu_seconds:
            self._busy, self._cpu_seconds = now, state.cpu_seconds if state else -1
        if state and state.stopped and now - self._busy > _STOPPED_SECONDS:
            return "was stopped by a signal"
        # Each successor gets twice the time, in case the work is just that long.
        patience = 2**self.predecessors
        if now - self._busy > limits.maker_idle * patience:
            return f"used no CPU time for {now - self._busy:.0f} s (`maker_idle` under [limits])"
        if now - self._began > limits.maker_time * patience:
            return f"did not finish in {now - self._began:.0f} s (`maker_time` under [limits])"
        return ""


class Leases:
    """The lease in force for each digest."""

    def __init__(self) -> None:
        self._by_digest: dict[str, Lease] = {}

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._by_digest.values()))

    def __len__(self) -> int:
        return len(self._by_digest)

    def on(self, digest: str) -> Lease | None:
        return self._by_digest.get(digest)

    def add(self, lease: Lease) -> None:
        self._by_digest[lease.digest] = lease

    def end(self, lease: Lease, cause: str = "") -> bool:
        """Returns False if it had ended before."""
        if self.on(lease.digest) is not lease:
            return False
        del self._by_digest[lease.digest]
        lease.finish(cause)
        return True

    def would_deadlock(self, lease: Lease, held: Collection[int]) -> bool:
        """Whether that lease's holder waits, perhaps through others, for one of those `held`."""
        chain = [lease]
        for each in chain:
            if each.number in held:
                return True
            chain += {*filter(None, map(self.on, each.awaits))}.difference(chain)
        return False

    @contextlib.contextmanager
    def awaiting(self, digest: str, held: Collection[int]) -> Iterator[None]:
        outer = [each for each in self if each.number in held] if held else []
        for each in outer:
            each.awaits.append(digest)
        try:
            yield
        finally:
            for each in outer:
                each.awaits.remove(digest)
