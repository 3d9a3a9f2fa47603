"""Decides which builds begin before a far store has said whether it has them.

Such a build has a *head start*: it runs while the store is asked, and needs a lease only if it
lasts for many round trips. So a short build never waits, and a long one is still made by one node.
"""

from __future__ import annotations

from compiled_daemon.pipeline.wanted import Wanted
from compiled_daemon.store.remote.tier import Tier

_ROUND_TRIPS = 10
_LONGEST_SECONDS = 1.0
_MISSES_IN_A_ROW = 2
_MOST_LOOKUPS = 4  # at once; more would stand in the way of a hit


class HeadStarts:
    def __init__(self) -> None:
        self._misses = 0  # since the store last had an entry

    def note_fetched(self) -> None:
        self._misses = 0

    def note_made(self) -> None:
        self._misses += 1

    def seconds_for(self, wanted: Wanted, tier: Tier) -> float:
        """Returns how long the build may run without a lease, or 0 if the store goes first."""
        is_likely_new = self._misses >= _MISSES_IN_A_ROW and not tier.trails.foresees(wanted.digest)
        is_likely_new &= not tier.last_rejection  # `why` must be able to name an altered entry.
        is_worth_it = tier.is_far and wanted.ticket.is_urgent and len(tier.lookups) < _MOST_LOOKUPS
        # Nothing tells beforehand how long a build is, so one that cannot be stopped never races.
        if not (is_likely_new and is_worth_it and wanted.can_be_stopped):
            return 0
        return min(_ROUND_TRIPS * tier.round_trip, _LONGEST_SECONDS)
