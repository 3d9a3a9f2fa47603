"""Finds the daemon, starts it if need be, and makes sure that it can be trusted."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from compiled.base import settings, sockets
from compiled.errors import UnavailableError

SILENCE_SECONDS = 3.0
"""The daemon sends heartbeats while it works, so one that says nothing for this long is stuck."""
_REST_SECONDS = 10.0


class Endpoint:
    def __init__(self, path: Path | None, autostart: bool | None, config: Path | None) -> None:
        self._path = path
        self._autostart = autostart
        self._config = config
        self._pid = 0  # of the daemon that was reached last
        self._trouble: tuple[float, str] | None = None

    @property
    def path(self) -> Path:
        return self._path or settings.client_socket_path()

    @property
    def config(self) -> Path | None:
        return self._config

    def back_off(self, why: str) -> UnavailableError:
        """After a failure that cost time, fail at once for a while."""
        self._trouble = time.monotonic() + _REST_SECONDS, why
        return UnavailableError(why)

    def silent(self) -> UnavailableError:
        text = f"the daemon at {self.path} does not answer"
        with contextlib.suppress(OSError):
            if b"\nState:\tT" in Path(f"/proc/{self._pid}/status").read_bytes():
                text += f", since a signal has stopped it; `kill -CONT {self._pid}` resumes it"
        return self.back_off(text)

    def connect(self, may_start: bool) -> sockets.OwnSocket:
        """A non-blocking socket. Raises UnavailableError."""
        if self._trouble and time.monotonic() < self._trouble[0]:
            raise UnavailableError(self._trouble[1])
        path = self.path
        try:
            try:
                sock = sockets.connect(path, SILENCE_SECONDS)
            except (FileNotFoundError, ConnectionRefusedError):
                if path == settings.SYSTEM_SOCKET and not self._path:  # it is down
                    path = settings.socket_path()
                self._start(path, may_start)
                sock = sockets.connect(path, SILENCE_SECONDS)
        except BlockingIOError:
            raise self.silent() from None
        except OSError as error:
            why = error.strerror or error
            raise UnavailableError(f"cannot reach the daemon at {path}: {why}") from None
        # The daemon hands out code that this process runs, and names files for it to read.
        self._pid, owner, _ = sockets.peer(sock)
        if owner not in settings.trusted_owners():
            sock.close()
            raise UnavailableError(
                f"the socket {path} is served by another user; to trust them with your programs, "
                f"set COMPILED_TRUSTED_UID={owner}",
                reason="untrusted",
            )
        sock.setblocking(False)
        return sock

    def _start(self, path: Path, may_start: bool) -> None:
        allowed = settings.autostart() if self._autostart is None else self._autostart
        if not (may_start and allowed):
            raise UnavailableError(
                f"no daemon is running at {path}; start one with `compiled serve`",
                reason="no-daemon",
            )
        from compiled.client.transport import autostart

        try:
            autostart.start(path, self._config)
        except UnavailableError as error:
            if error.reason == "no-daemon":
                raise
            raise self.back_off(error.message) from None
