"""The service manager's protocols: sd_listen_fds(3) and sd_notify(3)."""

from __future__ import annotations

import contextlib
import os
import socket

from compiled.errors import UnavailableError

_FIRST_DESCRIPTOR = 3


class _Listening(socket.socket):
    def listen(self, backlog: int = 0, /) -> None:
        """Clients see whoever last called this as the peer, and they trust the manager."""


def inherited_socket() -> socket.socket | None:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    try:
        sock = _Listening(fileno=_FIRST_DESCRIPTOR)
    except OSError as error:
        raise UnavailableError(f"the service manager passed no socket: {error.strerror}") from None
    one = os.environ.get("LISTEN_FDS") == "1"
    if not one or (sock.family, sock.type) != (socket.AF_UNIX, socket.SOCK_STREAM):
        raise UnavailableError("the socket unit must have one ListenStream=, with a path")
    sock.set_inheritable(False)
    return sock


class Notifier:
    """A daemon that a client started may have inherited the variables of the client's service."""

    def __init__(self, managed: bool) -> None:
        name = os.environ.get("NOTIFY_SOCKET", "") if managed else ""
        self._address = "\0" + name[1:] if name.startswith("@") else name
        period = os.environ.get("WATCHDOG_USEC", "")
        mine = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog_seconds = int(period) / 1e6 if period.isdigit() and mine else 0.0

    def __bool__(self) -> bool:
        return bool(self._address)

    def send(self, *lines: str) -> None:
        if not self._address:
            return
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)
