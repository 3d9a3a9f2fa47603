"""Blocking connections: one for each thread that is in a call, and none shared with a fork."""

from __future__ import annotations

import functools
import mmap
import os
import select
import socket
import weakref
from collections.abc import Sequence
from typing import Any

from compiled.base.sockets import OwnSocket
from compiled.client.transport.endpoint import SILENCE_SECONDS, Endpoint
from compiled.client.transport.session import AnyRequest, Call, OnProgress, Session, Tries, failure
from compiled.errors import CompiledError, UnavailableError
from compiled.protocol import frames

_RECEIVE = 1 << 20
_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()


def _close_inherited() -> None:
    for connection in list(_connections):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)


# The built-in errors would not do, since a caller's signal handler or callback may raise those.
class _SilenceError(Exception):
    pass


class _LostError(Exception):
    pass


class _Connection:
    def __init__(self, sock: OwnSocket, version: int) -> None:
        self.session = Session(version)
        self._socket = sock
        # Used again and again, since fresh memory costs more in page faults than a hit takes.
        self._inbox = memoryview(mmap.mmap(-1, _RECEIVE, mmap.MAP_PRIVATE))
        self._poller = select.poll()
        self._events = select.POLLIN
        self._poller.register(sock, self._events)
        self.close = weakref.finalize(self, sock.close)
        _connections.add(self)

    def is_usable(self) -> bool:
        return self.close.alive and self._socket.is_ours()

    def run(self) -> None:
        """Exchange bytes until every call has its reply."""
        session, sock, held = self.session, self._socket, 0
        while session.busy:
            if session.outgoing:
                try:
                    del session.outgoing[: sock.send(session.outgoing, socket.MSG_NOSIGNAL)]
                except BlockingIOError:
                    pass
                except ConnectionError:
                    session.outgoing.clear()  # its last words may say why it hung up
            events = select.POLLIN | (select.POLLOUT if session.outgoing else 0)
            if events != self._events:
                self._poller.modify(sock, events)
                self._events = events
            ready = self._poller.poll(SILENCE_SECONDS * 1000)
            if not ready:
                raise _SilenceError
            if ready[0][1] != select.POLLOUT:
                try:
                    count = sock.recv_into(self._inbox[held:])
                except ConnectionError:
                    count = 0
                if not count:
                    raise _LostError
                held += count
                data = self._inbox[:held]
                if held == _RECEIVE or not (session.between_frames and frames.is_cut_short(data)):
                    held = 0
                    session.receive(data)


class ConnectionPool:
    def __init__(self, endpoint: Endpoint, version: int = frames.PROTOCOL_VERSION) -> None:
        self._version = version
        self._endpoint = endpoint
        self._idle: list[_Connection] = []  # pop and append are atomic, so a fork holds no lock

    def ask(
        self, requests: Sequence[AnyRequest], may_start: bool, on_progress: OnProgress | None
    ) -> list[Any]:
        """One reply for each request: a Failure if the daemon gave none."""
        replies: dict[int, Any] = {}
        calls = [
            Call(request, functools.partial(replies.__setitem__, index), on_progress)
            for index, request in enumerate(requests)
        ]
        error: CompiledError = UnavailableError("the daemon closed the connection")
        tries, fresh = Tries(), False
        while True:
            connection = None
            try:
                connection = self._take(may_start, fresh)
                for call in calls:
                    connection.session.start(call)
                connection.run()
            except BaseException as trouble:
                if connection:
                    connection.close()
                    calls = connection.session.abandon()
                if connection and isinstance(trouble, _LostError):
                    if fresh := tries.left_after(connection.session):
                        continue
                elif isinstance(trouble, _SilenceError):
                    error = self._endpoint.silent()
                elif isinstance(trouble, CompiledError):
                    error = UnavailableError(trouble.message, reason=trouble.reason)
                else:
                    raise
            else:
                self._idle.append(connection)
            break
        return [replies.get(index) or failure(each, error) for index, each in enumerate(requests)]

    def _take(self, may_start: bool, fresh: bool) -> _Connection:
        if fresh:
            self.close()
        while connection := self._pop():
            if connection.is_usable():
                return connection
        return _Connection(self._endpoint.connect(may_start), self._version)

    def _pop(self) -> _Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def close(self) -> None:
        while connection := self._pop():
            connection.close()
