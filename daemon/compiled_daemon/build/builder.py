"""Gets the entry for an order: from memory, a build in flight, disk, the fleet, or a compiler."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache

from compiled.errors import (
    BuildLimitError,
    CompiledError,
    CompileError,
    CompilerCrashError,
    UnservableError,
)
from compiled.protocol import messages as m
from compiled_daemon.base.blocking import look_up
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.folders import FULL_BYTES, Folders
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.build.dask.overflow import Overflow
from compiled_daemon.build.flights import Flights, Found
from compiled_daemon.build.observed import ObservedBuilds
from compiled_daemon.build.promotion import at_priority
from compiled_daemon.build.queues import Queues, Ticket
from compiled_daemon.model import resources
from compiled_daemon.model.entry import Entry, Meta
from compiled_daemon.model.keys import digest_of
from compiled_daemon.model.order import Order, Priority
from compiled_daemon.store.binaries import Binaries
from compiled_daemon.store.database.recipes import Recipes
from compiled_daemon.store.programs import Programs
from compiled_daemon.store.remote.leases import Lease
from compiled_daemon.store.remote.tier import Tier
from compiled_daemon.worker.blame import Blame
from compiled_daemon.worker.messages import Compile, Compiled

_FAILURE_TTL = 600
_PUBLISH_SECONDS = 0.05  # how long a caller waits for the write to the shared tier


class _Fatal(NamedTuple):
    failure: m.Failure
    stack: int  # of the caller for whom it failed, if that was more than a worker's


def _ticket(order: Order, priority: Priority, cost: float) -> Ticket:
    return Ticket(order.target.queue, order.pid, priority, cost, order.title, order.label.uid)


class Builder:
    def __init__(
        self,
        config: LiveConfig,
        binaries: Binaries,
        programs: Programs,
        recipes: Recipes,
        tier: Tier | None,
        queues: Queues,
        blame: Blame,
        folders: Folders,
        overflow: Overflow | None,
        observed: ObservedBuilds,
        counters: Counters,
    ) -> None:
        self.flights = Flights(queues)
        self._config = config
        self._binaries = binaries
        self._programs = programs
        self._recipes = recipes
        self._tier = tier
        self._queues = queues
        self._blame = blame
        self._folders = folders
        self._overflow = overflow
        self._observed = observed
        self._counters = counters
        # What killed a worker would do so again, for each process that asks.
        self._fatal: TTLCache[tuple[str, bool], _Fatal] = TTLCache(1024, _FAILURE_TTL)
        config.follow(self.forget_failures)  # The limits may be higher now.

    def forget_failures(self) -> None:
        self._fatal.clear()

    async def obtain(
        self, order: Order, priority: Priority, *, context: str = "", cost: float = 0.0
    ) -> tuple[Order, Entry, str]:
        """Returns the order, closed if it was open, with its entry and where that came from.

        With `context`, the program cache records the build's state.
        """
        program = self._programs.enter(order, context) if context and not order.answers else None
        try:
            if order.answers:
                order, entry, origin = await self._find_open(order, priority, cost)
                program = self._programs.enter(order, context) if context else None
            else:
                entry, origin = await self._find(order, priority, cost)
        except BaseException as error:
            if program:
                program.fail()
            if not isinstance(error, CompileError):
                raise
            # All waiters get the same error object, and each needs its own names in the log.
            raise error.with_log(order.naming.render(error.log.encode(), order.target)) from None
        if program:
            self._counters.add("program_hits", program.state == "ready")
            program.finish(entry)
        self._binaries.used(entry, order.label)
        self._binaries.refusals.note_served(order.digest, order.pid)
        self._recipes.note(order, entry.meta, uses=priority is Priority.WAITING)
        self._counters.served(origin, entry.meta.seconds)
        return order, entry, origin

    async def try_out(self, order: Order) -> None:
        """Compiles the order on this machine, past all caches, and keeps nothing of it."""
        self._check_queue_depth()
        ticket = _ticket(order, Priority.WAITING, 0.0)
        async with self._queues.slot(ticket):
            await self._compile(order, ticket)

    def _check_queue_depth(self) -> None:
        if len(self._queues.queued) >= (depth := self._config.now.limits.queue_depth):
            text = f"{depth} builds are queued already; `queue_depth` under [limits] raises that"
            raise UnservableError(text, reason="busy")

    async def _find_open(
        self, order: Order, priority: Priority, cost: float
    ) -> tuple[Order, Entry, str]:
        """Callers with one source wait for one build, and then check that it suits their files.

        A failure too may be due to the files of the caller who began the build. Those who are left
        try once more together, if their programs have one name. After that they part, so that
        nobody waits through a long row: by their include folders after a success, and each alone
        after a failure.
        """
        if found := await self._observed.in_stores(order):
            return found
        began, name, rounds = False, order.digest, itertools.count()

        def next_name() -> str:
            return order.digest + (os.urandom(8).hex() if next(rounds) else "+")

        async def work() -> Found:
            nonlocal began
            began = True
            return await self._produce(order, ticket)

        while not began:
            ticket = _ticket(order, priority, cost)
            try:
                entry, origin = await self.flights.join((name, order.export), ticket, work)
            except CompiledError as error:
                if began and error.reason == "no-observer" and order.released:
                    return order.released, *await self._find(order.released, priority, cost)
                if began:
                    raise
                name = name if error.reason == "caller-left" else next_name()
                continue
            if closed := await self._observed.close(order, entry):
                if origin == "compiled" and priority is not Priority.BACKGROUND:
                    reason = self._binaries.why_absent(closed.digest)
                    self._recipes.note(closed, entry.meta, missed=reason)
                return closed, entry, origin
            observed = order.job.observed
            assert observed
            name = digest_of(
                order.digest, entry.meta.digest, observed if next(rounds) else observed.name
            )
        raise UnservableError("the headers changed during the build", reason="headers-changed")

    async def _find(self, order: Order, priority: Priority, cost: float) -> Found:
        if entry := self._binaries.in_memory(order.digest):
            return entry, "memory"
        try:
            return await self._join(order, priority, cost)
        except CompilerCrashError:
            if self._known_failure(order):
                raise
        # It joined the build of a caller with a smaller stack, which says nothing of its own.
        return await self._join(order, priority, cost)

    async def _join(self, order: Order, priority: Priority, cost: float) -> Found:
        ticket = _ticket(order, priority, cost)
        # A binary without the full export serves everybody, as it would from the cache. One with
        # it takes longer and can fail, which only those who asked for it should have to bear.
        export = order.export and (order.digest, False) not in self.flights
        work = functools.partial(self._produce, order, ticket)
        return await self.flights.join((order.digest, export), ticket, work)

    def _known_failure(self, order: Order) -> m.Failure | None:
        for export in {False, order.export}:
            fatal = self._fatal.get((order.digest, export))
            if fatal and (
                fatal.failure.code != CompilerCrashError.code
                or fatal.stack >= resources.stack_of(order.pid)
            ):
                return fatal.failure
        return None

    async def _produce(self, order: Order, ticket: Ticket) -> Found:
        is_open = order.answers is not None
        if is_open and (found := await self._observed.in_stores(order)):  # It may have just come.
            return found[1:]
        if not is_open and (entry := await self._binaries.from_disk(order.digest)):
            return entry, "disk"
        if self._binaries.refusals.is_hopeless(order.digest):
            raise UnservableError("the driver refuses its own binary", reason="refused")
        if failure := self._known_failure(order):
            raise failure.error()
        tier = self._tier
        if tier and order.digest in self._binaries.refusals:
            tier.reject(order.digest)
        elif entry := await self._from_tier(order, ticket):
            return entry, "remote"
        self._check_queue_depth()

        patience, may_use_dask = tier.config.wait if tier else 0.0, not is_open
        while True:
            # The lease is taken only with a worker free, so that nodes split a common list.
            async with self._turn(order, ticket, may_use_dask):
                if entry := self._binaries.in_memory(order.digest):  # from the other kind of export
                    return entry, "joined"
                if is_open and (found := await self._observed.in_stores(order)):
                    return found[1], "joined"  # A caller with other folders was ahead in the queue.
                lease: Lease | None = Lease()
                if tier and patience > 0:
                    lease = await tier.claim(order.digest, is_open=is_open)
                    if lease and is_open and (entry := await self._from_tier(order, ticket)):
                        tier.give_up(lease, failed=False)
                        return entry, "remote"
                first = may_use_dask or is_open
                if lease and (entry := await self._build(order, ticket, lease, first)):
                    return entry, "compiled"
            ticket.reset()
            if lease:  # The Dask worker lost the build, so retry it locally.
                may_use_dask = False
            elif tier:
                began = time.monotonic()
                await tier.wait(order.digest, patience)
                if entry := await self._from_tier(order, ticket):
                    return entry, "remote"
                patience -= time.monotonic() - began

    async def _from_tier(self, order: Order, ticket: Ticket) -> Entry | None:
        urgent = ticket.priority is Priority.WAITING
        if order.answers:
            entry = await self._observed.in_tier(order, urgent)
        else:
            entry = await self._tier.fetch(order.digest, urgent=urgent) if self._tier else None
        if entry:
            entry = entry.with_labels((order.label,))
            await self._binaries.add(entry)
        return entry

    @contextlib.asynccontextmanager
    async def _turn(self, order: Order, ticket: Ticket, may_use_dask: bool) -> AsyncIterator[None]:
        with contextlib.ExitStack() as stack:
            if self._overflow and may_use_dask:
                stack.enter_context(self._overflow.offering(ticket, order.target))
            async with self._queues.slot(ticket):
                yield

    async def _build(self, order: Order, ticket: Ticket, lease: Lease, first: bool) -> Entry | None:
        tier, reason = self._tier, self._binaries.why_absent(order.digest)
        if tier and tier.is_rejected(order.digest) and reason != "refused":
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
        if not ticket.dask_worker:
            self._counters.add("compiles")
            self._counters.add("seconds_compiling", answer.seconds)
        self._queues.leave(ticket)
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
            link_options=product.link_options,
            outputs=product.outputs,
        )
        entry = Entry(meta, product.binary).with_files(product.files)
        if order.answers:
            entry = await self._observed.with_manifest(order, answer, entry)
        elif ticket.priority is not Priority.BACKGROUND:
            self._recipes.note(order, meta, missed=reason)
        writing = tier.publish(entry, lease) if tier else None
        await self._binaries.add(entry)
        if writing:
            await asyncio.wait([writing], timeout=_PUBLISH_SECONDS)
        return entry

    async def _compile(self, order: Order, ticket: Ticket) -> Compiled | None:
        target = order.target
        profile = target.worker_for(order.label.uid)
        job = order.job
        if job.observed:  # The worker asks for those that it needs.
            bare = msgspec.structs.replace(job.observed, answers={})
            job = msgspec.structs.replace(job, observed=bare)
        message = Compile(job, target.device, order.export, order.export or profile.guest is None)
        stack = resources.stack_of(order.pid)
        try:
            if self._overflow and ticket.dask_worker:
                limits = self._config.now.limits
                return await self._overflow.compile(
                    ticket.dask_worker, target, message, profile.guest, limits
                )
            if await look_up(self._folders.free_bytes) < FULL_BYTES:
                await self._binaries.make_room()

            ask = self._observed.lookups(order).ask if order.answers else None

            def run(background: bool) -> Coroutine[Any, Any, Compiled]:
                return self._blame.compile(
                    profile._replace(background=background), message, order.pid, ask=ask
                )

            answer = await at_priority(ticket, run)
        except (CompilerCrashError, BuildLimitError) as error:
            log.warning("%s on %s: %s", order.digest[:12], target.device.name, error.message)
            if not order.answers:  # An open order's digest would blame mended headers too.
                self._fatal[order.digest, order.export] = _Fatal(m.Failure.of(error), stack)
            raise
        if not target.is_current():  # The worker may have loaded the old driver or the new.
            raise UnservableError("the driver changed during the build", reason="driver-changed")
        return answer
