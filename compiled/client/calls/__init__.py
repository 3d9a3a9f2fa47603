"""What the clients can do, each written once as a generator of steps.

A call yields `Ask` to talk to the daemon and `Work` for anything slow in this process. `Client`
carries the steps out by blocking, and `AsyncClient` by awaiting.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from compiled import compilers
from compiled.base import settings
from compiled.client.artifact import GivenDevice
from compiled.client.transport.session import OnProgress
from compiled.errors import ProtocolError
from compiled.protocol import messages as m
from compiled.protocol.records import DeviceRef

T = TypeVar("T")
R = TypeVar("R", bound=m.Reply)
_last_environment: tuple[object, tuple[bytes, ...]] = None, ()


class Ask(NamedTuple):
    """Send the requests together. The result is a list of replies, in their order."""

    requests: Sequence[m.Request]
    may_start: bool = True
    on_progress: OnProgress | None = None


class Work(NamedTuple):
    """The result is what `function` returns."""

    function: Callable[[], Any]


Steps: TypeAlias = Generator[Ask | Work, Any, T]


def ask(
    request: m.Request, kind: type[R], may_start: bool = True, on_progress: OnProgress | None = None
) -> Steps[R]:
    (reply,) = yield Ask((request,), may_start, on_progress)
    return expect(reply, kind)


def expect(reply: m.Reply, kind: type[R]) -> R:
    if isinstance(reply, m.Failure):
        raise reply.error()
    if not isinstance(reply, kind):
        raise ProtocolError(f"expected {kind.__name__}, but the daemon sent {type(reply).__name__}")
    return reply


def work(function: Callable[[], T]) -> Steps[T]:
    result: T = yield Work(function)
    return result


def environment() -> tuple[bytes, ...]:
    global _last_environment
    now = getattr(os.environb, "_data", os.environb)  # comparing the plain dict is far quicker
    seen, chosen = _last_environment
    if now != seen:
        seen, chosen = _last_environment = dict(now), settings.variables(compilers.all_variables())
    return chosen


def device_choice(device: GivenDevice) -> DeviceRef | str | None:
    if device is None or isinstance(device, str | int):
        return None if device is None else str(device)
    from compiled.compilers.opencl import identity

    return identity.reference(device)
