"""Remembers which binaries drivers would not load, so that none is built over and over."""

from __future__ import annotations

from cachetools import TTLCache

_TTL = 600  # The cause may have been the caller's, and may pass.


class Refusals:
    """A refused binary gets one more build. If that is refused too, callers build by themselves.

    Many callers can report the same binary, and some do so after it has been replaced. So a report
    counts as the second only if it comes from a process that was served the replacement.
    """

    def __init__(self) -> None:
        self._served_since: TTLCache[str, set[int]] = TTLCache(1024, _TTL)
        self._hopeless: TTLCache[str, bool] = TTLCache(1024, _TTL)

    def __contains__(self, digest: str) -> bool:
        return digest in self._served_since or digest in self._hopeless

    def is_hopeless(self, digest: str) -> bool:
        return digest in self._hopeless

    def note_served(self, digest: str, pid: int) -> None:
        if digest in self._served_since:
            self._served_since[digest].add(pid)

    def add(self, digest: str, pid: int) -> bool:
        """Returns False for a late report, which is not about the binary that is stored now."""
        if digest not in self._served_since:
            self._served_since[digest] = set()
        elif pid in self._served_since[digest]:
            self._hopeless[digest] = True
        else:
            return False
        return True

    def clear(self) -> None:
        self._served_since.clear()
        self._hopeless.clear()
