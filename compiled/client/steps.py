"""The steps of a call.

A call is a generator that yields `Ask` to talk to the daemon, and `Work` for anything slow in this
process. `Client` carries the steps out by blocking, and `AsyncClient` by awaiting.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from compiled.client.transport.session import AnyRequest, OnProgress

T = TypeVar("T")


class Ask:
    """Send the requests together. The result is a list of replies, in their order and form."""

    def __init__(
        self,
        requests: Sequence[AnyRequest],
        may_start: bool = True,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.requests = requests
        self.may_start = may_start
        self.on_progress = on_progress

    def requests_for(self, config: Path | None) -> Sequence[AnyRequest]:
        """Returns the requests, with the routines that they name in a client's own config."""
        if config is None:
            return self.requests
        from compiled.client import own_routines

        return [own_routines.attached(config, each) for each in self.requests]


class Work:
    """The result is what `function` returns."""

    def __init__(self, function: Callable[[], Any], may_await: bool = False) -> None:
        self.function = function
        self.may_await = may_await  # An asyncio client awaits a result that is awaitable.


Steps: TypeAlias = Generator[Ask | Work, Any, T]


def work(function: Callable[[], T]) -> Steps[T]:
    result: T = yield Work(function)
    return result
