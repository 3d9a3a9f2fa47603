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

from compiled import backend as backends
from compiled import messages as m
from compiled.backend import Backend, Environment
from compiled.errors import CompileError, UnservableError
from compiled.records import Device, DeviceRef
from compiled_daemon.caller import DAEMON, Caller
from compiled_daemon.farm.pool import Pool
from compiled_daemon.farm.workers import Profile
from compiled_daemon.keys.probes import Probed, Probes, Stamp, stamp_of
from compiled_daemon.keys.view import Target, View, digest_of, with_kind
from compiled_daemon.logs import log
from compiled_daemon.worker.jobs import Probe


@functools.lru_cache(maxsize=4096)
def _content(path: bytes, _: Stamp) -> str:
    """By content, since the same build lies at other paths and times on other machines."""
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
    if backends.get(device.backend).by_architecture:
        driver = digest_of(driver, device.traits)
    return with_kind(msgspec.structs.replace(device, driver=driver), str(number))


class Inventory:
    def __init__(self, pool: Pool, probes: Probes) -> None:
        self.probes = probes
        self.on_probed: Callable[[View], None] = lambda _: None
        self._pool = pool
        self._views: LRUCache[tuple[str, Environment], asyncio.Task[View]] = LRUCache(64)
        self._probing = asyncio.Semaphore(max(2, pool.budget))
        self._generation = 0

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
            for each in map(backends.get, names or backends.names())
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
        calls = (self._pool.call(profile, Probe(True)) for _ in range(self._pool.budget - 1))
        if len(self._pool) < 2:
            await asyncio.gather(*calls, return_exceptions=True)

    async def refresh(self) -> None:
        """Notice a changed driver without waiting for a request."""
        for (name, environment), task in list(self._views.items()):
            if task.done() and not task.cancelled() and not task.exception():
                with contextlib.suppress(UnservableError):
                    await self.view(backends.get(name), environment, DAEMON)

    async def _new_view(self, backend: Backend, environment: Environment) -> View:
        profile = Profile(backend.name, environment, generation=self._generation)
        remembered = self.probes.load(backend.name, environment)
        probed = remembered or await self._probe(backend, profile)
        if not remembered:
            self.probes.save(backend.name, environment, probed)
        view = View(profile, probed, bool(remembered))
        self.on_probed(view)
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
