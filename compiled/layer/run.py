"""`compiled run`: becomes the command, so that streams, signals and exit code are its own."""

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


def _fail(status: int, text: str) -> NoReturn:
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


def run(command: Sequence[str]) -> NoReturn:
    environment = _given_environment()
    if not settings.disabled():
        try:
            environment |= {os.fsencode(n): os.fsencode(v) for n, v in layer.variables().items()}
        except OSError as error:
            _fail(125, str(error))
    # Python ignores these, and the command would inherit that.
    for number in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        _fail(127 if isinstance(error, FileNotFoundError) else 126, f"{command[0]}: {why}")
