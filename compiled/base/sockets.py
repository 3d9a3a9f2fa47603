"""Unix socket details that both ends need."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MAX_ADDRESS = 107
_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


class OwnSocket(socket.socket):
    """A socket in a process whose application may close any descriptor, and use its number
    again."""

    _status = os.stat_result((0,) * 10)

    def __init__(self) -> None:
        super().__init__(socket.AF_UNIX)
        self._status = os.fstat(self.fileno())

    def is_ours(self) -> bool:
        try:
            return os.path.samestat(self._status, os.fstat(self.fileno()))
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            super().close()
        else:
            self.detach()

    __del__ = close


def peer(sock: socket.socket) -> Peer:
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(raw))


@contextlib.contextmanager
def address(path: Path) -> Iterator[bytes]:
    """An address for `path` that fits a sockaddr_un, however long its folder's name is."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield os.fsencode(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        short = os.fsencode(f"/proc/self/fd/{folder}/{path.name}")
        if len(short) > _MAX_ADDRESS:
            raise OSError(errno.ENAMETOOLONG, "the socket's file name is too long; shorten it")
        yield short
    finally:
        os.close(folder)


def connect(path: Path, timeout: float) -> OwnSocket:
    sock = OwnSocket()
    try:
        # With Python's own timeout a full backlog would fail at once. This way connect waits.
        limit = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        with address(path) as name:
            sock.connect(name)
    except BaseException:
        sock.close()
        raise
    return sock


def answers(path: Path) -> bool:
    """Whether something listens at `path`."""
    try:
        connect(path, 1).close()
    except BlockingIOError:
        return True
    except OSError:
        return False
    return True
