"""Gets the entry for an order: from memory, a build in flight, the disk, or a compiler."""

from __future__ import annotations

import contextlib
import functools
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
from compiled_daemon.keys.order import Order
from compiled_daemon.logs import log
from compiled_daemon.worker.jobs import Compile, Compiled

_GRUDGE_SECONDS = 600


class Builder:
    def __init__(
        self, binaries: Binaries, pool: Pool, counters: Counters, recipes: Recipes
    ) -> None:
        self._recipes = recipes
        self.queues = Queues(pool.budget)
        self.flights = Flights(self.queues)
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
        if self._binaries.refused_twice(order.digest):
            raise UnservableError("the driver refuses its own binary", reason="refused")
        if failure := self.fatal.get((order.digest, order.export)):
            raise failure.error()
        reason = self._binaries.why_absent(order.digest)
        if len(self.queues.queued) >= (depth := self._pool.config.limits.queue_depth):
            text = f"{depth} builds are queued already; `queue_depth` under [limits] raises that"
            raise UnservableError(text, reason="busy")
        self._counters.missed(reason)
        async with self.queues.slot(ticket):
            answer = await self._compile(order, ticket)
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
        await self._binaries.add(entry)
        return entry, "compiled"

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

    async def _compile(self, order: Order, ticket: Ticket) -> Compiled:
        target = order.target
        profile = target.worker_for(order.label.uid, ticket.priority is Priority.BACKGROUND)
        may_load = order.export or profile.guest is None
        message = Compile(order.job, target.device, order.export, may_load)
        try:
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
