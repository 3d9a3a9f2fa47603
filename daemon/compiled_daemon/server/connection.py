"""One client's connection: frames in, a task for each request, replies out."""

from __future__ import annotations

import asyncio
import functools
import itertools
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from compiled import backend as backends
from compiled import codec
from compiled import messages as m
from compiled.errors import CompiledError, ProtocolError, UnavailableError
from compiled.records import File
from compiled.transport import sockets
from compiled.version import __version__
from compiled_daemon.caller import Caller
from compiled_daemon.handlers import HANDLERS
from compiled_daemon.logs import log

if TYPE_CHECKING:
    from compiled_daemon.server.listener import Server

_HEARTBEAT = bytes(codec.encode(0, m.Heartbeat()))
_GREETING_SIZE = 4096


@functools.cache
def _welcome() -> m.Welcome:
    variables = {name: backends.get(name).variables for name in backends.names()}
    return m.Welcome(m.PROTOCOL_VERSION, __version__, os.getpid(), variables)


class Exchange(Caller):
    """One open request."""

    task: asyncio.Task[None]

    def __init__(self, connection: Connection, request_id: int, request: m.Request) -> None:
        self.pid, self.uid, _ = connection.peer
        self.request = request
        self.questions: dict[int, asyncio.Future[m.Files]] = {}
        self._connection = connection
        self._id = request_id
        self._serials = itertools.count(1)

    async def read(
        self, paths: Sequence[bytes], piece: tuple[int, int] | None = None
    ) -> Sequence[File | None]:
        serial = next(self._serials)
        answer: asyncio.Future[m.Files] = asyncio.get_running_loop().create_future()
        self.questions[serial] = answer
        await self.tell(m.NeedFiles(serial, tuple(paths), piece))
        files = (await answer).files
        if len(files) != len(paths):
            raise ProtocolError(f"asked for {len(paths)} files, but got {len(files)}")
        return files

    async def tell(self, news: m.Message) -> None:
        # Waiting first, so that a client that never reads has no replies piled up for it.
        while not self._connection.writable.is_set():
            await self._connection.writable.wait()
        self._connection.send(self._id, news)


class Connection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self.open: dict[int, Exchange] = {}
        self.writable = asyncio.Event()
        self.writable.set()
        self._server = server
        self._decoder = codec.Decoder(m.TO_DAEMON, _GREETING_SIZE)
        self._greeted = False

    @property
    def busy(self) -> bool:
        return any(not isinstance(each.request, m.Stop) for each in self.open.values())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self.peer = sockets.peer(transport.get_extra_info("socket"))
        self._server.connections.add(self)
        self._server.last_active = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        for exchange in self.open.values():
            exchange.task.cancel()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def send(self, request_id: int, message: m.Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(codec.encode(request_id, message))

    def beat(self) -> None:
        if self.open and self.writable.is_set() and not self._transport.is_closing():
            self._transport.write(_HEARTBEAT)

    def close(self, error: CompiledError | None = None) -> None:
        if error:
            self.send(0, m.Failure.of(error))
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._decoder.feed(data)
        try:
            while not self._transport.is_closing() and (frame := self._decoder.next()):
                self._receive(*frame)
        except ProtocolError as error:
            self.close(error)

    def _receive(self, request_id: int, message: m.Message | ProtocolError) -> None:
        exchange = self.open.get(request_id)
        if not self._greeted:
            self._greet(message)
        elif isinstance(message, m.Files):
            question = exchange.questions.pop(message.serial, None) if exchange else None
            if question and not question.done():
                question.set_result(message)
        elif isinstance(message, m.Cancel):
            if exchange:
                exchange.task.cancel()
                self._finish(request_id, exchange)
        elif exchange or request_id == 0:
            why = message if isinstance(message, ProtocolError) else "it is in use"
            raise ProtocolError(f"a message with the id {request_id} is wrong: {why}")
        elif not isinstance(message, m.Request):
            error = message if isinstance(message, ProtocolError) else None
            self.send(request_id, m.Failure.of(error or ProtocolError("hello comes only once")))
        elif self._server.draining and not isinstance(message, m.Stop | m.GetStats):
            stopping = UnavailableError("the daemon is stopping", reason="stopping")
            self.send(request_id, m.Failure.of(stopping))
        else:
            exchange = self.open[request_id] = Exchange(self, request_id, message)
            exchange.task = asyncio.create_task(self._answer(request_id, exchange))
            self._server.request_opened()

    def _greet(self, message: m.Message | ProtocolError) -> None:
        if isinstance(message, ProtocolError):
            raise message
        if not isinstance(message, m.Hello):
            raise ProtocolError("the first message must be hello")
        if message.version != m.PROTOCOL_VERSION:
            raise ProtocolError(
                f"the client speaks protocol {message.version}, and this daemon "
                f"({__version__}) protocol {m.PROTOCOL_VERSION}; restart it with `compiled stop`",
                reason="version",
            )
        self._greeted = True
        self._decoder.max_frame = self._server.core.config.limits.frame_size
        self.send(0, _welcome())

    async def _answer(self, request_id: int, exchange: Exchange) -> None:
        request = exchange.request
        try:
            try:
                reply = await HANDLERS[type(request)](self._server.core, exchange, request)
            except CompiledError as error:
                reply = m.Failure.of(error)
            except Exception as error:
                log.exception("a %s request failed", type(request).__name__)
                reply = m.Failure.of(CompiledError(f"the daemon failed: {error!r}"))
            await exchange.tell(reply)
        finally:
            self._finish(request_id, exchange)

    def _finish(self, request_id: int, exchange: Exchange) -> None:
        if self.open.get(request_id) is exchange:
            del self.open[request_id]
        self._server.last_active = time.monotonic()
