"""The way to a store: every call is bounded, and an outage is noticed once."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from compiled.config.fleet import Remote
from compiled.errors import UnavailableError
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.logs import log
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.store.remote.interface import RefusedError, Store

T = TypeVar("T")
Operation = Callable[[Store], Coroutine[Any, Any, T]]

_RETRY_SECONDS = 1.0, 30.0  # at first, and at most when outages follow each other


class Link:
    def __init__(
        self, store: Store, config: Remote, counters: Counters, on_return: Callable[[], None]
    ) -> None:
        self._on_return = on_return
        self.name = store.name
        self.problem = ""
        self.pause_between_looks = store.pause_between_looks
        self.finish_changes = store.finish_changes
        self._store = store
        self._pause, self._back = 0.0, -math.inf
        self._config = config
        self._counters = counters
        self._tasks = Tasks()
        self._durations: deque[float] = deque(maxlen=32)  # of the latest calls

    @property
    def round_trip(self) -> float:
        """In seconds. It is 0 during an outage, when every call fails at once."""
        return 0 if self.problem else min(self._durations, default=0)

    async def call(self, operation: Operation[T], patience: float = 1) -> T:
        """Runs `operation` on the store for at most `patience` times the timeout.

        Raises UnavailableError if it fails, and during an outage at once.
        """
        if self.problem:
            raise UnavailableError(f"{self.name}: {self.problem}")
        try:
            return await self._send(operation, patience)
        except RefusedError as error:
            raise RefusedError(f"{self.name} refuses: {self._describe(error)}") from None
        except Exception as error:
            if not self.problem:
                self.problem = self._describe(error)
                self._counters.add("remote_errors")
                log.warning("%s: %s; building locally until it is back", self.name, self.problem)
                self._tasks.start(self._reconnect())
            raise UnavailableError(f"{self.name}: {self.problem}") from None

    async def _send(self, operation: Operation[T], patience: float = 1) -> T:
        # A task of its own, since to cancel a call can take as long as closing its connection.
        task = asyncio.create_task(operation(self._store))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._config.timeout * patience):
                result = await asyncio.shield(task)
            self._durations.append(time.monotonic() - began)
            return result
        finally:
            task.cancel()

    async def _reconnect(self) -> None:
        least, most = _RETRY_SECONDS
        self._pause = min(2 * self._pause, most) if time.monotonic() - self._back < most else least
        while True:
            await asyncio.sleep(self._pause)
            with contextlib.suppress(Exception):
                with contextlib.suppress(RefusedError):
                    await self._send(lambda store: store.ping())
                break
        self.problem, self._back = "", time.monotonic()
        log.info("%s is back", self.name)
        self._on_return()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer within {self._config.timeout:g} s"
        return self._store.describe(error)

    async def close(self) -> None:
        await self._tasks.cancel()
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._store.close(), self._config.timeout)
