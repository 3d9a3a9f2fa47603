"""Accepts connections, and keeps track of them."""

from __future__ import annotations

import asyncio
import socket
import sys
import time
from collections import defaultdict
from typing import Any

from compiled.config import Limits
from compiled.protocol import messages as m
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.server.address import BACKLOG
from compiled_daemon.server.connection import ClientWatcher, Connection, Handlers, Usage


class Server:
    def __init__(self, config: LiveConfig, handlers: Handlers, watcher: ClientWatcher) -> None:
        self.watcher = watcher
        self.handlers = handlers
        self._config = config
        self.connections: set[Connection] = set()
        self.draining = False
        self.last_active = time.monotonic()
        self._beating = False
        self._quiet_until = 0.0
        self._usage: defaultdict[int, Usage] = defaultdict(Usage)

    @property
    def limits(self) -> Limits:
        return self._config.now.limits

    async def listen(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._log_error)
        # From Python 3.13 on, closing would remove a path that may be systemd's or a successor's.
        keep: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
        self._server = await loop.create_unix_server(
            lambda: Connection(self), sock=sock, backlog=BACKLOG, **keep
        )

    async def move_to(self, sock: socket.socket) -> None:
        """Hangs up on the idle clients of the former socket, some of which wait for that."""
        for connection in [each for each in self.connections if not each.open]:
            connection.close()
        self._server.close()
        await self.listen(sock)

    def _log_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio would log a traceback for each of thousands of clients that it cannot accept."""
        if self.draining and "_start_serving" in context["message"]:
            return  # It tries to accept them again, though the socket has been closed since.
        if not isinstance(error := context.get("exception"), OSError) or "socket" not in context:
            loop.default_exception_handler(context)
        elif time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            log.warning("cannot accept clients for now: %s", error.strerror)

    def admit(self, connection: Connection) -> Usage:
        self.connections.add(connection)
        self.note_activity()
        usage = self._usage[connection.peer.uid]
        usage.add(connections=1)
        return usage

    def dismiss(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._usage[connection.peer.uid].add(connections=-1)

    def note_activity(self) -> None:
        self.last_active = time.monotonic()

    async def drop_stalled(self) -> None:
        while True:
            await asyncio.sleep(min(max(self.limits.stall_time / 4, 0.01), 15))
            for connection in list(self.connections):
                connection.drop_if_stalled()

    def requests(self, *, stops: bool) -> list[asyncio.Task[None]]:
        """The tasks of the open requests: those that ask to stop, or the others."""
        exchanges = (each for link in self.connections for each in link.open.values())
        return [each.task for each in exchanges if isinstance(each.request, m.Stop) == stops]

    def request_opened(self) -> None:
        if not self._beating:
            self._beating = True
            asyncio.get_running_loop().call_later(m.HEARTBEAT_SECONDS, self._beat)

    def _beat(self) -> None:
        self._beating = False
        for connection in self.connections:
            if connection.open:
                connection.beat()
                self.request_opened()

    def stop_listening(self) -> None:
        self.draining = True
        self._server.close()

    def hang_up(self) -> None:
        for connection in list(self.connections):
            connection.close()
