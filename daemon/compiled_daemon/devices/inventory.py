"""Which devices exist for an environment, and exactly which compiler build serves each."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence

import msgspec
from cachetools import LRUCache

from compiled import compilers
from compiled.compilers import selectors
from compiled.compilers.interface import Backend, Environment
from compiled.errors import CompileError, UnservableError
from compiled.protocol import messages as m
from compiled.protocol.records import Device, DeviceRef
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.devices.probes import Probed, Probes
from compiled_daemon.devices.view import View
from compiled_daemon.model.caller import DAEMON, Caller
from compiled_daemon.model.keys import digest_of, with_kind
from compiled_daemon.model.stamps import Stamp, stamp_of
from compiled_daemon.model.target import Profile, Target
from compiled_daemon.worker.messages import Probe
from compiled_daemon.worker.pool import WorkerPool


@functools.lru_cache(maxsize=4096)
def _content(path: bytes, _: Stamp) -> str:
    """Identifies a file by content, since the same build lies at other paths and times on other
    machines."""
    if os.path.isdir(path):
        return ""  # of headers; the device's traits identify those
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        text = f"cannot read the driver's {os.fsdecode(path)}: {error.strerror}"
        raise UnservableError(text, reason="driver-changed") from None


def _identified(device: Device, number: int) -> Device:
    driver = digest_of(*(_content(path, stamp_of(path)) for path in device.files))
    if compilers.get(device.backend).by_architecture:
        driver = digest_of(driver, device.traits)
    return with_kind(msgspec.structs.replace(device, driver=driver), str(number))


class Inventory:
    def __init__(self, pool: WorkerPool, probes: Probes, config: LiveConfig) -> None:
        self.probes = probes
        self._config = config
        self._followers: list[Callable[[View], None]] = []
        self._pool = pool
        self._views: LRUCache[tuple[str, Environment], asyncio.Task[View]] = LRUCache(64)
        self._probing = asyncio.Semaphore(max(2, config.budget))
        self._generation = 0

    def follow(self, on_new_view: Callable[[View], None]) -> None:
        self._followers.append(on_new_view)

    async def view(self, backend: Backend, environment: Environment, caller: Caller) -> View:
        environment = backend.relevant(environment)
        if not caller.trusted:
            environment = backend.admitted(environment, backend.relevant(self._pool.environment))
        key = backend.name, environment
        task = self._views.get(key)
        if task and task.done():
            if task.cancelled() or task.exception():
                task = None
            elif task.result().current():
                return task.result()
            else:
                log.info("the files of a driver changed; looking for %s devices anew", backend.name)
                self._generation += 1
                self._pool.retire_idle()
                task = None
        if task is None:
            task = self._views[key] = asyncio.create_task(self._new_view(backend, key[1]))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def target(
        self,
        backend: Backend,
        environment: Environment,
        wanted: DeviceRef | str | None,
        caller: Caller,
        arch: str | None = None,
    ) -> Target:
        view = await self.view(backend, environment, caller)
        target = view.choose(wanted, arch)
        if target is None and view.remembered:
            self.probes.clear()
            self._views.pop((backend.name, view.profile.environment), None)
            target = (await self.view(backend, environment, caller)).choose(wanted, arch)
        if target is None:
            assert isinstance(wanted, DeviceRef)
            if caller.trusted and wanted.library:
                # The caller's loader knows of a driver that the worker's does not.
                direct = backend.loading(wanted.library, environment)
                target = (await self.view(backend, direct, caller)).choose(wanted)
            if target is None:
                text = f"the daemon does not see the same driver for {wanted.name}"
                raise UnservableError(text, reason="other-driver")
        if not caller.trusted:
            theirs = backend.steering(target.device, backend.relevant(environment))
            for item in set(theirs) - set(target.steering):
                name = os.fsdecode(item.partition(b"=")[0])
                raise UnservableError(f"a shared daemon does not take {name}", reason="environment")
        return target

    async def targets(
        self, caller: Caller, device: DeviceRef | str | None, environment: Environment
    ) -> list[Target]:
        """Returns the devices of every back end that a selector or a reference means."""
        if isinstance(device, DeviceRef):
            return [await self.target(compilers.get("opencl"), environment, device, caller)]
        for backend in map(compilers.get, compilers.names()):
            if device and backend.names_architecture(device):
                named = [await self.target(backend, environment, device, caller)]
                # An AMD GPU has such a name under OpenCL too.
                others = await self.view(compilers.get("opencl"), environment, caller)
                return [*map(others.target, selectors.matching(others.devices, device)), *named]
        views = await self.views(environment, caller)
        chosen = selectors.select([each for view in views for each in view.devices], device)
        return [view.target(each) for view in views for each in view.devices if each in chosen]

    async def steered(
        self, view: View, device: Device, steering: Environment, caller: Caller
    ) -> Target | None:
        """That device of the view, under other steering variables."""
        kept = set(view.profile.environment) - set(view.target(device).steering)
        other = await self.view(view.backend, (*kept, *steering), caller)
        return other.choose(device.architecture if device.index < 0 else device.id)

    async def views(
        self, environment: Environment, caller: Caller, names: Sequence[str] = ()
    ) -> list[View]:
        """Of the back ends that are named, or that may have devices. Any may lack its compiler."""
        every = [
            each
            for each in map(compilers.get, names or compilers.names())
            if names or each.has_hardware()
        ]

        async def look(backend: Backend) -> list[View]:
            try:
                return [await self.view(backend, environment, caller)]
            except UnservableError as error:
                if error.reason != "no-compiler":
                    raise
                return []

        return [view for found in await asyncio.gather(*map(look, every)) for view in found]

    async def start_workers(self, backend: Backend, environment: Environment) -> None:
        """Ahead of many builds, while their devices and sources are still being found."""
        profile = Profile(backend.name, backend.relevant(environment), generation=self._generation)
        calls = (self._pool.call(profile, Probe(True)) for _ in range(self._config.budget - 1))
        if len(self._pool) < 2:
            await asyncio.gather(*calls, return_exceptions=True)

    async def refresh(self) -> None:
        """Notice a changed driver without waiting for a request."""
        for (name, environment), task in list(self._views.items()):
            if task.done() and not task.cancelled() and not task.exception():
                with contextlib.suppress(UnservableError):
                    await self.view(compilers.get(name), environment, DAEMON)

    async def _new_view(self, backend: Backend, environment: Environment) -> View:
        profile = Profile(backend.name, environment, generation=self._generation)
        remembered = self.probes.load(backend.name, environment)
        probed = remembered or await self._probe(backend, profile)
        if not remembered:
            self.probes.save(backend.name, environment, probed)
        view = View(profile, probed, bool(remembered))
        for follower in self._followers:
            follower(view)
        return view

    async def _probe(self, backend: Backend, profile: Profile) -> Probed:
        stamps = {path: stamp_of(path) for path in backend.watched(profile.environment)}
        try:
            async with self._probing:
                answer = await self._pool.call(profile, Probe())
        except CompileError as error:
            text = f"looking for {backend.name} devices failed: {error}"
            raise UnservableError(text, reason="driver-error") from None
        assert isinstance(answer, m.Devices)
        every = answer.devices + answer.architectures
        stamps |= {path: stamp_of(path) for device in every for path in device.files}
        known = await asyncio.to_thread(lambda: tuple(map(_identified, every, range(len(every)))))
        count = len(answer.devices)
        return Probed(m.Devices(known[:count], known[count:]), stamps)
