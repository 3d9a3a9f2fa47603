"""Runs on a Dask worker: builds in a pool of confined processes, as a daemon does."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec

from compiled import backend as backends
from compiled import messages as m
from compiled.config import Config, Limits
from compiled.errors import CompiledError, CompileError, UnservableError
from compiled.units import Seconds, Size
from compiled.version import __version__
from compiled_daemon.caller import DAEMON
from compiled_daemon.counters import Counters
from compiled_daemon.farm import budget
from compiled_daemon.farm.pool import Pool
from compiled_daemon.fleet.errands import Errand, Wanted
from compiled_daemon.folders import Folders
from compiled_daemon.keys.inventory import Inventory
from compiled_daemon.keys.probes import Probes
from compiled_daemon.keys.view import Target

T = TypeVar("T")
_lock = threading.Lock()
_running: set[str] = set()


class _Node:
    def __init__(self) -> None:
        folders = Folders(service=False)
        atexit.register(folders.close)
        self._pool = Pool(Config(), budget.cpus(), folders, Counters())
        self._inventory = Inventory(self._pool, Probes(folders.host))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="compiled", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def find(self, wanted: Wanted) -> Target:
        if wanted.product == __version__:
            backend = backends.get(wanted.backend)
            arch = wanted.architecture if backend.by_architecture else None
            view = await self._inventory.view(backend, self._pool.environment, DAEMON)
            for device in [view.pick(arch=arch)] if arch else view.devices:
                target = await self._inventory.steered(view, device, wanted.steering, DAEMON)
                if target and target.compiler == wanted.compiler:
                    return target
        raise UnservableError("this worker has another compiler", reason="other-driver")

    async def build(self, errand: Errand) -> m.Message:
        try:
            target = await self.find(errand.wanted)
            limits = Limits(Seconds(errand.build_time), Size(errand.build_memory))
            message = msgspec.structs.replace(errand.build, device=target.device)
            profile = target.profile._replace(guest=errand.guest)
            try:
                answer = await self._pool.call(profile, message, limits)
            except CompileError as error:
                answer = m.Failure.of(error)
            if self._pool.disk_full() or not target.view.current():
                raise UnservableError("this worker's disk is full, or its driver changed")
        except CompiledError as error:
            return m.Failure.of(UnservableError(error.message))
        return answer


@functools.cache
def _made() -> _Node:
    return _Node()


def _node() -> _Node:
    with _lock:
        return _made()


async def has(wanted: bytes) -> bool:
    with contextlib.suppress(CompiledError):
        node = await asyncio.to_thread(_node)
        await asyncio.wrap_future(
            node.start(node.find(msgspec.msgpack.decode(wanted, type=Wanted)))
        )
        return True
    return False


def build(name: str, errand: bytes) -> bytes:
    _running.add(name)
    try:
        work = _node().build(msgspec.msgpack.decode(errand, type=Errand))
        return msgspec.msgpack.encode(_node().start(work).result())
    finally:
        _running.discard(name)


def is_running(name: str) -> bool:
    return name in _running
