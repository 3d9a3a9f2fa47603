"""Values that callers make themselves: the daemon decides who does, and keeps the result."""

from __future__ import annotations

import asyncio
import contextlib
import time

from compiled.errors import RequestError, UnavailableError, UnservableError
from compiled.protocol import messages as m
from compiled.protocol.records import KernelInfo
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.shutdown import Shutdown
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.build.leases import LOOK_SECONDS, Lease, Leases
from compiled_daemon.build.misses import GONE, MissLog
from compiled_daemon.model.caller import OWNER, Caller
from compiled_daemon.model.entry import Entry, Label, Meta, maker_of
from compiled_daemon.model.keys import KEY_VERSION, digest_of
from compiled_daemon.store.binaries import Binaries
from compiled_daemon.store.remote.leases import Lease as FleetLease
from compiled_daemon.store.remote.tier import Tier

_MAX_NAME = 1024
_LONGEST = 1e6  # seconds that a caller may say it took
_PUBLISH_SECONDS = 0.05  # how long a caller waits for the write to the shared tier


def _digest(caller: Caller, claim: m.Claim) -> str:
    if max(map(len, (claim.key, claim.maker, claim.name, claim.device))) > _MAX_NAME:
        raise RequestError(f"a name is over the limit of {_MAX_NAME} characters")
    return digest_of(KEY_VERSION, "made", maker_of(caller.uid), claim.maker, claim.key)


class MadeHandlers:
    def __init__(
        self,
        config: LiveConfig,
        binaries: Binaries,
        tier: Tier | None,
        misses: MissLog,
        counters: Counters,
        shutdown: Shutdown,
    ) -> None:
        self.leases = Leases()
        self.tasks = Tasks()
        self._config = config
        self._binaries = binaries
        self._tier = tier
        self._misses = misses
        self._counters = counters
        self._shutdown = shutdown

    async def claim(self, caller: Caller, request: m.Claim) -> m.Built | m.Granted:
        digest = _digest(caller, request)
        with self._misses.counting(caller), self.leases.awaiting(digest, request.within):
            found = await self._value_or_lease(caller, digest, request)
        if isinstance(found, m.Granted):
            return found
        entry, origin = found
        self._binaries.used(entry, Label(caller.uid))
        self._counters.served(origin, entry.meta.seconds)
        return m.Built(digest, origin, entry.binary, seconds=entry.meta.seconds)

    async def _value_or_lease(
        self, caller: Caller, digest: str, request: m.Claim
    ) -> tuple[Entry, str] | m.Granted:
        waited_for: Lease | None = None
        while True:
            if entry := self._binaries.in_memory(digest) or (waited_for and waited_for.entry):
                return entry, "joined" if waited_for and waited_for.is_granted else "memory"
            if not (lease := self.leases.on(digest)):
                break
            if self.leases.would_deadlock(lease, request.within):
                text = "the value's maker waits for one that this caller is making"
                raise UnservableError(text, reason="nested")
            waited_for = lease
            await self._wait(lease)

        if (
            sum(e.holder.uid == caller.uid for e in self.leases)
            >= self._config.now.limits.queue_depth
        ):
            text = "too many values are being made; `queue_depth` under [limits] raises the limit"
            raise UnservableError(text, reason="busy")
        lease = Lease(digest, caller, waited_for.successors_rank if waited_for else 0)
        self.leases.add(lease)
        try:
            found = await self._stored(lease, may_wait=not request.within)
        except BaseException:
            self._end(lease)
            raise
        if found:
            lease.settle(found[0])
            self._end(lease)
            return found
        self._note_miss(caller, digest, request, waited_for)
        self.tasks.start(self._watch(lease))
        return m.Granted(lease.number)

    async def _wait(self, lease: Lease) -> None:
        """A daemon that is stopping takes no delivery, so there is then nothing to wait for."""
        waits = [asyncio.create_task(e.wait()) for e in (lease, self._shutdown.wanted)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in waits:
                each.cancel()
        if not lease.ended.is_set():
            raise UnavailableError("the daemon is stopping", reason="stopping")

    async def _stored(self, lease: Lease, may_wait: bool) -> tuple[Entry, str] | None:
        """Looks on disk and in the fleet, and grants the lease if neither has the value.

        A caller that is making another value waits for no other node, which might wait for it.
        """
        digest, tier = lease.digest, self._tier if lease.holder.uid == OWNER else None
        if entry := await self._binaries.from_disk(digest):
            return entry, "disk"
        in_fleet = None
        deadline = time.monotonic() + (tier.config.wait if tier and may_wait else 0)
        while tier and not in_fleet:
            if entry := await tier.fetch(digest):
                entry = entry.with_labels((Label(OWNER),))
                await self._binaries.add(entry)
                return entry, "remote"
            if not (in_fleet := await tier.claim(digest)):
                if (left := deadline - time.monotonic()) <= 0:
                    break
                await tier.wait(digest, left)
        lease.grant(in_fleet or FleetLease())
        return None

    def _note_miss(self, caller: Caller, digest: str, claim: m.Claim, former: Lease | None) -> None:
        reason = self._binaries.why_absent(digest)
        detail = GONE.get(reason, "no value had been made for its key")
        if former and former.cause:
            reason, detail = "taken-over", f"process {former.holder.pid} {former.cause}"
        self._counters.missed(reason)
        self._misses.note(caller, claim.name or digest[:12], claim.device, reason, detail)

    async def _watch(self, lease: Lease) -> None:
        while not lease.ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lease.ended.wait(), LOOK_SECONDS)
                return
            if cause := await asyncio.to_thread(lease.trouble, self._config.now.limits):
                self._end(lease, cause)

    def _end(self, lease: Lease, cause: str = "") -> None:
        if self.leases.end(lease, cause) and self._tier:
            self._tier.give_up(lease.in_fleet, failed=False)

    async def deliver(self, caller: Caller, request: m.Deliver) -> m.Done:
        """A caller whose lease has gone to another may still be the first to deliver."""
        claim, digest = request.claim, _digest(caller, request.claim)
        lease = self.leases.on(digest)
        if request.value is None:
            self._counters.add("failures")
            if lease and lease.number == request.lease:
                self._end(lease, "failed to make it")
            return m.Done()
        seconds = request.seconds if 0 <= request.seconds < _LONGEST else 0.0
        self._counters.add("compiles")
        self._counters.add("seconds_compiling", seconds)
        if not (lease and lease.is_granted) and self._binaries.in_memory(digest):
            return m.Done()
        meta = Meta(
            digest,
            backend=claim.maker,
            device=claim.device,
            kind="",
            kernels=(KernelInfo(claim.name),) if claim.name else (),
            seconds=seconds,
            labels=(Label(caller.uid),),
            made_by=maker_of(caller.uid),
        )
        entry, writing = Entry(meta, request.value), None
        if self._tier and caller.uid == OWNER:
            writing = self._tier.publish(entry, lease.in_fleet if lease else FleetLease())
        try:
            await self._binaries.add(entry)
        finally:
            if lease:
                lease.settle(entry)
                self.leases.end(lease)
        if writing:
            await asyncio.wait([writing], timeout=_PUBLISH_SECONDS)
        return m.Done()
