"""Carries out calls by blocking."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar

from compiled.client.base import BaseClient
from compiled.client.steps import Ask
from compiled.client.transport.blocking import ConnectionPool

T = TypeVar("T")


class Runner(BaseClient):
    """The core of `compiled.Client`: it runs any call, and has a method for none."""

    @functools.cached_property
    def _pool(self) -> ConnectionPool:
        return ConnectionPool(self.endpoint)

    @classmethod
    def _sharing(cls, other: Runner) -> Self:
        twin = cls()
        twin.__dict__ = other.__dict__
        return twin

    def run(self, steps: Generator[Any, Any, T]) -> T:
        """Carry out a call from `compiled.client.calls`, and return its result."""
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            try:
                step = resume(value)
            except StopIteration as end:
                result: T = end.value
                return result
            try:
                if isinstance(step, Ask):
                    requests = step.requests_for(self.endpoint.config)
                    value = self._pool.ask(requests, step.may_start, step.on_progress)
                else:
                    value = step.function()
                resume = steps.send
            except BaseException as error:  # A call may have a lease to give back.
                resume, value = steps.throw, error

    def close(self) -> None:
        """Close the connections. The next call opens a new one."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def shared() -> Runner:
    """Returns the runner behind the package's functions, for the socket that is named now."""
    names = "COMPILED_SOCKET", "COMPILED_CACHE_DIR", "XDG_RUNTIME_DIR"
    return _runner_for(*map(os.environ.get, names))


@functools.lru_cache(maxsize=1)
def _runner_for(*_: str | None) -> Runner:
    return Runner()
