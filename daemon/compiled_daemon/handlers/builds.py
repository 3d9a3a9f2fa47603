"""Build requests: plan the order, obtain its entry, reply."""

from __future__ import annotations

import re

from cachetools import LRUCache

from compiled.base.settings import compiler_of
from compiled.errors import UnservableError
from compiled.protocol import messages as m
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.model.caller import Caller
from compiled_daemon.model.order import Order, Priority
from compiled_daemon.pipeline.builder import Builder
from compiled_daemon.pipeline.driver_files import DriverCacheFiller
from compiled_daemon.pipeline.misses import MissLog
from compiled_daemon.pipeline.planner import Planner
from compiled_daemon.store.binaries import Binaries
from compiled_daemon.store.programs import Programs

_REPORTED = {
    "refused": "the caller's driver would not load the binary",
    "out-of-memory": "the caller's driver ran out of memory while it loaded the binary",
    "flow-callback": "the program has a flow callback, which only the library can call",
    "rare-call": "after a hit, the program got a call that only the library can answer",
    "crash": "the compiler crashed on this source in a worker, so the caller's driver tried",
    "limit": "the compiler passed `build_time` or `build_memory`, so the caller's driver tried",
}


class BuildHandlers:
    """Serves binaries and their driver files, and hears what became of them."""

    def __init__(
        self,
        config: LiveConfig,
        planner: Planner,
        builder: Builder,
        filler: DriverCacheFiller,
        misses: MissLog,
        binaries: Binaries,
        programs: Programs,
    ) -> None:
        self._config = config
        self._planner = planner
        self._builder = builder
        self._filler = filler
        self._misses = misses
        self._binaries = binaries
        self._programs = programs
        # The users and digests for which the driver of a guest has refused the binary.
        self._refused: LRUCache[tuple[int, str], bool] = LRUCache(4096)

    async def build(self, caller: Caller, request: m.Build) -> m.Built:
        if request.trial:
            await self._builder.try_out(await self._planner.plan(caller, request))
            return m.Built("", "compiled", b"")
        with self._misses.counting(caller):
            order = await self._planner.plan(caller, request)
            self._config.check_not_skipped(compiler_of(order.job.backend))
            self._check_refusals(caller, order)
            order, entry, origin = await self._builder.obtain(
                order, Priority.WAITING, context=request.context
            )
            self._check_refusals(caller, order)  # An unresolved order has its digest only now.
            binary = order.target.backend.binary_for(
                order.target.device, request.environment, entry.binary
            )
        target = order.target
        cache: tuple[str, ...] = ()
        if entry.meta.native and self._config.now.native_binaries:
            binary = target.backend.native_binary(target.device, entry.files)
        elif (entry.files or entry.meta.launch_folder) and self._config.now.fill_driver_caches:
            cache = target.backend.driver_cache(target.device, request.environment)
            self._filler.offer(order)
        self._filler.check_cubin(order, entry, Priority.BACKGROUND)
        log = target.backend.log_for(target.device, entry.meta.log, order.job, request.options)
        return m.Built(
            digest=order.digest,
            origin=origin,
            binary=b"" if request.have == order.digest else binary,
            log=order.naming.render(log, order.target),
            kernels=entry.meta.kernels,
            device=order.target.device.name,
            seconds=entry.meta.seconds,
            flags=order.job.flags,
            parameters=dict(order.parameters),
            self_contained=order.self_contained,
            launches=order.launches,
            lowered=entry.meta.lowered,
            backend=entry.meta.backend,
            driver_cache=cache,
            driver_files=tuple(entry.files) if cache else (),
            launch_folder=entry.meta.launch_folder if cache else "",
            link_options=entry.meta.link_options,
            outputs=entry.meta.outputs,
            failed_outputs=entry.meta.failed_outputs,
        )

    def _check_refusals(self, caller: Caller, order: Order) -> None:
        if (self._refused and (caller.uid, order.digest) in self._refused) or (
            order.job.observed and self._binaries.refusals.is_hopeless(order.digest)
        ):
            raise UnservableError("the driver refused this binary before", reason="refused")

    async def loaded(self, caller: Caller, request: m.Loaded) -> m.Built:
        """Nothing is built, so this counts as no request."""
        order = await self._planner.plan_loaded(caller, request)
        cache = order.target.backend.driver_cache(order.target.device, request.environment)
        wanted = cache and self._config.now.fill_driver_caches
        if not (wanted and (entry := await self._filler.offer_for_own_binary(order))):
            raise UnservableError("there is no launch code for this binary")
        return m.Built(
            order.digest,
            "memory",
            b"",
            driver_cache=cache,
            driver_files=tuple(entry.files),
            launch_folder=entry.meta.launch_folder,
        )

    async def driver_files(self, caller: Caller, request: m.GetDriverFiles) -> m.DriverFiles:
        contents = await self._filler.files(caller, request)
        return m.DriverFiles(tuple(each if request.wait else b"" for each in contents))

    async def report(self, caller: Caller, request: m.Report) -> m.Done:
        detail = request.detail or _REPORTED.get(request.reason, "the caller built by itself")
        self._misses.passed(caller, request.reason, detail)
        if re.fullmatch("[0-9a-f]{64}", request.digest):
            if not caller.trusted:  # One user's word takes nothing from the others.
                self._refused[caller.uid, request.digest] = True
                return m.Done()
            await self._binaries.refuse(request.digest, caller.pid)
            self._programs.remove(lambda _, program: program.meta.digest == request.digest)
        return m.Done()

    async def why(self, caller: Caller, request: m.Why) -> m.Misses:
        return m.Misses(tuple(await self._misses.latest(caller, request.limit)))
