"""Starts a command under the layer, so that streams, signals and exit code are its own."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to import
import os
import sys

from compiled import layer
from compiled.base import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn


def fail(status: int, text: str) -> NoReturn:
    from compiled.base.text import printable

    print(f"compiled: {printable(text)}", file=sys.stderr)
    sys.exit(status)


def _given_environment() -> dict[bytes, bytes]:
    """As it was before Python changed the locale in it."""
    environment = dict(os.environb)
    try:
        with open("/proc/self/environ", "rb") as file:
            original = dict(item.partition(b"=")[::2] for item in file.read().split(b"\0"))
    except OSError:
        return environment
    environment.pop(b"LC_CTYPE", None)
    return environment | {name: original[name] for name in {b"LC_CTYPE"} & original.keys()}


def environment() -> dict[bytes, bytes]:
    """Returns the command's variables, or exits with 125."""
    given = _given_environment()
    try:
        added = {} if settings.disabled() else layer.variables()
    except OSError as error:
        fail(125, str(error))
    return given | {os.fsencode(name): os.fsencode(value) for name, value in added.items()}


def become(command: Sequence[str], variables: dict[bytes, bytes]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), variables)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        fail(127 if isinstance(error, FileNotFoundError) else 126, f"{command[0]}: {why}")


def run_as_child(command: Sequence[str], variables: dict[bytes, bytes]) -> int:
    """Returns the exit code, or minus the signal that ended the command."""
    names = "HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "CHLD"
    watched = [getattr(_signal, f"SIG{name}") for name in names]
    on_child = _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # If ignored, it has no status.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, watched)
    if not (child := os.fork()):
        _signal.signal(_signal.SIGCHLD, on_child)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        try:
            become(command, variables)
        except SystemExit as end:
            os._exit(int(end.code or 0))
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        sent = _signal.sigwaitinfo(watched)
        # What the terminal sends has no sender, and reaches the command by itself.
        if sent.si_signo != _signal.SIGCHLD and sent.si_pid:
            os.kill(child, sent.si_signo)
    return os.waitstatus_to_exitcode(ended[1])


def exit_like(code: int) -> NoReturn:
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the command's.
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    sys.exit(code)
