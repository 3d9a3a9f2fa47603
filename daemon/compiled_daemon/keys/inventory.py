"""Which devices exist for an environment, and exactly which compiler build serves each."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from compiled import backend as backends
from compiled import messages as m
from compiled import selectors
from compiled.backend import Backend, Environment
from compiled.errors import CompileError, UnservableError
from compiled.records import Device, DeviceRef
from compiled_daemon.caller import DAEMON, Caller, is_trusted
from compiled_daemon.farm.pool import Pool
from compiled_daemon.farm.workers import Profile
from compiled_daemon.keys.probes import Probed, Probes, Stamp, stamp_of
from compiled_daemon.logs import log
from compiled_daemon.worker.jobs import Probe

KEY_VERSION = 1


def digest_of(*fields: object) -> str:
    """msgpack delimits the fields, so that no two lists of them give the same bytes."""
    return hashlib.sha256(msgspec.msgpack.encode(fields)).hexdigest()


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
    return _with_kind(msgspec.structs.replace(device, driver=driver), str(number))


def _hardware(device: Device) -> str:
    return device.architecture if backends.get(device.backend).by_architecture else device.name


def _with_kind(device: Device, number: str) -> Device:
    hardware = _hardware(device), device.vendor, device.type, device.architecture, device.traits
    software = device.platform, device.platform_version, device.driver_version, device.version
    kind = digest_of(device.backend, hardware, software, device.driver)
    return msgspec.structs.replace(device, id=f"{device.backend}:{number}", kind=kind)


class Target(NamedTuple):
    """A device, with what it takes to compile for it as the caller would."""

    device: Device
    view: View
    profile: Profile
    steering: Environment
    compiler: str  # digest of the device's kind and the steering variables
    queue: str

    def worker_for(self, uid: int, background: bool = False) -> Profile:
        return self.profile._replace(background=background, guest=None if is_trusted(uid) else uid)

    @property
    def hardware(self) -> str:
        """The name of what its binaries are for."""
        return _hardware(self.device)


class View:
    """The devices of one back end under one environment, while the drivers' files stay the same."""

    def __init__(self, profile: Profile, probed: Probed, remembered: bool) -> None:
        self.profile = profile
        self.backend = backends.get(profile.backend)
        self.devices = probed.found.devices
        self.architectures = probed.found.architectures
        self.remembered = remembered  # from an earlier daemon
        self.current = probed.current
        self._stamps = probed.stamps
        self._targets: LRUCache[object, Target] = LRUCache(256)

    def target(self, device: Device) -> Target:
        steering = backends.get(device.backend).steering(device, self.profile.environment)
        alone = all(each.library == device.library for each in self.devices)
        profile = self.profile._replace(library=b"" if alone else device.library)
        compiler = digest_of(KEY_VERSION, device.kind, steering)
        return Target(device, self, profile, steering, compiler, f"{device.name} #{device.slot}")

    def choose(self, wanted: DeviceRef | str | None, arch: str | None = None) -> Target | None:
        """None if the caller's device is not among these."""
        target = self._targets.get((wanted, arch))
        if target is None:
            selector = wanted if wanted and isinstance(wanted, str) else "all"
            if arch or self.backend.names_architecture(selector):
                found = [self.for_architecture(arch or selector, selector)]
            elif isinstance(wanted, DeviceRef):
                found = self.matching(wanted)
            else:
                found = selectors.select_gpus(self.backend, self.devices, selector)
            if not found:
                return None
            target = self._targets[wanted, arch] = self.target(found[0])
        return target

    def for_architecture(self, arch: str, selector: str = "all") -> Device:
        known = self.devices, self.architectures
        device = selectors.for_architecture(self.backend, *known, arch, selector)
        return _with_kind(device, device.architecture)

    def matching(self, wanted: DeviceRef) -> list[Device]:
        """The devices whose binaries the caller's can load, that very device first."""

        def same(device: Device) -> bool:
            stamp = self._stamps.get(device.library)
            return (
                (device.name, device.version) == (wanted.name, wanted.version)
                and device.driver_version == wanted.driver_version
                and device.platform_version == wanted.platform_version
                and stamp is not None
                and stamp[1] == wanted.library_size
            )

        found = [device for device in self.devices if same(device)]
        found.sort(key=lambda d: (d.library != wanted.library, d.index != wanted.index))
        exact = [d for d in found if (d.library, d.index) == (wanted.library, wanted.index)]
        # Unlike devices can have one name, and then only the exact one will do.
        return found if len({device.kind for device in found}) < 2 else exact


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
