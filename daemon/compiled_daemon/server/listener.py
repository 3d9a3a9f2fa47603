"""The listening socket, and all connections."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import socket
import stat
import time
from pathlib import Path

from compiled import messages as m
from compiled.errors import UnavailableError
from compiled.transport import autostart, sockets
from compiled_daemon.core import Core
from compiled_daemon.server.connection import Connection

_BACKLOG = 4096


class Address:
    """A socket path that this process alone serves, for as long as it holds the lock beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            autostart.make_socket_folder(path)
            self._lock = autostart.open_beside(path, ".lock")
            self._take_lock()
            self.socket = self._bind()
        except OSError as error:
            raise UnavailableError(f"cannot listen at {path}: {error.strerror or error}") from None

    def _take_lock(self) -> None:
        # A daemon that is exiting lets go in a moment.
        for _ in range(100):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            if sockets.answers(self.path):
                break
            time.sleep(0.02)
        raise self._taken()

    def _taken(self) -> UnavailableError:
        return UnavailableError(f"a daemon already serves {self.path}; `compiled stop` ends it")

    def _bind(self) -> socket.socket:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(self.path.lstat().st_mode):
                raise UnavailableError(f"{self.path} exists and is not a socket")
            if sockets.answers(self.path):
                raise self._taken()
            self.path.unlink()
        sock = socket.socket(socket.AF_UNIX)
        mask = os.umask(0o177)
        try:
            with sockets.address(self.path) as name:
                sock.bind(name)
        finally:
            os.umask(mask)
        sock.listen(_BACKLOG)
        self._inode = self.path.stat().st_ino
        return sock

    def reachable(self) -> bool:
        try:
            return self.path.stat().st_ino == self._inode
        except OSError:
            return False

    def release(self) -> None:
        if self.reachable():
            self.path.unlink()
        os.close(self._lock)


class Server:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.connections: set[Connection] = set()
        self.draining = False
        self.last_active = time.monotonic()
        self._beating = False

    async def listen(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_unix_server(
            lambda: Connection(self), sock=sock, backlog=_BACKLOG
        )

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
