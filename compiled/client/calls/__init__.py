"""What the clients can do, each written once as a generator of steps.

A call yields `Ask` to talk to the daemon and `Work` for anything slow in this process. `Client`
carries the steps out by blocking, and `AsyncClient` by awaiting.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from compiled import compilers
from compiled.base import environ, tally
from compiled.client.artifact import GivenDevice
from compiled.client.transport.session import OnProgress
from compiled.errors import CompileError, ProtocolError, RequestError
from compiled.protocol import messages as m
from compiled.protocol.records import DeviceRef

T = TypeVar("T")
R = TypeVar("R", bound=m.Reply)
_PATHS = (
    b"LD_LIBRARY_PATH=",
    b"OCL_ICD_VENDORS=",
    b"OCL_ICD_FILENAMES=",
    b"OPENCL_VENDOR_PATH=",
    b"CUDA_HOME=",
    b"CUDA_PATH=",
    b"ROCM_PATH=",
    b"HIP_PATH=",
)


class Ask(NamedTuple):
    """Send the requests together. The result is a list of replies, in their order."""

    requests: Sequence[m.Request]
    may_start: bool = True
    on_progress: OnProgress | None = None

    def with_own_routines(self, config: Path | None) -> Ask:
        if config is None:
            return self
        from compiled.client import own_routines

        return self._replace(requests=[own_routines.attached(config, r) for r in self.requests])


class Work(NamedTuple):
    """The result is what `function` returns."""

    function: Callable[[], Any]
    may_await: bool = False  # An asyncio client awaits a result that is awaitable.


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


def note_in_tally(reply: m.Reply) -> None:
    """Adds the reply to a build or a claim to the account of `compiled run --summary`."""
    if isinstance(reply, m.Built):
        tally.note("compiles" if reply.origin == "compiled" else "hits", reply.seconds)
    elif isinstance(reply, m.Failure) and reply.code != RequestError.code:
        failed = isinstance(reply.error(), CompileError)
        tally.note("failures" if failed else "passed_through", reply.reason)
    elif isinstance(reply, m.Granted):
        tally.note("compiles")


def work(function: Callable[[], T]) -> Steps[T]:
    result: T = yield Work(function)
    return result


def environment(backend: str | None = None) -> tuple[bytes, ...]:
    """Returns the variables that compilers read, and those that name this process's compilers.

    Only the compiler of `backend` counts, if that is given.
    """
    items = _compiler_variables(backend).now()
    if any(item.startswith(_PATHS) for item in items):
        items = tuple(map(_with_absolute_paths, items))
    for name in [backend] if backend else compilers.names():
        items += compilers.get(name).caller_variables()
    return items


@functools.cache
def _compiler_variables(backend: str | None) -> environ.Selection:
    prefixes = compilers.get(backend).variables if backend else compilers.all_variables()
    return environ.Selection(prefixes)


def _with_absolute_paths(item: bytes) -> bytes:
    """A worker has another working folder."""
    name, _, value = item.partition(b"=")
    if not (value and item.startswith(_PATHS)):
        return item
    paths = value.split(b":")
    # In the other variables, a name that is no file here is for the loader to look up.
    is_search_path = name == b"LD_LIBRARY_PATH"
    with contextlib.suppress(FileNotFoundError):  # The working folder has been removed.
        paths = [
            os.path.abspath(each)
            if not each.startswith((b"/", b"$"))
            and (is_search_path or (each and os.path.exists(each)))
            else each
            for each in paths
        ]
    return name + b"=" + b":".join(paths)


def device_choice(device: GivenDevice) -> DeviceRef | str | None:
    if device is None or isinstance(device, str | int):
        return None if device is None else str(device)
    from compiled.compilers.opencl import identity

    return identity.reference(device)
