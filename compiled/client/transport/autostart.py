"""Starts this user's daemon, once, however many clients miss it at the same moment.

A *standby* is a daemon that was started before any build was asked for. It listens beside the real
socket, and moves there only for a client that would have started it with the same settings.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from compiled.base import python, settings, sockets, tally
from compiled.base.text import one_line
from compiled.errors import ConfigError, UnavailableError

NOT_STARTED = "the daemon did not start"
_START_SECONDS = 30
_MOVE_SECONDS = 3
_QUIET_SECONDS = 60
# How the names of the variables that a daemon keeps begin. The interpreter may need its libraries.
_PASSED_ON = (
    *(
        "COMPILED_",
        "XDG_",
        "LD_LIBRARY_PATH",
        "USER",
        "LOGNAME",
        "TZ",
        "DASK_",
        "SSL_CERT_",
        "AWS_",
    ),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
# These differ between `compiled run` and its command, and are no settings.
_OF_THE_RUN = "COMPILED_TALLY", "COMPILED_PYTHON", "COMPILED_IMPORT_PATH", "PYTHONPATH"


def daemon_command(*arguments: str) -> list[str]:
    if not (interpreter := python.interpreter()):
        raise UnavailableError(
            "this application has no Python to start a daemon with; run `compiled serve`",
            reason="no-daemon",
        )
    # -P: a module in the caller's working folder must not shadow one of the daemon's.
    return [interpreter, "-P", "-m", "compiled_daemon", *arguments]


def daemon_environment(path: Path) -> dict[str, str]:
    """The daemon serves other processes too, so it gets only what it needs to run."""
    result = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    result.pop("COMPILED_SKIP", None)  # Each client goes by its own.
    # A worker runs `ld`, which some systems have only in a folder of the user's.
    folders = (each for each in os.environ.get("PATH", "").split(":") if each.startswith("/"))
    result["PATH"] = ":".join([python.SYSTEM_PATH, *folders])
    if not os.access("/tmp", os.W_OK) and "TMPDIR" in os.environ:
        result["TMPDIR"] = os.environ["TMPDIR"]
    if path != settings.socket_path():
        result["COMPILED_SOCKET"] = str(path)
    return result | python.variables()


def make_socket_folder(path: Path) -> None:
    if path.parent == settings.runtime_dir():
        settings.make_private(path.parent)
    else:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_beside(path: Path, suffix: str, flags: int = 0) -> int:
    return os.open(f"{path}{suffix}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)


def standby_of(path: Path) -> Path:
    return Path(f"{path}.standby")


def start(path: Path, config: Path | None, standby_for: int = 0) -> bool:
    """Returns when a daemon listens at `path`, and says whether this call has started it.

    With `standby_for`, it starts a standby, which lives as long as that process.
    """
    if sockets.answers(path):  # It may be another user's, beside which no lock can be made.
        return False
    daemon_command()  # This raises if there is no interpreter.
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
                if sockets.answers(path) or (standby_for and sockets.answers(standby_of(path))):
                    return False
                if config or standby_for or not _call_standby(path):
                    _spawn(path, config, standby_for)
                return True
        return False
    finally:
        fcntl.flock(turn, fcntl.LOCK_UN)  # a fork of this process may hold the descriptor too
        os.close(turn)


def _call_standby(path: Path) -> bool:
    """Returns whether one has moved to `path`. It exits instead if its config file has changed."""

    def settings_in(items: Iterable[str]) -> set[str]:
        return {each for each in items if each and not each.startswith(_OF_THE_RUN)}

    wanted = settings_in(map("=".join, daemon_environment(path).items()))
    with contextlib.suppress(OSError), sockets.connect(standby_of(path), 1) as link:
        pid, owner, _ = sockets.peer(link)
        given = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        if owner == os.geteuid() and settings_in(given) == wanted:
            os.kill(pid, signal.SIGUSR1)
            link.settimeout(_MOVE_SECONDS)
            link.recv(1)  # It hangs up when it has moved, or when it exits.
    return sockets.answers(path)


def _spawn(path: Path, config: Path | None, standby_for: int) -> None:
    if config:
        from compiled.config import load

        with contextlib.suppress(ConfigError):  # The daemon will say what is wrong.
            if load(config).library:
                config = None  # A library has no say in the user's daemon.
    arguments = ["--on-demand", *(["--config", str(config)] if config else [])]
    arguments += [f"--standby-for={standby_for}"] if standby_for else []
    log = open_beside(path, ".log", os.O_TRUNC | os.O_APPEND)
    try:
        # The daemon forks away from this child, and says on its output when it listens.
        with subprocess.Popen(
            daemon_command(*arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=daemon_environment(path),
            start_new_session=True,
        ) as child:
            assert child.stdout
            poller = select.poll()
            poller.register(child.stdout, select.POLLIN)
            if not poller.poll(_START_SECONDS * 1000):
                child.kill()
        if not sockets.answers(standby_of(path) if standby_for else path):
            said = (
                os.pread(log, 4096, 0).decode(errors="replace").strip().removeprefix("compiled: ")
            )
            raise UnavailableError(f"{NOT_STARTED}: {said or 'it said nothing'}")
    finally:
        os.close(log)


def warn_once(path: Path, trouble: str) -> None:
    """Of the processes of one login or job that meet this trouble within a minute, one says so."""
    warning = f"nothing will be cached: {one_line(trouble)}"
    tally.note("warning", "", warning)
    text = f"compiled: warning: {warning}\n"
    said = f"{os.getsid(0)} {text}".encode(errors="replace")
    with contextlib.suppress(OSError), open(open_beside(path, ".warned"), "r+b", 0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        is_recent = time.time() - os.fstat(file.fileno()).st_mtime < _QUIET_SECONDS
        if is_recent and file.read() == said:
            return
        os.pwrite(file.fileno(), said, 0)
        file.truncate(len(said))
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="replace"))


def start_or_warn(path: Path) -> bool:
    try:
        return start(path, None)
    except (UnavailableError, OSError) as error:
        warn_once(path, str(error))
        return False


if __name__ == "__main__":  # The C layer runs this, and waits for it.
    python.extend_import_path()
    began = time.time()
    if start_or_warn(Path(sys.argv[1])) and settings.may_have_shared_tier() and not os.fork():
        os.execv(sys.executable, [sys.executable, "-Pm", "compiled.cli.attendant", str(began)])
