"""Gets a daemon and its workers ready while the command of `compiled run` does its imports.

Nothing here reports a failure, which the first build will meet again.
"""

from __future__ import annotations

import contextlib
import os

from compiled.base import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from pathlib import Path

    from compiled.protocol.messages import Request


def start_daemon(standby_for: int = 0) -> bool:
    """Returns whether this call has started one."""
    from compiled.client.transport import autostart
    from compiled.errors import CompiledError

    with contextlib.suppress(CompiledError, OSError):
        if settings.may_start_own_daemon():
            return autostart.start(settings.socket_path(), None, standby_for)
    return False


def start_workers(command: Sequence[str], socket: Path | None = None) -> None:
    from compiled.client.runner import Runner
    from compiled.client.steps import Ask
    from compiled.errors import CompiledError

    with contextlib.suppress(CompiledError, OSError), Runner(socket) as client:
        client.run(Ask([each], may_start=False) for each in _requests(command))


def _requests(command: Sequence[str]) -> Iterator[Request]:
    """Neither takes GPU memory: NVRTC needs no driver, and a spare worker loads none."""
    from compiled.client import variables
    from compiled.compilers.cuda import BACKEND, installation
    from compiled.compilers.opencl.environment import names_a_driver
    from compiled.protocol import messages as m
    from compiled.protocol.records import LoadedFile

    environment = variables.environment("opencl")
    if not settings.is_skipped("opencl") and names_a_driver(environment):
        yield m.StartSpare(environment=environment)
    if not settings.is_skipped("nvrtc") and (nvrtc := installation.library(_packages_of(command))):
        # For this build, which is not kept, the daemon hashes the library and a worker loads it.
        yield m.Build(
            b"",
            backend="cuda",
            verbatim=(LoadedFile.at(os.path.realpath(nvrtc.path)),),
            trial=True,
            environment=variables.beginning_with(BACKEND.variables),
        )


def _packages_of(command: Sequence[str]) -> list[str]:
    """Guesses where the command's Python has its packages. A wrong guess costs only time."""
    import glob
    import shutil

    folders = [each for each in os.environ.get("PYTHONPATH", "").split(":") if each]
    for program in filter(None, map(shutil.which, (command[0], "python3"))):
        prefix = glob.escape(os.path.dirname(os.path.dirname(os.path.abspath(program))))
        for place in prefix, os.path.join(prefix, "local"):
            folders += glob.glob(f"{place}/lib/python3*/*-packages")
    return folders


def detach(command: Sequence[str]) -> None:
    """Starts a standby, from a process that is no child of the command and has none of its files.

    With only one CPU that would delay the command, so the daemon then starts at the first build.
    """
    is_needed = settings.may_start_own_daemon() and not settings.socket_path().exists()
    if not is_needed or len(os.sched_getaffinity(0)) < 2:
        return
    from compiled.base.libraries import adopts_orphans

    if adopts_orphans():  # The command would get children that it knows nothing of.
        return
    with contextlib.suppress(OSError):  # There may be a limit on processes, or SIGCHLD be ignored.
        parent = os.getpid()
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _start_beside(parent, command)
        finally:
            os._exit(0)


def _start_beside(process: int, command: Sequence[str]) -> None:
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    for _ in "stdin", "stdout", "stderr":
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    from compiled.client.transport.autostart import standby_of

    os.kill(process, 0)  # This raises for a command that has ended already, and needs no daemon.
    if start_daemon(standby_for=process):
        start_workers(command, standby_of(settings.socket_path()))
