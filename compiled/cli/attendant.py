"""Talks to the daemon for `compiled run`: before a command, beside it, and after it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from compiled import config
from compiled.base import settings, tally
from compiled.base.text import say
from compiled.client.calls import service
from compiled.client.runner import Runner
from compiled.errors import CompiledError, ConfigError
from compiled.protocol import messages as m


def warn(text: str) -> None:
    say(f"warning: {text}")
    tally.note("warning", "", text)


def trouble(strict: bool, since: float, warn: Callable[[str], None] = warn) -> str:
    """Returns why no daemon can be used, and warns of settings that have no effect.

    With `strict` it starts the daemon, and a shared tier that does not work is trouble too.
    """
    for each in config.misspelt_variables():
        warn(each)
    with Runner() as client:
        try:
            if strict:
                config.load()
            in_force = client.run(service.settings_in_force(client, may_start=strict))
            if strict and (problem := _problem(client, in_force, since)):
                return problem
        except CompiledError as error:
            if strict and error.reason != "unknown-type":  # An older daemon has answered.
                return error.message
            try:
                config.load()
            except ConfigError as wrong:
                return wrong.message if error.reason == "no-daemon" else ""
            return ""
    for each in service.not_in_force(in_force):
        warn(each)
    return ""


def _problem(client: Runner, in_force: m.Settings, since: float) -> str:
    if problems := client.run(service.stats(client))["problems"]:
        return str(problems[0])
    has_tier = any(each.key == "remote.url" and each.value for each in in_force.rows)
    if config.load().remote.url and not has_tier:
        return "the running daemon has no shared tier; `compiled stop` makes way for one that has"
    problem = client.run(service.notices(client, m.CheckRemote(since, will_flush=True))).problem
    return problem and f"the shared tier does not work: {problem}"


def warn_of(request: m.CheckRemote | m.Flush) -> None:
    try:
        with Runner() as client:
            warnings = client.run(service.notices(client, request)).warnings
    except CompiledError as error:
        is_lost = isinstance(request, m.Flush)
        warnings = (f"the last builds may not have been saved: {error.message}",) * is_lost
    for each in warnings:
        warn(each)


def look(since: float) -> None:
    """Starts the daemon, and warns of a shared tier that does not work."""
    from compiled.client.transport import autostart

    if settings.may_start_own_daemon():
        autostart.start_or_warn(settings.socket_path())
    trouble(False, since)
    warn_of(m.CheckRemote(since, will_flush=True))


def finish(since: float, hurry: bool) -> None:
    warn_of(m.Flush(since, hurry=hurry))


if __name__ == "__main__":  # for a daemon that the layer has started
    with contextlib.suppress(KeyboardInterrupt):
        warn_of(m.CheckRemote(float(sys.argv[1])))
