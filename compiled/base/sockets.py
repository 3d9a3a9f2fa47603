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


def connect(path: Path, timeout: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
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
