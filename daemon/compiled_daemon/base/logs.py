"""The daemon's log: one line for each event, on standard error."""

from __future__ import annotations

import logging
import os
import stat
import sys

from compiled.base.text import one_line

log = logging.getLogger("compiled.daemon")
_SYSLOG = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _Lines(logging.Formatter):
    def __init__(self, journal: bool) -> None:
        super().__init__()
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        text = one_line(super().format(record))
        if self._journal:  # it has a clock, and reads the level from this prefix
            return f"<{_SYSLOG.get(record.levelno, 2)}>{text}"
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname.lower()}: {text}"


def _goes_to_journal() -> bool:
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def place() -> bytes:
    """Returns where the log can be read back, as the `Settings` message has it."""
    if _goes_to_journal():
        return b"user-journal" if "MANAGERPID" in os.environ else b"journal"
    return os.readlink(b"/proc/self/fd/2") if stat.S_ISREG(os.fstat(2).st_mode) else b""


def set_up() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines(_goes_to_journal()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.raiseExceptions = False  # a full disk must not stop a build
    log.setLevel(logging.INFO)
