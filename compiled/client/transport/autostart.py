"""Starts this user's daemon, once, however many clients miss it at the same moment."""

from __future__ import annotations

import fcntl
import os
import select
import subprocess
import sys
import time
from pathlib import Path

from compiled.base import settings, sockets
from compiled.errors import UnavailableError

_START_SECONDS = 30


def daemon_command(*arguments: str) -> list[str]:
    # -P: a module in the caller's working folder must not shadow one of the daemon's.
    return [sys.executable, "-P", "-m", "compiled_daemon", *arguments]


def make_socket_folder(path: Path) -> None:
    if path.parent == settings.runtime_dir():
        settings.make_private(path.parent)
    else:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_beside(path: Path, suffix: str, flags: int = 0) -> int:
    return os.open(f"{path}{suffix}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)


def start(path: Path, config: Path | None) -> None:
    """Returns when a daemon listens at `path`."""
    make_socket_folder(path)
    deadline = time.monotonic() + _START_SECONDS
    turn = open_beside(path, ".start")
    try:
        # Polled, because the holder may be stopped, and flock has no timeout.
        while not sockets.answers(path):
            try:
                fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UnavailableError("another client is stuck starting the daemon") from None
                time.sleep(0.01)
            else:
                if not sockets.answers(path):
                    _spawn(path, config)
                return
    finally:
        fcntl.flock(turn, fcntl.LOCK_UN)  # a fork of this process may hold the descriptor too
        os.close(turn)


def _spawn(path: Path, config: Path | None) -> None:
    arguments = ["--on-demand", *(["--config", str(config)] if config else [])]
    log = open_beside(path, ".log", os.O_TRUNC | os.O_APPEND)
    try:
        # The daemon forks away from this child, and says on its output when it listens.
        with subprocess.Popen(
            daemon_command(*arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"COMPILED_SOCKET": str(path)},
            start_new_session=True,
        ) as child:
            assert child.stdout
            poller = select.poll()
            poller.register(child.stdout, select.POLLIN)
            if not poller.poll(_START_SECONDS * 1000):
                child.kill()
        if not sockets.answers(path):
            said = os.pread(log, 4096, 0).decode(errors="replace").strip()
            raise UnavailableError(f"the daemon did not start: {said or 'it said nothing'}")
    finally:
        os.close(log)


if __name__ == "__main__":  # for the C layer
    start(Path(sys.argv[1]), None)
