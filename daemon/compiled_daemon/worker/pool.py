"""Hands work to executor threads, each with a worker, and keeps workers between builds."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from compiled import compilers
from compiled.base import settings
from compiled.config import Limits
from compiled.errors import CompilerCrashError, ProtocolError, UnservableError
from compiled.protocol import messages as m
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.folders import Folders
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.model.target import Profile
from compiled_daemon.worker.environment import search_path
from compiled_daemon.worker.messages import Ping
from compiled_daemon.worker.observer import Ask
from compiled_daemon.worker.process import ProcessWorker, ThreadWorker, Worker

# After these, another worker may do better.
_WORKERS_OWN = ("worker-stalled", "worker-lost")


class _Spare(NamedTuple):
    profile: Profile
    worker: Worker
    started: Future[m.Message]

    def is_ready(self) -> bool:
        return self.started.done() and not self.started.exception()


class WorkerPool:
    def __init__(self, config: LiveConfig, folders: Folders, counters: Counters) -> None:
        self._config = config
        self.environment = settings.variables(compilers.all_variables())
        self._own = dict(os.environb)  # a driver on a thread changes the real one
        self._folders = folders
        self._scratch = folders.scratch
        self._counters = counters
        # A worker dies with the thread that spawned it, and these threads never exit.
        self._threads = ThreadPoolExecutor(4096, "executor")
        self._busy: set[Worker] = set()
        self._idle: dict[Worker, tuple[Profile, asyncio.TimerHandle]] = {}
        self._spare: _Spare | None = None
        self._closed = False
        self._lends_libraries = False
        config.follow(self.retire_idle)

    def __len__(self) -> int:
        return len(self._busy) + len(self._idle)

    async def call(
        self,
        profile: Profile,
        message: m.Message,
        limits: Limits | None = None,
        ask: Ask | None = None,
    ) -> m.Message:
        """Returns the worker's answer. Raises its error, or says that it crashed or was stopped.

        `ask` answers the questions of an observed build, on an executor thread.
        """
        if ask and self._config.now.isolation == "thread":
            profile = profile._replace(own_process=True)
        if (spare := self._spare) and spare.profile == profile and not spare.started.done():
            # A new worker would be ready no sooner.
            await asyncio.wrap_future(self._threads.submit(spare.started.exception))
        lend = self._lends_libraries
        try:
            answer = await self._attempt(profile, self._take(profile), message, limits, ask)
        except (CompilerCrashError, UnservableError) as error:
            # An earlier build, or a signal from outside, may be to blame. A new worker tells.
            if isinstance(error, CompilerCrashError):
                self._counters.add("crashes")
            elif error.reason == "worker-start" and not lend and b"LD_LIBRARY_PATH" in self._own:
                lend = True  # The interpreter, or a package, may need the daemon's libraries.
            elif error.reason not in _WORKERS_OWN:
                raise
            log.warning("%s; trying again in a new worker", error.message)
            worker = self._new(profile, lend_libraries=lend)
            answer = await self._attempt(profile, worker, message, limits, ask)
            self._lends_libraries |= lend
        if isinstance(answer, m.Failure):
            raise answer.error()
        return answer

    async def call_once(self, profile: Profile, message: m.Message) -> m.Message:
        """In a worker that has done nothing else, and will do nothing else."""
        worker = self._new(profile, disposable=True)
        try:
            return await self._attempt(profile, worker, message)
        finally:
            if worker in self._idle:
                self._retire(worker)

    def finds_program(self, name: bytes) -> bool:
        """Whether it is on a worker's PATH. This blocks."""
        return bool(shutil.which(name, path=os.fsdecode(search_path(self._own))))

    def has_idle(self, profile: Profile) -> bool:
        return any(its == profile for its, _ in self._idle.values())

    async def _attempt(
        self,
        profile: Profile,
        worker: Worker,
        message: m.Message,
        limits: Limits | None = None,
        ask: Ask | None = None,
    ) -> m.Message:
        loop, limits = asyncio.get_running_loop(), limits or self._config.now.limits
        self._busy.add(worker)
        call = self._threads.submit(worker.call, message, limits, ask)
        try:
            answer = await asyncio.wrap_future(call)
        except BaseException as error:
            worker.kill()
            self._threads.submit(_close_after, call, worker)
            if isinstance(error, OSError | ProtocolError):
                raise UnservableError(f"a worker was lost: {error}", reason="worker-lost") from None
            raise
        finally:
            self._busy.discard(worker)
        unwell = isinstance(answer, m.Failure) and answer.reason.endswith("-error")
        self._idle[worker] = profile, loop.call_later(limits.worker_idle, self._rest, worker)
        # A guest's code may have run in it, and must have no hand in a later binary.
        tainted = profile.guest is not None and getattr(message, "may_load", True)
        if unwell or tainted or worker.worn_out(limits):
            self._retire(worker)
        while self._idle and len(self) > 2 * self._config.budget:
            self._retire(next(iter(self._idle)))
        return answer

    def _take(self, profile: Profile) -> Worker:
        # The latest first, so that those not needed reach their idle time.
        for worker, (its, timer) in reversed(self._idle.items()):
            if its == profile:
                timer.cancel()
                del self._idle[worker]
                return worker
        if (spare := self._spare) and spare.profile == profile and spare.is_ready():
            self._spare = None
            return spare.worker
        return self._new(profile)

    def _rest(self, worker: Worker) -> None:
        """The last idle worker makes way for a spare one."""
        profile = self._idle[worker][0]._replace(background=False)
        self._retire(worker)
        if isinstance(worker, ProcessWorker) and not len(self):
            self.start_spare(profile)

    def start_spare(self, profile: Profile) -> None:
        """It does its imports, which are most of a start, and loads no driver, which holds GPU
        memory."""
        if self._config.now.spare_worker:
            self._drop_spare()
            spare = self._new(profile, disposable=True)
            started = self._threads.submit(spare.call, Ping(), self._config.now.limits, None)
            self._spare = _Spare(profile, spare, started)

    def _drop_spare(self) -> None:
        if spare := self._spare:
            self._spare = None
            spare.worker.kill()
            self._threads.submit(_close_after, spare.started, spare.worker)

    def _new(
        self, profile: Profile, *, disposable: bool = False, lend_libraries: bool = False
    ) -> Worker:
        if self._closed:
            raise UnservableError("the daemon is stopping", reason="stopping")
        # The daemon has one environment, and cannot load a driver a second time.
        backend = compilers.get(profile.backend)
        own = backend.relevant(self.environment)
        same = (profile.environment, profile.generation, profile.guest) == (own, 0, None)
        if (
            self._config.now.isolation == "thread"
            and same
            and backend.shares_process
            and not (disposable or profile.own_process)
        ):
            return ThreadWorker(profile, self._scratch)
        self._counters.add("workers_started")
        return ProcessWorker(
            profile,
            self._folders,
            self._own,
            self._hidden(),
            lend_libraries=lend_libraries or self._lends_libraries,
        )

    def _hidden(self) -> list[Path]:
        """What a confined worker must not read, even if it lies among the software."""
        if not self._config.now.confine:
            return []
        credentials = os.environ.get("CREDENTIALS_DIRECTORY")
        private = self._folders.cache, self._folders.state, self._config.now.path, credentials
        remote, dask = self._config.now.remote, self._config.now.dask
        secrets = remote.secret_file, remote.password_file, remote.key_file, dask.key_file
        lower = *self._config.now.cache.read_only, *settings.read_only_dirs()
        return [Path(each) for each in (*private, *secrets, *lower) if each]

    def _retire(self, worker: Worker) -> None:
        self._idle.pop(worker)[1].cancel()
        self._threads.submit(worker.close)

    def retire_idle(self) -> None:
        self._drop_spare()
        for worker in list(self._idle):
            self._retire(worker)

    def close(self) -> None:
        self._closed = True
        self.retire_idle()
        for worker in self._busy:
            worker.kill()


def _close_after(call: Future[m.Message], worker: Worker) -> None:
    with contextlib.suppress(Exception):
        call.result()
    worker.close()
