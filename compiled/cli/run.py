"""`compiled run`. An application's start waits for it, so each import comes only when needed."""

from __future__ import annotations

import contextlib
import os
import time

from compiled.base import settings
from compiled.cli import early_start
from compiled.layer import run as process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn, TextIO


def _say(text: str) -> None:
    from compiled.base.text import say

    say(text)


def _needs_a_look() -> bool:
    if os.environ.get("COMPILED_CONFIG") or settings.read_only_dirs():
        return True
    if settings.config_variables():
        return True
    if not settings.config_path():
        return False
    from compiled.base import sockets

    return not sockets.answers(settings.client_socket_path())


def run(
    command: Sequence[str],
    *,
    summary: bool = False,
    strict: bool = False,
    summary_file: str | None = None,
) -> NoReturn:
    process.end_on_signals()
    began, is_on = time.time(), not settings.disabled()
    warnings: list[str] = []

    def warn(text: str) -> None:
        _say(f"warning: {text}")
        warnings.append(text)

    if strict and not is_on:
        process.fail(125, "COMPILED_DISABLE is set")
    if not is_on and (summary or summary_file):
        warn("nothing will be cached: COMPILED_DISABLE is set")
    try:
        variables = process.environment()
    except OSError as error:
        if strict:
            process.fail(125, str(error))
        warn(f"nothing will be cached: {error}")
        variables, is_on, summary = process.given_environment(), False, False
    has_tier = is_on and settings.may_have_shared_tier()
    # With a shared tier, the attendant looks while the command starts.
    if strict or (is_on and not has_tier and _needs_a_look()):
        from compiled.cli import attendant

        if trouble := attendant.trouble(strict, began, warn):
            if strict:
                process.fail(125, trouble)
            warn(f"nothing will be cached: {trouble}")
            variables[b"COMPILED_AUTOSTART"] = b"0"  # Each process would try in vain, and warn.
    if is_on and not has_tier and variables.get(b"COMPILED_AUTOSTART") != b"0":
        early_start.detach(command)
    must_finish = has_tier or (is_on and os.getpid() == 1)
    if not (must_finish or summary or summary_file):
        process.become(command, variables)

    account = _new_account() if summary or summary_file else ""
    if account:
        variables[b"COMPILED_TALLY"] = os.fsencode(account)

    # These two run in another process.
    def look() -> None:
        if has_tier and not strict and early_start.start_daemon():
            import threading

            threading.Thread(target=early_start.start_workers, args=[command], daemon=True).start()
        from compiled.cli import attendant

        os.environ.update({"COMPILED_TALLY": account} if account else {})
        if has_tier and not strict:
            attendant.look(began)

    def finish(hurry: bool) -> None:
        from compiled.cli import attendant

        os.environ.update({"COMPILED_TALLY": account} if account else {})
        attendant.finish(began, hurry)

    code = process.run_as_child(command, variables, look, finish if must_finish else None)
    if account:
        _summarise(account, summary, summary_file, warnings)
    process.exit_like(code)


def _new_account() -> str:
    path = settings.runtime_dir() / f"run-{os.urandom(8).hex()}"
    try:
        settings.make_private(path.parent)
        path.touch(0o600, exist_ok=False)
    except OSError as error:
        _say(f"warning: there will be no summary: {error}")
        return ""
    return str(path)


def _summarise(account: str, in_words: bool, file: str | None, warnings: list[str]) -> None:
    from compiled.base import tally

    try:
        counts = tally.take(account)
    except OSError as error:
        _say(f"there is no summary, since {account} is gone: {error.strerror}")
        return
    for topic, words in tally.of_a_run(counts).items() if in_words else ():
        _say(f"{topic:16}{words}")
    if file:
        import json

        counts["warnings"][:0] = warnings
        try:
            with _open_for_summary(file) as out:
                out.write(json.dumps(counts) + "\n")
        except OSError as error:
            _say(f"warning: cannot write the summary to {file}: {error.strerror}")


def _open_for_summary(file: str) -> TextIO:
    """/dev/stdout may be a job's log, which would be emptied if it were opened again."""
    for stream in 1, 2:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(file), os.fstat(stream)):
                return open(stream, "w", closefd=False)
    return open(file, "w")
