"""Gets a daemon and its workers ready while the command of `compiled run` does its imports."""

from __future__ import annotations

import contextlib
import os

from compiled.base import settings


def _may_start() -> bool:
    return settings.autostart() and settings.client_socket_path() != settings.SYSTEM_SOCKET


def get_ready() -> None:
    """It says nothing of a failure, which the first build will meet again and report."""
    import threading

    from compiled.client.transport import autostart
    from compiled.errors import CompiledError

    def start() -> None:
        with contextlib.suppress(CompiledError, OSError):
            autostart.start(settings.socket_path(), None)

    if not _may_start():
        return
    (starting := threading.Thread(target=start)).start()
    from compiled.client import calls
    from compiled.client.runner import Runner
    from compiled.protocol import messages as m

    request = m.Prepare(environment=calls.environment(), skip=tuple(settings.skipped()))
    starting.join()
    with contextlib.suppress(CompiledError), Runner() as client:
        client.run(calls.ask(request, m.Done, may_start=False))


def get_ready_in_background() -> None:
    """The work is done by a process that is no child of the command, and has none of its files.

    With only one CPU it would delay the command, so the daemon then starts at the first build.
    """
    if len(os.sched_getaffinity(0)) < 2 or not _may_start() or settings.socket_path().exists():
        return
    with contextlib.suppress(OSError):  # There may be a limit on processes, or SIGCHLD be ignored.
        command = os.getpid()
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _get_ready_for(command)
        finally:
            os._exit(0)


def _get_ready_for(command: int) -> None:
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    for _ in "stdin", "stdout", "stderr":
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    import compiled.client.transport.autostart  # noqa: F401

    # A command that has ended during that import gets no daemon. This raises for such a one.
    os.kill(command, 0)
    get_ready()
