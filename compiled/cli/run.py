"""`compiled run`. An application's start waits for it, so each import comes only when needed."""

from __future__ import annotations

import os
import sys

from compiled.base import settings
from compiled.layer import run as process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn


def _say(text: str) -> None:
    from compiled.base.text import one_line

    print(f"compiled: {one_line(text)}", file=sys.stderr, flush=True)


def _trouble(strict: bool) -> str:
    """Returns why no daemon can be used, and warns of settings that a running one ignores."""
    from compiled import config
    from compiled.client.calls import service
    from compiled.client.runner import Runner
    from compiled.errors import CompiledError, ConfigError

    with Runner() as client:
        try:
            if strict:
                config.load()
            in_force = client.run(service.settings_in_force(client, may_start=strict))
        except CompiledError as error:
            if strict and error.reason != "unknown-type":  # An older daemon has answered.
                return error.message
            try:
                config.load()
            except ConfigError as wrong:
                return wrong.message if error.reason == "no-daemon" else ""
            return ""
    for each in service.not_in_force(in_force):
        _say(f"warning: {each}")
    return ""


def _needs_a_look() -> bool:
    if os.environ.get("COMPILED_CONFIG") or settings.read_only_dirs():
        return True
    if not settings.config_path():
        return False
    from compiled.base import sockets

    return not sockets.answers(settings.client_socket_path())


def run(command: Sequence[str], *, summary: bool = False, strict: bool = False) -> NoReturn:
    variables = process.environment()
    if settings.disabled():
        if strict:
            process.fail(125, "COMPILED_DISABLE is set")
    elif (strict or _needs_a_look()) and (trouble := _trouble(strict)):
        if strict:
            process.fail(125, trouble)
        _say(f"warning: nothing will be cached: {trouble}")
        variables[b"COMPILED_AUTOSTART"] = b"0"  # Each process would try in vain, and warn again.
    if not summary:
        process.become(command, variables)

    import tempfile

    from compiled.base import tally

    with tempfile.NamedTemporaryFile(prefix="compiled-run-") as file:
        variables[tally.VARIABLE.encode()] = os.fsencode(file.name)
        code = process.run_as_child(command, variables)
        for topic, words in tally.in_words(tally.read(file.name)).items():
            _say(f"{topic:16}{words}")
    process.exit_like(code)
