"""Notices when the daemon's own packages are upgraded or removed underneath it."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

from compiled_daemon.model.stamps import stamp_of

_PACKAGES = ("compiled", "compiled_daemon", "msgspec")


class Installation:
    def __init__(self) -> None:
        origins = (spec and spec.origin for spec in map(find_spec, _PACKAGES))
        self._files = [os.fsencode(each) for each in (sys.executable, *origins) if each]
        self._stamps = self._look()

    def _look(self) -> list[object]:
        # The ctime is left out: it changes when an installer links the file into another place.
        return [stamp and stamp[:3] for stamp in map(stamp_of, self._files)]

    def has_changed(self) -> bool:
        """This blocks."""
        return self._look() != self._stamps
