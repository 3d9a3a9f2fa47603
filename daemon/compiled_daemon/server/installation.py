"""Notices when the daemon's own packages are upgraded or removed underneath it."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from pathlib import Path

from compiled_daemon.model.stamps import stamp_of

_PACKAGES = ("compiled", "compiled_daemon", "msgspec")


class Installation:
    def __init__(self) -> None:
        origins = [Path(spec.origin) for spec in map(find_spec, _PACKAGES) if spec and spec.origin]
        # An installer writes every file anew, but an update of a checkout only those that differ.
        checkouts = (each.parent for each in origins if not each.match("*-packages/*/*"))
        modules = (file for package in checkouts for file in package.rglob("*.py"))
        self._files = list(map(bytes, (Path(sys.executable), *origins, *modules)))
        self._stamps = self._look()

    def _look(self) -> list[object]:
        # The ctime is left out: it changes when an installer links the file into another place.
        return [stamp and stamp[:3] for stamp in map(stamp_of, self._files)]

    def has_changed(self) -> bool:
        """This blocks."""
        return self._look() != self._stamps
