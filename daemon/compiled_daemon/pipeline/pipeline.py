"""The one way to an entry: from memory, work in flight, disk, the shared tier, or its producer."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Awaitable
from typing import NamedTuple

from cachetools import LRUCache

from compiled.errors import CompiledError, UnservableError
from compiled_daemon.model.entry import Entry
from compiled_daemon.model.keys import digest_of
from compiled_daemon.pipeline.flights import Flights, Found
from compiled_daemon.pipeline.head_starts import HeadStarts
from compiled_daemon.pipeline.wanted import Wanted
from compiled_daemon.store.binaries import Binaries
from compiled_daemon.store.remote.leases import FleetLease
from compiled_daemon.store.remote.tier import Tier

_PUBLISH_SECONDS = 0.05  # how long a caller waits for the write to the shared tier
_FETCHED_AT_ONCE = 8  # entries of one list


class Obtained(NamedTuple):
    entry: Entry
    origin: str
    wanted: Wanted  # the request, or that one of its former keys under which the entry lay


class Pipeline:
    def __init__(self, flights: Flights, binaries: Binaries, tier: Tier | None) -> None:
        self._flights = flights
        self._binaries = binaries
        self._tier = tier
        self._head_starts = HeadStarts()
        self._latest: LRUCache[str, str] = LRUCache(8192)  # the entry of each list that last suited

    async def obtain(self, wanted: Wanted) -> Obtained:
        """Requests with one digest wait for the attempt of the first.

        Its failure may be due to that caller's files or state, so the others try once more
        together. After a second failure each tries alone, and so nobody waits through a row of
        failures. An entry whose manifest does not suit the others parts them by their `kinship`.
        """
        if wanted.has_manifests and (found := await self.stored(wanted)):
            return found
        name, is_own_attempt, failures, misfits = wanted.digest, False, 0, itertools.count()

        async def attempt() -> Found:
            nonlocal is_own_attempt
            is_own_attempt = True
            return await self._get_or_produce(wanted, is_alone=failures > 1)

        while not is_own_attempt:
            try:
                key = wanted.flight_key(name, self._flights)
                entry, origin = await self._flights.join(key, wanted.ticket, attempt)
            except CompiledError as error:
                if is_own_attempt or await wanted.shares(error):
                    raise
                failures += error.reason != "caller-left"
                name = os.urandom(8).hex() if failures > 1 else name
                continue
            for each in wanted, *wanted.formers:
                if await each.suits(entry):
                    self._latest[each.digest] = entry.meta.digest
                    return Obtained(entry, origin, each)
            name = digest_of(wanted.digest, entry.meta.digest, wanted.kinship(next(misfits)))
        raise UnservableError("the headers changed during the build", reason="headers-changed")

    async def stored(self, wanted: Wanted) -> Obtained | None:
        """Looks in memory and on disk."""
        for each in wanted, *wanted.formers:
            latest = self._latest.get(each.digest) if each.has_manifests else each.digest
            if latest and (found := await self._if_it_suits(each, latest)):
                return found
            for digest in (
                await self._binaries.listed_under(each.digest) if each.has_manifests else ()
            ):
                if digest != latest and (found := await self._if_it_suits(each, digest)):
                    self._latest[each.digest] = digest
                    return found
        return None

    async def _if_it_suits(self, wanted: Wanted, digest: str) -> Obtained | None:
        if wanted.has_manifests:
            meta = await self._binaries.meta_of(digest)
            if not (meta and await wanted.may_suit(meta)):
                return None
        entry, origin = await self._binaries.get(digest)
        return Obtained(entry, origin, wanted) if entry and await wanted.suits(entry) else None

    async def _get_or_produce(self, wanted: Wanted, is_alone: bool) -> Found:
        if found := await self.stored(wanted):
            return found.entry, found.origin
        await wanted.check()
        tier = self._tier if wanted.is_shared and wanted.takes_lease and not is_alone else None
        if tier and (head_start := self._head_starts.seconds_for(wanted, tier)):
            if raced := await self._race(wanted, tier, head_start):
                return raced
            wanted.ticket.reset()
        if entry := await self._fetch(wanted):
            return entry, "remote"
        patience = tier.config.wait if tier and wanted.patience is None else wanted.patience or 0
        while True:
            # The lease is taken only with room to work, so that nodes split a common list.
            async with wanted.turn():
                if entry := await self._just_stored(wanted):
                    return entry, "joined"
                lease: FleetLease | None = FleetLease()
                if tier:
                    lease = await tier.claim(wanted.digest, is_list=wanted.has_manifests)
                    lease = lease or (None if patience > 0 else FleetLease())
                if lease and (produced := await self._produce(wanted, lease)):
                    return produced
            wanted.ticket.reset()
            if tier and not lease:
                began = time.monotonic()
                await tier.wait(wanted.digest, patience)
                if entry := await self._fetch(wanted):
                    return entry, "remote"
                patience -= time.monotonic() - began

    async def _race(self, wanted: Wanted, tier: Tier, head_start: float) -> Found | None:
        """Builds while the store is asked. Returns None if another node is at the same build."""

        async def make() -> Entry | None:
            async with wanted.turn():
                return await wanted.produce(self._why_absent(wanted))

        async def fetch() -> Entry | None:
            with contextlib.suppress(CompiledError):  # The caller may have been served and left.
                return await self._fetch(wanted)
            return None

        # The fetch runs to its end in any case, since a hit ends the head starts.
        making, fetching = asyncio.create_task(make()), tier.lookups.start(fetch())
        try:
            await asyncio.wait([making, fetching], return_when=asyncio.FIRST_COMPLETED)
            if not making.done() and (entry := fetching.result()):
                return entry, "remote"
            await asyncio.wait([making], timeout=head_start)
            while not (making.done() or wanted.ticket.started):  # A queued build takes no lease.
                await asyncio.wait([making], timeout=head_start)
            lease = None
            if not making.done():
                lease = await tier.claim(wanted.digest, is_list=wanted.has_manifests)
            if lease or making.done():
                return await self._produce(wanted, lease or FleetLease(), making)
            return None
        finally:
            making.cancel()
            await asyncio.gather(making, return_exceptions=True)

    async def _just_stored(self, wanted: Wanted) -> Entry | None:
        """A request in another flight, as one with other folders, may have been ahead in line."""
        if not wanted.has_manifests:
            return self._binaries.in_memory(wanted.digest)
        found = await self.stored(wanted)
        return found.entry if found else None

    async def _produce(
        self, wanted: Wanted, lease: FleetLease, begun: Awaitable[Entry | None] | None = None
    ) -> Found | None:
        with lease:
            # A lease on a list is granted even if another node has just added to that list.
            if lease.is_held and wanted.has_manifests and (entry := await self._fetch(wanted)):
                return entry, "remote"
            if not (entry := await (begun or wanted.produce(self._why_absent(wanted)))):
                return None
            self._head_starts.note_made()
            await self.keep(entry, lease if wanted.is_shared else None)
        return entry, "compiled"

    def _why_absent(self, wanted: Wanted) -> str:
        reason = self._binaries.why_absent(wanted.digest)
        is_rejected = self._tier and self._tier.is_rejected(wanted.digest)
        return "unauthentic" if is_rejected and reason != "refused" else reason

    async def keep(self, entry: Entry, lease: FleetLease | None) -> None:
        """Stores a new entry. With a lease, even one that is not held, it also uploads it."""
        upload = self._tier.publish(entry, lease) if self._tier and lease else None
        await self._binaries.add(entry)
        if upload and self._tier and not (self._tier.is_far and self._tier.will_be_flushed):
            await asyncio.wait([upload], timeout=_PUBLISH_SECONDS)

    async def _fetch(self, wanted: Wanted) -> Entry | None:
        if not (self._tier and wanted.is_shared):
            return None
        if wanted.digest in self._binaries.refusals:
            self._tier.reject(wanted.digest)
            return None
        if wanted.ticket.is_urgent:
            self._tier.trails.note_request(wanted.digest)
        for each in wanted, *wanted.formers:
            if entry := await self._fetch_one(self._tier, each):
                self._tier.trails.note_answer(entry)
                self._head_starts.note_fetched()
                entry = entry if entry.large else entry.with_labels((wanted.label,))
                await self._binaries.add(entry)
                return entry
        return None

    async def _fetch_one(self, tier: Tier, wanted: Wanted) -> Entry | None:
        urgent, digests = wanted.ticket.is_urgent, [wanted.digest]
        if wanted.has_manifests:
            listed = await tier.listed_under(wanted.digest, urgent=urgent)
            digests = [each for each in listed if each not in self._binaries.refusals]
        # The newest suits most often, so it goes first and alone.
        batch, size = digests[:1], 1
        while batch:
            for entry in await asyncio.gather(*(tier.fetch(d, urgent=urgent) for d in batch)):
                if entry and await wanted.suits(entry):
                    return entry
            batch, size = digests[size : size + _FETCHED_AT_ONCE], size + _FETCHED_AT_ONCE
        return None
