"""A worker as the producer: an order waits in its device's queue, and is compiled."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NamedTuple

import msgspec

from compiled.errors import BuildLimitError, CompiledError, CompilerCrashError, UnservableError
from compiled_daemon.base.blocking import look_up
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.folders import FULL_BYTES, Folders
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.headers import version_1
from compiled_daemon.model import resources
from compiled_daemon.model.entry import Entry, Meta
from compiled_daemon.model.keys import binary_digest
from compiled_daemon.model.order import Order, Priority, UnresolvedOrder
from compiled_daemon.pipeline.dask.overflow import Overflow
from compiled_daemon.pipeline.fatal import FatalBuilds
from compiled_daemon.pipeline.flights import Flights, Key
from compiled_daemon.pipeline.observed import ObservedBuilds
from compiled_daemon.pipeline.promotion import at_priority
from compiled_daemon.pipeline.queues import Queues, Ticket
from compiled_daemon.pipeline.wanted import Wanted
from compiled_daemon.store.binaries import Binaries
from compiled_daemon.store.database.recipes import Recipes
from compiled_daemon.worker.blame import Blame
from compiled_daemon.worker.messages import Compile, Compiled


class Workers(NamedTuple):
    """The parts that a worker's build uses."""

    config: LiveConfig
    queues: Queues
    blame: Blame
    overflow: Overflow | None
    observed: ObservedBuilds
    fatal: FatalBuilds
    folders: Folders
    binaries: Binaries
    recipes: Recipes
    counters: Counters


class WorkerBuild(Wanted):
    can_be_stopped = True

    def __init__(
        self,
        workers: Workers,
        order: Order,
        priority: Priority,
        cost: float = 0.0,
        *,
        may_use_dask: bool = True,
    ) -> None:
        self.digest, self.label = order.digest, order.label
        self.ticket = Ticket(
            order.target.queue, order.pid, priority, cost, order.title, order.label.uid
        )
        self.has_manifests = isinstance(order, UnresolvedOrder)
        self.resolved = order  # once an entry has suited it
        self._workers = workers
        self._order = order
        self._may_use_dask = may_use_dask and not self.has_manifests
        self._is_counted = False
        formers: list[Wanted] = []
        if isinstance(order, UnresolvedOrder) and order.version_1_order:
            formers.append(_Version1Snapshot(workers, order.version_1_order, priority))
        if former := order.target.former_compiler:
            target = order.target._replace(compiler=former, former_compiler="")
            before = order.changed(digest=binary_digest(former, order.job_digest), target=target)
            formers.append(WorkerBuild(workers, before, priority))
        self.formers = formers

    async def may_suit(self, meta: Meta) -> bool:
        order = self._order
        if isinstance(order, UnresolvedOrder) and self.resolved.digest != meta.digest:
            self.resolved = await self._workers.observed.resolve(order, meta) or self.resolved
        return self.resolved.digest == meta.digest

    async def suits(self, entry: Entry) -> bool:
        return await self.may_suit(entry.meta)

    def flight_key(self, name: str, flights: Flights) -> Key:
        """A binary without the full export serves everybody, as it would from the cache. One with
        it takes longer and can fail, which only those who asked for it should have to bear."""
        return name, "export" if self._order.export and (name, "") not in flights else ""

    def kinship(self, attempt: int) -> object:
        """From the third attempt, only callers with the same include folders share a build."""
        observed = self._order.job.observed
        return observed if attempt else observed and observed.name

    async def shares(self, failure: CompiledError) -> bool:
        if self.has_manifests:
            return False
        # A crash for a caller with a smaller stack says nothing of this one.
        is_crash = isinstance(failure, CompilerCrashError)
        return not is_crash or bool(await self._workers.fatal.failure_of(self._order))

    async def check(self) -> None:
        if self._workers.binaries.refusals.is_hopeless(self.digest):
            raise UnservableError("the driver refuses its own binary", reason="refused")
        if failure := await self._workers.fatal.failure_of(self._order):
            raise failure.error()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        queues, overflow = self._workers.queues, self._workers.overflow
        if len(queues.queued) >= (depth := self._workers.config.now.limits.queue_depth):
            text = f"{depth} builds are queued already; `queue_depth` under [limits] raises that"
            raise UnservableError(text, reason="busy")
        with contextlib.ExitStack() as stack:
            if overflow and self._may_use_dask:
                stack.enter_context(overflow.offering(self.ticket, self._order.target))
            async with queues.slot(self.ticket):
                yield

    async def produce(self, reason: str) -> Entry | None:
        order, counters = self._order, self._workers.counters
        if not self._is_counted:
            counters.missed(reason)
        self._is_counted = True
        if not (answer := await self.compile()):
            self._may_use_dask = False  # The Dask worker lost the build, so it is tried here.
            return None
        if not self.ticket.dask_worker:
            counters.add("compiles")
            counters.add("seconds_compiling", answer.seconds)
        self._workers.queues.leave(self.ticket)
        entry = _entry_of(order, answer)
        if isinstance(order, UnresolvedOrder):
            return await self._workers.observed.with_manifest(order, answer, entry)
        if self.ticket.priority is not Priority.BACKGROUND:
            self._workers.recipes.note(order, entry.meta, missed=reason)
        return entry

    async def compile(self) -> Compiled | None:
        order, target, workers = self._order, self._order.target, self._workers
        profile, job = target.worker_for(order.label.uid), order.job
        if job.observed:  # The worker asks for those that it needs.
            bare = msgspec.structs.replace(job.observed, answers={})
            job = msgspec.structs.replace(job, observed=bare)
        message = Compile(job, target.device, order.export, order.export or profile.guest is None)
        stack = resources.stack_of(order.pid)
        try:
            if workers.overflow and (address := self.ticket.dask_worker):
                limits = workers.config.now.limits
                return await workers.overflow.compile(
                    address, target, message, profile.guest, limits
                )
            if await look_up(workers.folders.free_bytes) < FULL_BYTES:
                await workers.binaries.make_room()
            ask = (
                workers.observed.lookups(order).ask if isinstance(order, UnresolvedOrder) else None
            )

            def run(background: bool) -> Coroutine[Any, Any, Compiled]:
                its_profile = profile._replace(background=background)
                return workers.blame.compile(its_profile, message, order.pid, ask=ask)

            answer = await at_priority(self.ticket, run)
        except (CompilerCrashError, BuildLimitError) as error:
            log.warning("%s on %s: %s", order.digest[:12], target.device.name, error.message)
            workers.fatal.add(order, error, stack)
            raise
        if not target.is_current():  # The worker may have loaded the old driver or the new.
            raise UnservableError("the driver changed during the build", reason="driver-changed")
        return answer


class _Version1Snapshot(WorkerBuild):
    async def suits(self, entry: Entry) -> bool:
        return await super().suits(entry) and version_1.is_sound(self._order, entry.binary)


def _entry_of(order: Order, answer: Compiled) -> Entry:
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
        failed_outputs=product.failed_outputs,
    )
    return Entry(meta, product.binary).with_files(product.files)
