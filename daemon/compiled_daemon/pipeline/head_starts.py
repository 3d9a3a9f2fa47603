"""Decides which builds begin before a far store has said whether it has them.

Such a build has a *head start*: it runs while the store is asked, and needs a lease only if it
lasts for many round trips. So a short build never waits, and a long one is still made by one node.
"""

from __future__ import annotations

from cachetools import LRUCache

from compiled_daemon.pipeline.wanted import Wanted
from compiled_daemon.store.remote.tier import Tier

_ROUND_TRIPS = 10
_LONGEST_SECONDS = 1.0
_MISSES_IN_A_ROW = 2


class HeadStarts:
    def __init__(self) -> None:
        self._misses = 0  # since the store last had an entry
        self._took: LRUCache[tuple[str, str], float] = LRUCache(4096)  # by compiler and name

    def note_fetched(self) -> None:
        self._misses = 0

    def note_made(self, wanted: Wanted, seconds: float) -> None:
        self._misses += 1
        self._took[wanted.ticket.device, wanted.ticket.title] = seconds

    def seconds_for(self, wanted: Wanted, tier: Tier) -> float:
        """Returns how long the build may run without a lease, or 0 if the store goes first."""
        is_likely_new = self._misses >= _MISSES_IN_A_ROW and not tier.trails.foresees(wanted.digest)
        if not (is_likely_new and tier.is_far and wanted.ticket.is_urgent):
            return 0
        seconds = min(_ROUND_TRIPS * tier.round_trip, _LONGEST_SECONDS)
        # A caller's compile cannot be stopped, so the last one of its name must have been short.
        took = self._took.get((wanted.ticket.device, wanted.ticket.title), seconds)
        return seconds if wanted.can_be_stopped or took < seconds else 0
