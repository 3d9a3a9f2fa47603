"""The client's side of one connection, apart from the socket."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from compiled.errors import ProtocolError, RequestError
from compiled.protocol import codec, files
from compiled.protocol import messages as m

OnProgress = Callable[[Any], None]  # takes Progress, or Data during an export
_WINDOW = 256  # open requests; well under the daemon's limit for a connection


class Call(NamedTuple):
    request: m.Request
    on_reply: Callable[[m.Reply], None]
    on_progress: OnProgress | None = None


class Session:
    """Put what arrives into `receive`, and send what gathers in `outgoing`."""

    def __init__(self, version: int = m.PROTOCOL_VERSION) -> None:
        self.outgoing = codec.encode(0, m.Hello(version))
        self._decoder = codec.Decoder(m.TO_CLIENT)
        self._ids = itertools.count(1)
        self._open: dict[int, Call] = {}
        self._waiting: deque[tuple[int, Call]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def between_frames(self) -> bool:
        return not self._decoder.buffered

    def start(self, call: Call) -> int:
        request_id = next(self._ids)
        self._waiting.append((request_id, call))
        self._fill_window()
        return request_id

    def cancel(self, request_id: int) -> None:
        if self._open.pop(request_id, None):
            self.outgoing += codec.encode(request_id, m.Cancel())
            self._fill_window()
        else:
            self._waiting = deque(each for each in self._waiting if each[0] != request_id)

    def abandon(self) -> list[Call]:
        """Forget the calls that have no reply, and return them."""
        calls = [*self._open.values(), *(call for _, call in self._waiting)]
        self._open.clear()
        self._waiting.clear()
        return calls

    def receive(self, data: bytes | memoryview) -> None:
        """Raises a CompiledError when the connection is of no more use."""
        self._decoder.feed(data)
        while frame := self._decoder.next():
            request_id, message = frame
            if isinstance(message, ProtocolError):
                raise message
            if request_id == 0 and isinstance(message, m.Failure):
                raise message.error()
            call = self._open.get(request_id)
            if call is None:
                continue  # the greeting, a heartbeat, or late word of a cancelled request
            if isinstance(message, m.Reply):
                del self._open[request_id]
                call.on_reply(message)
                self._fill_window()
            elif isinstance(message, m.NeedFiles):
                self.outgoing += codec.encode(request_id, files.answer(message))
            elif isinstance(message, m.Progress | m.Data) and call.on_progress:
                call.on_progress(message)

    def _fill_window(self) -> None:
        while self._waiting and len(self._open) < _WINDOW:
            request_id, call = self._waiting.popleft()
            try:
                self.outgoing += codec.encode(request_id, call.request)
            except UnicodeEncodeError as error:
                call.on_reply(m.Failure.of(RequestError(f"{error.object!r} is not valid UTF-8")))
            except OverflowError:
                call.on_reply(m.Failure.of(RequestError("a number does not fit in 64 bits")))
            else:
                self._open[request_id] = call
