"""The blocking client."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from compiled.calls import (
    Ask,
    Steps,
    artifacts,
    bundles,
    caches,
    database,
    kernels,
    programs,
    service,
    tuner,
)
from compiled.calls.artifacts import Policy
from compiled.transport.blocking import Pool
from compiled.transport.endpoint import Endpoint

P = ParamSpec("P")
T = TypeVar("T")


class BaseClient:
    """`socket` and `autostart` default to what the environment says. `config` is for a daemon that
    this client starts. With `fallback=False`, what the daemon cannot serve is an error."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        autostart: bool | None = None,
        fallback: bool = True,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        self.endpoint = Endpoint(_absolute(socket), autostart, _absolute(config))
        self.policy = Policy(fallback, self.endpoint)


def _absolute(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(os.path.abspath(path))


def _method(
    call: Callable[Concatenate[Policy, P], Steps[T]],
) -> Callable[Concatenate[Client, P], T]:
    @functools.wraps(call)
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.run(call(self.policy, *args, **kwargs))

    return method


class Client(BaseClient):
    """Talks to the daemon, and connects at the first call. Threads and forks may share one."""

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool(self.endpoint)

    def run(self, steps: Steps[T]) -> T:
        """Carry out a call from `compiled.calls`."""
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            try:
                step = resume(value)
            except StopIteration as end:
                result: T = end.value
                return result
            try:
                value = self._pool.ask(*step) if isinstance(step, Ask) else step.function()
                resume = steps.send
            except Exception as error:
                resume, value = steps.throw, error

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    compile = _method(artifacts.compile_one)
    compile_many = _method(artifacts.compile_many)
    compile_routine = _method(artifacts.compile_routine)
    get_or_build = _method(programs.get_or_build)
    get_or_build_many = _method(programs.get_or_build_many)
    get_routine = _method(programs.get_routine)
    has = _method(caches.has)
    get = _method(caches.get)
    entries = _method(caches.entries)
    remove = _method(caches.remove)
    clear = _method(caches.clear)
    close_context = _method(caches.close_context)
    prewarm = _method(service.prewarm)
    prewarm_recorded = _method(service.prewarm_recorded)
    prewarm_clblast = _method(service.prewarm_clblast)
    why = _method(service.why)
    get_parameters = _method(database.get_parameters)
    override_parameters = _method(database.override_parameters)
    reset_parameters = _method(database.reset_parameters)
    import_parameters = _method(database.import_parameters)
    list_parameters = _method(database.list_parameters)
    record_runtime = _method(database.record_runtime)
    best_options = _method(database.best_options)
    top_options = _method(database.top_options)
    prune_options = _method(database.prune_options)
    pin = _method(database.pin)
    unpin = _method(database.unpin)
    pins = _method(database.pins)
    publish_tuning = _method(database.publish_tuning)
    pull_tuning = _method(database.pull_tuning)
    tune = _method(tuner.tune)
    kernel_cache = _method(kernels.kernel_cache)
    add_kernel = _method(kernels.add_kernel)
    export_bundle = _method(bundles.export_bundle)
    import_bundle = _method(bundles.import_bundle)
    devices = _method(service.devices)
    stats = _method(service.stats)
    stop = _method(service.stop)


def default() -> Client:
    """The client behind the package's functions, for the socket that the environment names now."""
    names = "COMPILED_SOCKET", "COMPILED_CACHE_DIR", "XDG_RUNTIME_DIR"
    return _client_for(*map(os.environ.get, names))


@functools.lru_cache(maxsize=1)
def _client_for(*_: str | None) -> Client:
    return Client()


def _function(call: Callable[Concatenate[Policy, P], Steps[T]]) -> Callable[P, T]:
    @functools.wraps(call)
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        client = default()
        return client.run(call(client.policy, *args, **kwargs))

    return function


get_or_build = _function(programs.get_or_build)
get_or_build_many = _function(programs.get_or_build_many)
get_routine = _function(programs.get_routine)
