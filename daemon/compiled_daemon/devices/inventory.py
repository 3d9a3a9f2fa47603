"""Which devices exist for an environment, and exactly which compiler build serves each."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence

import msgspec
from cachetools import LRUCache

from compiled import compilers
from compiled.base.text import last_line
from compiled.compilers import selectors
from compiled.compilers.interface import Backend, Environment
from compiled.errors import CompileError, UnservableError
from compiled.protocol import messages as m
from compiled.protocol.records import Device, DeviceRef, LoadedFile
from compiled_daemon.base.blocking import look_up
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.devices.probes import Probed, Probes
from compiled_daemon.devices.same_compiler import (
    Comparisons,
    content_of,
    is_installed_by_owner,
    is_visible,
)
from compiled_daemon.devices.view import View
from compiled_daemon.model.caller import DAEMON, Caller
from compiled_daemon.model.keys import compiler_digest, digest_of, with_kind
from compiled_daemon.model.stamps import stamp_of
from compiled_daemon.model.target import Profile, Target
from compiled_daemon.worker.messages import Probe
from compiled_daemon.worker.pool import WorkerPool

Files = Sequence[LoadedFile]


def _identified(device: Device, number: int) -> Device:
    driver = digest_of(*map(content_of, device.files))
    if compilers.get(device.backend).by_architecture:
        driver = digest_of(driver, device.traits)
    return with_kind(msgspec.structs.replace(device, driver=driver), str(number))


async def _hash_ahead(paths: Sequence[bytes]) -> None:
    """`content_of` remembers. A file that cannot be read matters only if a device needs it."""
    hashes = (asyncio.to_thread(content_of, each) for each in paths)
    await asyncio.gather(*hashes, return_exceptions=True)


def _loadable(backend: Backend, file: LoadedFile, caller: Caller) -> bytes:
    """Returns the path by which a worker may load a caller's compiler, or nothing."""
    if not is_visible(file):
        return b""
    if caller.trusted:
        return file.path
    real = os.path.realpath(file.path)
    return real if backend.is_own_library(real) and is_installed_by_owner(real) else b""


def _other_compiler(file: LoadedFile, caller: Caller) -> UnservableError:
    if file.size < 0:
        why = "was replaced after the caller loaded it"
    elif not caller.trusted:
        why = "is not a shared daemon's to load, since neither root nor its owner installed it"
    elif is_visible(file):
        why = "is not the one that a worker loads"
    else:
        why = "has changed, or lies where the daemon cannot see it, as in a container"
    return UnservableError(f"the compiler {os.fsdecode(file.path)} {why}", reason="other-driver")


