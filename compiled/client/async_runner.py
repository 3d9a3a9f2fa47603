"""Carries out calls by awaiting."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self, TypeVar

from compiled.client.base import BaseClient
from compiled.client.steps import Ask
from compiled.client.transport.multiplexed import Multiplexer

T = TypeVar("T")


class AsyncRunner(BaseClient):
    """The core of `compiled.AsyncClient`: it runs any call, and has a method for none."""

    @functools.cached_property
    def _connection(self) -> Multiplexer:
        return Multiplexer(self.endpoint)

    async def run(self, steps: Generator[Any, Any, T]) -> T:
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
                    value = await self._connection.ask(requests, step.may_start, step.on_progress)
                else:
                    value = await asyncio.to_thread(step.function)
                    if step.may_await and isinstance(value, Awaitable):
                        value = await value
                resume = steps.send
            except GeneratorExit:
                raise
            except BaseException as error:  # A call may have a lease to give back.
                resume, value = steps.throw, error

    async def close(self) -> None:
        """Close the connections. The next call opens a new one."""
        self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
