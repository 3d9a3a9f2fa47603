"""The client's side of one connection, apart from the socket."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from compiled.errors import ProtocolError, RequestError, UnservableError
from compiled.protocol import codec, files
from compiled.protocol import messages as m

OnProgress = Callable[[Any], None]  # takes Progress, or Data during an export
_WINDOW = 256  # open requests in one lane; well under the daemon's limit for a connection
_TOO_OLD = m.Failure.of(
    UnservableError("the daemon is too old for this routine; restart it", reason="version")
)


class Call(NamedTuple):
    request: m.Request
    on_reply: Callable[[m.Reply], None]
    on_progress: OnProgress | None = None


def _lane(request: m.Request) -> int:
    """Claims wait for a holder, and must leave room for all that this holder asks meanwhile."""
    return len(request.within) if isinstance(request, m.Claim) else -1


class Session:
    """Put what arrives into `receive`, and send what gathers in `outgoing`."""

    def __init__(self, version: int = m.PROTOCOL_VERSION) -> None:
        self.outgoing = codec.encode(0, m.Hello(version))
        self._decoder = codec.Decoder(m.TO_CLIENT)
        self._understood: tuple[str, ...] = ()
        self._ids = itertools.count(1)
        self._open: dict[int, Call] = {}
        self._waiting: defaultdict[int, deque[tuple[int, Call]]] = defaultdict(deque)  # by lane
        self._open_in: Counter[int] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def between_frames(self) -> bool:
        return not self._decoder.buffered

    def start(self, call: Call) -> int:
        request_id = next(self._ids)
        self._waiting[lane := _lane(call.request)].append((request_id, call))
        self._fill_window(lane)
        return request_id

    def cancel(self, request_id: int) -> None:
        if request_id in self._open:
            self.outgoing += codec.encode(request_id, m.Cancel())
            self._close(request_id)
        else:
            for lane, waiting in self._waiting.items():
                self._waiting[lane] = deque(each for each in waiting if each[0] != request_id)

    def abandon(self) -> list[Call]:
        """Forget the calls that have no reply, and return them."""
        waiting = itertools.chain.from_iterable(self._waiting.values())
        calls = [*self._open.values(), *(call for _, call in waiting)]
        self._open_in.clear()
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
                self._understood += message.understands if isinstance(message, m.Welcome) else ()
                continue  # the greeting, a heartbeat, or late word of a cancelled request
            if isinstance(message, m.Reply):
                self._close(request_id)
                call.on_reply(message if self._was_understood(call.request) else _TOO_OLD)
            elif isinstance(message, m.NeedFiles):
                self.outgoing += codec.encode(request_id, files.answer(message))
            elif isinstance(message, m.Progress | m.Data) and call.on_progress:
                call.on_progress(message)

    def _was_understood(self, request: m.Request) -> bool:
        """An older daemon ignores these fields, and may build another routine of that name."""
        return "own_routine" in self._understood or not (
            isinstance(request, m.Build)
            and request.source is None
            and (request.own_routine or request.variant is not None)
        )

    def _close(self, request_id: int) -> None:
        lane = _lane(self._open.pop(request_id).request)
        self._open_in[lane] -= 1
        self._fill_window(lane)

    def _fill_window(self, lane: int) -> None:
        while self._waiting[lane] and self._open_in[lane] < _WINDOW:
            request_id, call = self._waiting[lane].popleft()
            try:
                self.outgoing += codec.encode(request_id, call.request)
            except UnicodeEncodeError as error:
                call.on_reply(m.Failure.of(RequestError(f"{error.object!r} is not valid UTF-8")))
            except OverflowError:
                call.on_reply(m.Failure.of(RequestError("a number does not fit in 64 bits")))
            else:
                self._open[request_id] = call
                self._open_in[lane] += 1
