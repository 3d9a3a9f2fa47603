"""Spare workers have done their imports, which are most of a start, and have loaded no compiler."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future

from compiled import compilers
from compiled.compilers.interface import Environment
from compiled.config import Limits
from compiled.errors import CompiledError
from compiled.protocol import messages as m
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.model.target import Profile
from compiled_daemon.worker.messages import Ping
from compiled_daemon.worker.observer import Ask
from compiled_daemon.worker.process import Worker, close_after


def _parted(profile: Profile) -> tuple[Profile, Environment]:
    """Returns what a worker needs at its start, and the variables that it can be told later.

    Those name the library of NVRTC or HIP RTC, which only the first build shows.
    """
    is_late = compilers.get(profile.backend).by_architecture
    late = tuple(each for each in profile.environment if is_late and each.startswith(b"COMPILED_"))
    early = tuple(each for each in profile.environment if each not in late)
    return profile._replace(environment=early), late


class _Spare:
    """It can be taken while it is still starting, since a new worker would be ready no sooner."""

    def __init__(self, profile: Profile, worker: Worker, started: Future[m.Message]) -> None:
        self.profile, self.started = profile, started
        self.late: Environment = ()
        self._worker = worker
        self.worn_out, self.kill = worker.worn_out, worker.kill

    def call(self, message: m.Message, limits: Limits, ask: Ask | None) -> m.Message:
        self.started.result()
        if late := self.late:
            self.late = ()
            self._worker.call(Ping(late), limits, None)
        return self._worker.call(message, limits, ask)

    def close(self) -> None:
        self.kill()
        close_after(self.started, self._worker)


class Spares:
    """Keeps at most one for each back end."""

    def __init__(
        self, new: Callable[[Profile], Worker], threads: Executor, config: LiveConfig
    ) -> None:
        self._new, self._threads, self._config = new, threads, config
        self._spares: dict[str, _Spare] = {}
        self._starting: asyncio.Task[None] | None = None

    def start(self, profiles: Sequence[Profile]) -> None:
        """They start in turn, and only until a build comes, which then needs the CPUs."""
        self._stop_starting()
        self._starting = asyncio.create_task(self._start([_parted(each)[0] for each in profiles]))

    async def _start(self, profiles: Sequence[Profile]) -> None:
        for profile in profiles:
            if not (spare := self._spares.get(profile.backend)) or spare.profile != profile:
                self._drop(profile.backend)
                try:
                    worker = self._new(profile)
                except CompiledError:  # The daemon is stopping.
                    return
                started = self._threads.submit(worker.call, Ping(), self._config.now.limits, None)
                self._spares[profile.backend] = _Spare(profile, worker, started)
                await asyncio.wrap_future(self._threads.submit(started.exception))

    def take(self, profile: Profile) -> Worker | None:
        self._stop_starting()
        early, late = _parted(profile)
        spare = self._spares.get(profile.backend)
        if (
            not spare
            or spare.profile != early
            or (spare.started.done() and spare.started.exception())
        ):
            return None
        spare.late = late
        return self._spares.pop(profile.backend)

    def drop(self) -> None:
        self._stop_starting()
        for backend in list(self._spares):
            self._drop(backend)

    def _drop(self, backend: str) -> None:
        if spare := self._spares.pop(backend, None):
            spare.kill()
            self._threads.submit(spare.close)

    def _stop_starting(self) -> None:
        if self._starting:
            self._starting.cancel()
