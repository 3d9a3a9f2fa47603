"""Notices when the daemon's own packages are upgraded or removed underneath it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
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
        self._core = _stamps((Path(sys.executable), *origins))
        self._modules = _stamps(modules)

    def was_replaced(self) -> bool:
        """Whether an installer has been at work. This looks at only a few files."""
        return _stamps(self._core) != self._core

    def has_changed(self) -> bool:
        """This blocks."""
        return self.was_replaced() or _stamps(self._modules) != self._modules


def _stamps(files: Iterable[Path]) -> dict[Path, object]:
    # The ctime is left out: it changes when an installer links the file into another place.
    return {file: (stamp := stamp_of(bytes(file))) and stamp[:3] for file in files}
