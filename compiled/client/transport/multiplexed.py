"""One asyncio connection that carries all of a client's concurrent calls."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Sequence
from typing import Any

from compiled.client.transport.endpoint import SILENCE_SECONDS, Endpoint
from compiled.client.transport.session import AnyRequest, Call, OnProgress, Session, Tries, failure
from compiled.errors import CompiledError, UnavailableError

_LOST = UnavailableError("the daemon closed the connection")
_TICKS = 6


class _Connection:
    def __init__(self, sock: socket.socket, endpoint: Endpoint) -> None:
        self.closed = False
        self._socket = sock
        self._endpoint = endpoint
        self.session = Session()
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock, self._read)
        self._silent_ticks = 0
        self._timer: asyncio.TimerHandle | None = None

    async def call(self, request: AnyRequest, on_progress: OnProgress | None) -> Any:
        """Returns the reply, or else the error with which the connection was closed."""
        future: asyncio.Future[Any] = self._loop.create_future()

        def on_reply(reply: object) -> None:
            if not future.done():
                future.set_result(reply)

        def tell(news: object) -> None:
            try:
                if on_progress and not future.done():
                    on_progress(news)
            except Exception as error:  # It is this call's, and no trouble of the connection.
                future.set_exception(error)

        request_id = self.session.start(Call(request, on_reply, tell))
        if self._timer is None:
            self._silent_ticks = 0
            self._tick()
        self._write()
        try:
            return await future
        except BaseException:
            if not self.closed:
                self.session.cancel(request_id)
                self._write()
            raise

    def _write(self) -> None:
        outgoing = self.session.outgoing
        try:
            del outgoing[: self._socket.send(outgoing, socket.MSG_NOSIGNAL) if outgoing else 0]
        except BlockingIOError:
            pass
        except OSError:
            outgoing.clear()  # the reader finds out why
        if outgoing:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        self._silent_ticks = 0
        try:
            data = self._socket.recv(1 << 18)
            self.session.receive(data)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        except CompiledError as error:
            self.close(UnavailableError(error.message, reason=error.reason))
            return
        if not data:
            self.close(_LOST)
        elif self.session.outgoing:
            self._write()

    def _tick(self) -> None:
        # Ticks, not the clock: time for which the application blocked its loop is not silence.
        self._timer = None
        if self._silent_ticks >= _TICKS and self.session.busy:
            self.close(self._endpoint.silent())
        elif self.session.busy:
            self._silent_ticks += 1
            self._timer = self._loop.call_later(SILENCE_SECONDS / _TICKS, self._tick)

    def close(self, why: CompiledError) -> None:
        if self.closed:
            return
        self.closed = True
        # A fork shares its parent's epoll set, and must leave it alone.
        if self._pid == os.getpid() and not self._loop.is_closed():
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            for call in self.session.abandon():
                call.on_reply(why)
        self._socket.close()


class Multiplexer:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        # Per process and loop, since neither a socket nor a task can serve two.
        self._links: dict[tuple[int, object], asyncio.Task[_Connection | CompiledError]] = {}

    async def ask(
        self, requests: Sequence[AnyRequest], may_start: bool, on_progress: OnProgress | None
    ) -> list[Any]:
        """One reply for each request: a Failure if the daemon gave none."""
        if len(requests) == 1:
            return [await self._call(requests[0], may_start, on_progress)]
        return await asyncio.gather(*(self._call(r, may_start, on_progress) for r in requests))

    async def _call(
        self, request: AnyRequest, may_start: bool, on_progress: OnProgress | None
    ) -> Any:
        tries = Tries()
        while True:
            link = await self._link(may_start)
            if isinstance(link, CompiledError):
                return failure(request, link)
            reply = _LOST if link.closed else await link.call(request, on_progress)
            if reply is not _LOST or not tries.left_after(link.session):
                break
        return failure(request, reply) if isinstance(reply, CompiledError) else reply

    async def _link(self, may_start: bool) -> _Connection | CompiledError:
        key = os.getpid(), asyncio.get_running_loop()
        task = self._links.get(key)
        if task and not task.done():
            link = await asyncio.shield(task)
            if isinstance(link, _Connection) or link.reason != "no-daemon" or not may_start:
                return link
            task = self._links[key]
        if task is None or (task.done() and not _usable(task)):
            task = self._links[key] = asyncio.create_task(self._connect(may_start))
        return await asyncio.shield(task)

    async def _connect(self, may_start: bool) -> _Connection | CompiledError:
        try:
            sock = await asyncio.to_thread(self._endpoint.connect, may_start)
        except UnavailableError as error:
            return error
        return _Connection(sock, self._endpoint)

    def close(self) -> None:
        closed = CompiledError("the client was closed")
        for task in self._links.values():
            if not task.done():
                task.cancel()
            elif link := _usable(task):
                link.close(closed)
        self._links.clear()


def _usable(task: asyncio.Task[_Connection | CompiledError]) -> _Connection | None:
    link = None if task.cancelled() else task.result()
    return link if isinstance(link, _Connection) and not link.closed else None
