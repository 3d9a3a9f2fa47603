"""The blocking client."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from compiled.api import signatures
from compiled.client import runner
from compiled.client.base import BaseClient
from compiled.client.calls import Steps, artifacts, bundles, caches, database, made, service
from compiled.client.runner import Runner
from compiled.opencl import calls as programs
from compiled.opencl import kernel_cache as kernels
from compiled.tuning import tuner, tuner_files

P = ParamSpec("P")
T = TypeVar("T")


def _method(
    call: Callable[Concatenate[BaseClient, P], Steps[T]],
) -> Callable[Concatenate[Client, P], T]:
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.run(call(self, *args, **kwargs))

    return signatures.describe(method, call, method=True)


class Client(Runner):
    """Talks to the daemon, and connects at the first call. Threads and forks may share one."""

    compile = _method(artifacts.compile_one)
    compile_many = _method(artifacts.compile_many)
    compile_routine = _method(artifacts.compile_routine)
    get_or_build = _method(programs.get_or_build)
    get_or_build_many = _method(programs.get_or_build_many)
    get_routine = _method(programs.get_routine)
    get_or_make = _method(made.get_or_make)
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
    import_parameters = _method(tuner_files.import_parameters)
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
    zero_stats = _method(service.zero_stats)
    stop = _method(service.stop)


signatures.name_methods(Client)


def default() -> Client:
    """Returns the client whose connections the package's functions use."""
    return _like(runner.shared())


@functools.lru_cache(maxsize=1)
def _like(shared: Runner) -> Client:
    return Client._sharing(shared)