class Inventory:
    def __init__(self, pool: WorkerPool, probes: Probes, config: LiveConfig) -> None:
        self.probes = probes
        self._config = config
        self._followers: list[Callable[[View], None]] = []
        self._pool = pool
        self._views: LRUCache[tuple[str, Environment], asyncio.Task[View]] = LRUCache(64)
        self._probing = asyncio.Semaphore(max(2, config.budget))
        self._generation = 0
        self._comparisons = Comparisons()

    def follow(self, on_new_view: Callable[[View], None]) -> None:
        self._followers.append(on_new_view)

    async def view(
        self, backend: Backend, environment: Environment, caller: Caller, loaded: Files = ()
    ) -> View:
        """Returns the devices as this caller sees them, with the compiler that it names.

        `loaded` are the files of the caller's compiler, with its main library first. Those of an
        OpenCL driver are only compared, since its loader finds them; a worker loads the others.
        """
        loaded = loaded or backend.callers_library(environment)
        environment = backend.relevant(environment)
        if not caller.trusted:
            environment = backend.admitted(environment, backend.relevant(self._pool.environment))
        if not (loaded and backend.by_architecture):
            return await self._view(backend, environment, loaded if caller.trusted else ())
        theirs, *others = loaded
        if path := _loadable(backend, theirs, caller):
            apart = (each for each in others if not each.path.startswith(os.path.dirname(path)))
            paths = [path, *filter(None, (_loadable(backend, each, caller) for each in apart))]
            return await self._view(backend, backend.relevant(backend.loading(paths, environment)))
        # The daemon's own compiler may be a copy of it.
        try:
            view = await self._view(backend, environment)
        except UnservableError as error:
            if error.reason != "no-compiler":
                raise
            # The caller has one, so the advice to install it would mislead.
            raise _other_compiler(theirs, caller) from None
        if await self._comparisons.difference((theirs,), view.architectures[0], caller.pid):
            raise _other_compiler(theirs, caller)
        return view

    async def _view(self, backend: Backend, environment: Environment, loaded: Files = ()) -> View:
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
            task = self._views[key] = asyncio.create_task(self._new_view(backend, key[1], loaded))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def target(
        self,
        backend: Backend,
        environment: Environment,
        wanted: DeviceRef | str | None,
        caller: Caller,
        arch: str | None = None,
        loaded: Files = (),
    ) -> Target:
        if isinstance(wanted, DeviceRef) and not arch:
            target = await self._target_like(backend, environment, wanted, caller)
        else:
            chosen = (await self.view(backend, environment, caller, loaded)).choose(wanted, arch)
            assert chosen
            target = chosen
        if not caller.trusted:
            theirs = backend.steering(target.device, backend.relevant(environment))
            for item in set(theirs) - set(target.steering):
                name = os.fsdecode(item.partition(b"=")[0])
                raise UnservableError(f"a shared daemon does not take {name}", reason="environment")
        if unrelated := backend.unrelated(environment):
            steering = tuple(sorted(target.steering + unrelated))
            return target._replace(former_compiler=compiler_digest(target.device, steering))
        return target

    async def _target_like(
        self, backend: Backend, environment: Environment, wanted: DeviceRef, caller: Caller
    ) -> Target:
        """Finds the device of a caller that has loaded a driver, with that very driver."""
        try:
            return await self._matching(backend, environment, wanted, caller)
        except UnservableError:
            # The caller's loader or linker found other files than a worker's would.
            if not (caller.trusted and wanted.library and all(map(is_visible, wanted.compiler))):
                raise
        files = [each.path for each in wanted.compiler] or [wanted.library]
        return await self._matching(backend, backend.loading(files, environment), wanted, caller)

    async def _matching(
        self, backend: Backend, environment: Environment, wanted: DeviceRef, caller: Caller
    ) -> Target:
        view = await self.view(backend, environment, caller, wanted.compiler)
        target = view.choose(wanted)
        if target is None and view.remembered:
            await look_up(lambda: self.probes.forget(backend.name, view.profile.environment))
            self._views.pop((backend.name, view.profile.environment), None)
            target = (await self.view(backend, environment, caller)).choose(wanted)
        if target is None and wanted.library_size < 0 < len(wanted.compiler):
            raise _other_compiler(wanted.compiler[0], caller)
        if target is None:
            text = f"the daemon does not find {wanted.name} with {os.fsdecode(wanted.library)}"
            raise UnservableError(text, reason="other-driver")
        if other := await self._comparisons.difference(wanted.compiler, target.device, caller.pid):
            raise _other_compiler(other, caller)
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
                others, _ = await self.working_views(environment, caller, ["opencl"])
                found = (
                    (v, each) for v in others for each in selectors.matching(v.devices, device)
                )
                return [*(view.target(each) for view, each in found), *named]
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
        """As `working_views`, but it is an error if no back end works and one is broken."""
        views, errors = await self.working_views(environment, caller, names)
        if errors and not views:
            raise next(iter(errors.values()))
        return views

    async def working_views(
        self, environment: Environment, caller: Caller, names: Sequence[str] = ()
    ) -> tuple[list[View], dict[str, UnservableError]]:
        """Looks at the back ends that are named, or that may have devices.

        Returns the views of those that work, and the errors of those that are installed but broken.
        """
        views: dict[str, View] = {}
        errors: dict[str, UnservableError] = {}

        async def look(backend: Backend) -> None:
            try:
                views[backend.name] = await self.view(backend, environment, caller)
            except UnservableError as error:
                if error.reason != "no-compiler":
                    errors[backend.name] = error

        every = list(map(compilers.get, names or compilers.names()))
        await asyncio.gather(*(look(each) for each in every if names or each.has_hardware()))
        return [views[each.name] for each in every if each.name in views], errors

    async def start_workers(self, backend: Backend, environment: Environment) -> None:
        """Ahead of many builds, while their devices and sources are still being found."""
        profile = Profile(backend.name, backend.relevant(environment), generation=self._generation)
        calls = (self._pool.call(profile, Probe(True)) for _ in range(self._config.budget - 1))
        if len(self._pool) < 2:
            await asyncio.gather(*calls, return_exceptions=True)

    def start_spare_worker(self, backend: Backend, environment: Environment) -> None:
        if self._config.now.isolation != "thread":
            relevant = backend.relevant(environment)
            self._pool.start_spare(Profile(backend.name, relevant, generation=self._generation))

    async def refresh(self) -> None:
        """Notice a changed driver without waiting for a request."""
        for (name, environment), task in list(self._views.items()):
            if task.done() and not task.cancelled() and not task.exception():
                with contextlib.suppress(UnservableError):
                    await self.view(compilers.get(name), environment, DAEMON)

    async def _new_view(self, backend: Backend, environment: Environment, loaded: Files) -> View:
        profile = Profile(backend.name, environment, generation=self._generation)
        remembered = await look_up(lambda: self.probes.load(backend.name, environment))
        probed = remembered or await self._probe(backend, profile, loaded)
        if not remembered:
            await look_up(lambda: self.probes.save(backend.name, environment, probed))
        view = View(profile, probed, bool(remembered))
        for follower in self._followers:
            follower(view)
        return view

    async def _probe(self, backend: Backend, profile: Profile, loaded: Files) -> Probed:
        stamps = await asyncio.to_thread(
            lambda: {path: stamp_of(path) for path in backend.watched(profile.environment)}
        )
        # A compiler is large, so the files that are known are hashed while the worker starts.
        known_files = backend.named_libraries(profile.environment)
        known_files += [each.path for each in loaded if each.size > 0 and is_visible(each)]
        hashing = asyncio.create_task(_hash_ahead(list(dict.fromkeys(known_files))))
        try:
            async with self._probing:
                answer = await self._pool.call(profile, Probe())
            await hashing
        except CompileError as error:
            cause = f"{error.message}: {last_line(error.log)}".removesuffix(": ")
            text = f"looking for {backend.name} devices failed: {cause}"
            raise UnservableError(text, reason="driver-error") from None
        assert isinstance(answer, m.Devices)
        every = answer.devices + answer.architectures
        stamps |= {path: stamp_of(path) for d in every for path in (*d.files, *d.watched)}
        known = await asyncio.to_thread(lambda: tuple(map(_identified, every, range(len(every)))))
        count = len(answer.devices)
        return Probed(m.Devices(known[:count], known[count:]), stamps)
