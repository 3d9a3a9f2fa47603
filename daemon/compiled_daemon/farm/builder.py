"""Gets the entry for an order: from memory, a build in flight, disk, the fleet, or a compiler."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator

from cachetools import TTLCache

from compiled import messages as m
from compiled.errors import BuildLimitError, CompileError, CompilerCrashError, UnservableError
from compiled_daemon.caches.binaries import Binaries
from compiled_daemon.caches.entry import Entry, Meta
from compiled_daemon.counters import Counters
from compiled_daemon.database.recipes import Recipes
from compiled_daemon.farm.flights import Flights, Found
from compiled_daemon.farm.pool import Pool
from compiled_daemon.farm.queues import Priority, Queues, Ticket
from compiled_daemon.fleet.leases import Lease
from compiled_daemon.fleet.overflow import Overflow
from compiled_daemon.fleet.tier import Tier
from compiled_daemon.keys.order import Order
from compiled_daemon.logs import log
from compiled_daemon.worker.jobs import Compile, Compiled

_GRUDGE_SECONDS = 600
_PUBLISH_SECONDS = 0.05  # that a caller waits for the write to the shared tier


class Builder:
    def __init__(
        self,
        binaries: Binaries,
        pool: Pool,
        counters: Counters,
        recipes: Recipes,
        tier: Tier | None,
    ) -> None:
        self._tier = tier
        self._recipes = recipes
        self.queues = Queues(pool.budget)
        self.flights = Flights(self.queues)
        dask = pool.config.dask
        self.overflow = Overflow(dask, self.queues, counters) if dask.scheduler else None
        self._binaries = binaries
        self._pool = pool
        self._counters = counters
        # What killed a worker would do so again, for each process that asks.
        self.fatal: TTLCache[tuple[str, bool], m.Failure] = TTLCache(1024, _GRUDGE_SECONDS)

    async def obtain(self, order: Order, priority: Priority, cost: float = 0.0) -> Found:
        entry, origin = self._binaries.in_memory(order.digest), "memory"
        if entry is None:
            ticket = Ticket(
                order.target.queue, order.pid, priority, cost, order.title, order.label.uid
            )
            work = functools.partial(self._produce, order, ticket)
            entry, origin = await self.flights.join(order.digest, ticket, work)
        self._binaries.used(entry, order.label)
        self._recipes.note(order, entry.meta, uses=priority is Priority.WAITING)
        self._counters.served(origin, entry.meta.seconds)
        return entry, origin

    async def _produce(self, order: Order, ticket: Ticket) -> Found:
        if entry := await self._binaries.from_disk(order.digest):
            return entry, "disk"
        if self._binaries.refusals(order.digest) >= 2:
            raise UnservableError("the driver refuses its own binary", reason="refused")
        if failure := self.fatal.get((order.digest, order.export)):
            raise failure.error()
        tier = self._tier
        if tier and self._binaries.refusals(order.digest):
            tier.rejected[order.digest] = True
        elif entry := await self._from_tier(order, ticket):
            return entry, "remote"
        if len(self.queues.queued) >= (depth := self._pool.config.limits.queue_depth):
            text = f"{depth} builds are queued already; `queue_depth` under [limits] raises that"
            raise UnservableError(text, reason="busy")

        patience, may_leave = tier.config.wait if tier else 0.0, True
        while True:
            # The lease is taken only with a worker free, so that nodes split a common list.
            async with self._turn(order, ticket, may_leave):
                lease = await tier.claim(order.digest) if tier and patience > 0 else Lease()
                if lease and (entry := await self._build(order, ticket, lease, may_leave)):
                    return entry, "compiled"
            ticket.started = None
            if lease:  # a Dask worker let it down
                may_leave = False
            elif tier:
                began = time.monotonic()
                await tier.wait(order.digest, patience)
                if entry := await self._from_tier(order, ticket):
                    return entry, "remote"
                patience -= time.monotonic() - began

    async def _from_tier(self, order: Order, ticket: Ticket) -> Entry | None:
        urgent = ticket.priority is Priority.WAITING
        entry = await self._tier.fetch(order.digest, urgent=urgent) if self._tier else None
        if entry:
            entry = entry.with_labels((order.label,))
            await self._binaries.add(entry)
        return entry

    @contextlib.asynccontextmanager
    async def _turn(self, order: Order, ticket: Ticket, may_leave: bool) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            if self.overflow and may_leave:
                stack.enter_context(self.overflow.offering(ticket, order.target))
            async with self.queues.slot(ticket):
                yield

    async def _build(self, order: Order, ticket: Ticket, lease: Lease, first: bool) -> Entry | None:
        tier, reason = self._tier, self._binaries.why_absent(order.digest)
        if tier and order.digest in tier.rejected and reason != "refused":
            reason = "unauthentic"
        if first:
            self._counters.missed(reason)
        try:
            answer = await self._compile(order, ticket)
        except BaseException as error:
            if tier:
                tier.give_up(lease, failed=isinstance(error, CompileError))
            raise
        if answer is None:
            if tier:
                tier.give_up(lease, failed=False)
            return None
        self.queues.leave(ticket)
        device, product = order.target.device, answer.product
        meta = Meta(
            digest=order.digest,
            backend=device.backend,
            device=order.target.hardware,
            kind=device.kind,
            log=product.log,
            kernels=product.kernels,
            seconds=answer.seconds,
            labels=(order.label,),
            lowered=product.lowered,
            launch_folder=product.launch_folder,
        )
        entry = Entry(meta, product.binary).with_files(product.files)
        if ticket.priority is not Priority.BACKGROUND:
            self._recipes.note(order, meta, missed=reason)
        writing = tier.publish(entry, lease) if tier else None
        await self._binaries.add(entry)
        if writing:
            await asyncio.wait([writing], timeout=_PUBLISH_SECONDS)
        return entry

    @contextlib.asynccontextmanager
    async def _room(self) -> AsyncIterator[None]:
        """A compiler on a full disk blames the source, crashes, or cuts its output short."""
        if self._pool.disk_full():
            await self._binaries.make_room()
        if not self._pool.disk_full():
            try:
                yield
            except CompileError as error:
                if not (self._pool.disk_full() or "No space left" in error.log):
                    raise
            else:
                if not self._pool.disk_full():
                    return
        raise UnservableError("the daemon's disk is full", reason="disk-full")

    async def _compile(self, order: Order, ticket: Ticket) -> Compiled | None:
        target = order.target
        profile = target.worker_for(order.label.uid, ticket.priority is Priority.BACKGROUND)
        may_load = order.export or profile.guest is None
        message = Compile(order.job, target.device, order.export, may_load)
        try:
            if self.overflow and ticket.away:
                rest = message, profile.guest, self._pool.config.limits
                return await self.overflow.compile(ticket.away, target, *rest)
            async with self._room():
                answer = await self._pool.call(profile, message)
        except (CompilerCrashError, BuildLimitError) as error:
            log.warning("%s on %s: %s", order.digest[:12], target.device.name, error.message)
            if error.reason == "killed":  # from outside, which says nothing of the program
                raise UnservableError("the worker was killed twice", reason="killed") from None
            self.fatal[order.digest, order.export] = m.Failure.of(error)
            raise
        assert isinstance(answer, Compiled)
        if not target.view.current():  # the worker may have loaded the old driver or the new
            raise UnservableError("the driver changed during the build", reason="driver-changed")
        self._counters.compiles += 1
        self._counters.seconds_compiling += answer.seconds
        return answer
