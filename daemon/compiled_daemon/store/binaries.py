"""The binary cache: an LRU in memory over a size-bounded store on disk."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from cachetools import LRUCache

from compiled_daemon.base.blocking import DISK_SECONDS, by_size, look_up
from compiled_daemon.base.counters import Counters
from compiled_daemon.base.folders import Folders
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.model.entry import Entry, Label, Meta
from compiled_daemon.store import entry_file as entries
from compiled_daemon.store import large_values, stale_hosts
from compiled_daemon.store.disk import Disk, Stored
from compiled_daemon.store.entry_file import DamagedError
from compiled_daemon.store.refusals import Refusals

_TOUCH_SECONDS = 10
_ROOM_BYTES = 256 << 20  # what is freed on a full disk, unless that is over half of the store
_MAX_LABELS = 256
_MOST_WHOLE_BYTES = 500 << 20
_LOW_WATER = 0.9  # of the limit, so that a full store is not scanned for each new entry


class Binaries:
    def __init__(
        self,
        folders: Folders,
        read_only: Iterable[Path],
        config: LiveConfig,
        counters: Counters,
        pinned: Callable[[], set[str]],
    ) -> None:
        self._folders = folders
        self.disk = Disk(folders.cache)
        self.lower = [Disk(each) for each in read_only]
        self._pinned = pinned
        self.disk_bytes = 0
        self.disk_entries = 0
        self._counters = counters
        self._gone: LRUCache[str, str] = LRUCache(4096)
        self.refusals = Refusals()
        self._may_make_room = True
        self._uses: dict[str, float] = {}
        self._tasks = Tasks()
        self._trimming = asyncio.Lock()
        self._writing = asyncio.Lock()
        self._listing = asyncio.Lock()
        self.store_problem = ""
        self._config = config
        self._configure()
        config.follow(self._configure)
        self._tasks.start(asyncio.to_thread(stale_hosts.sweep, folders))

    def _configure(self) -> None:
        self.memory: LRUCache[str, Entry] = LRUCache(
            self._config.now.cache.memory_size, lambda e: e.size
        )
        self._tasks.start(self._trim())

    def in_memory(self, digest: str) -> Entry | None:
        return self.memory.get(digest)

    async def from_disk(self, digest: str) -> Entry | None:
        for disk in self._disks(digest):
            try:
                entry = await disk.read(digest)
            except DamagedError as error:
                log.warning("ignoring %s: %s", disk.path(digest), error)
                await self.remove([digest], "damaged")
                continue
            if entry:
                self._remember(entry)
                return entry
        return None

    async def meta_of(self, digest: str) -> Meta | None:
        """Reads little, and so has not seen whether the rest of the entry is whole."""
        if entry := self.in_memory(digest):
            return entry.meta
        metas = (disk.meta(digest) for disk in self._disks(digest))
        return await look_up(lambda: next(filter(None, metas), None))

    async def open_large(self, entry: Entry, *, is_use: bool = True) -> BinaryIO | None:
        """Returns a large value's file, at the start of the value. The caller closes it."""
        assert entry.large
        try:
            file, extent = await asyncio.to_thread(large_values.open_checked, entry.large, is_use)
        except (OSError, DamagedError):
            self.memory.pop(entry.meta.digest, None)
            return None
        self._remember(entry._replace(large=extent))
        return file

    async def whole(self, entry: Entry, *, is_use: bool = True) -> Entry | None:
        """Returns the entry with its value in memory, unless that is too large for a message."""
        if not entry.large:
            return entry
        if entry.large.size > _MOST_WHOLE_BYTES:
            return None
        if not (file := await self.open_large(entry, is_use=is_use)):
            return None
        with file:
            return Entry(entry.meta, await asyncio.to_thread(file.read))

    def _disks(self, digest: str) -> list[Disk]:
        return [self.disk] if digest in self.refusals else [self.disk, *self.lower]

    async def on_disk(self, digest: str) -> bool:
        disks = self._disks(digest)
        return await look_up(lambda: any(disk.size_of(digest) is not None for disk in disks))

    async def lacking(self, names: Iterable[str]) -> list[str]:
        """Returns those that are neither an entry nor a list on disk."""
        disks = {name: self._disks(name) for name in names}
        return await look_up(
            lambda: [n for n in disks if not any(d.has(n) or d.index.read(n) for d in disks[n])]
        )

    async def last_use(self, digest: str) -> float | None:
        """Returns None unless it is in the writable store, since no other can note a use."""
        return await asyncio.to_thread(self.disk.last_use, digest)

    async def listed_under(self, name: str) -> list[str]:
        """Returns the digests of the entries that are listed under `name`, the newest first."""
        disks = self.disk, *self.lower
        return await look_up(lambda: [each for disk in disks for each in disk.index.read(name)])

    async def get(self, digest: str) -> tuple[Entry | None, str]:
        if entry := self.in_memory(digest):
            return entry, "memory"
        return await self.from_disk(digest), "disk"

    def _remember(self, entry: Entry) -> None:
        if entry.size <= self.memory.maxsize:
            self.memory[entry.meta.digest] = entry

    async def add(self, entry: Entry) -> None:
        async def write() -> None:
            if await self.store(entry):
                self._counters.add("stores")

        if not entry.large:  # Its callers wait for the write, but not for a disk that hangs.
            await asyncio.wait([self._tasks.start(write())], timeout=DISK_SECONDS)
        self._remember(entry)

    async def store_large(self, meta: Meta, pieces: AsyncIterator[bytes]) -> Entry | None:
        """Writes a value to disk as it arrives. Returns None if there is no room for it."""
        before = await asyncio.to_thread(self._prepare_write, meta.digest)
        try:
            entry = await large_values.write(self.disk.path(meta.digest), meta, pieces)
        except OSError as error:
            self._note_problem(error)
            await self.make_room()
            return None
        assert entry.large
        self._counters.add("stores")
        await self._note_stored(meta, entry.large.size, before)
        return entry

    async def store(self, entry: Entry, used: float | None = None) -> bool:
        """Write to disk, and say whether that worked. A build succeeds either way.

        `used` is the time of the entry's last use, if that is not now.
        """
        digest, data = entry.meta.digest, await by_size(entry.size, lambda: entries.encode(entry))
        if len(data) > self._config.now.cache.max_size and digest not in self._pinned():
            return False
        before = await asyncio.to_thread(self._prepare_write, digest)
        try:
            try:
                await self.disk.write(digest, data)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                await self.make_room()
                await self.disk.write(digest, data)
        except OSError as error:
            self._note_problem(error)
            return False
        if used is not None:
            await asyncio.to_thread(self.disk.touch, [(digest, used)])
        await self._note_stored(entry.meta, len(data), before)
        return True

    async def merge(self, entry: Entry, used: float) -> bool:
        """Takes in an entry that another store last used at that time, and says if it is stored."""
        digest = entry.meta.digest
        held, _ = await self.get(digest)
        if not (held and await self.on_disk(digest)):
            return await self.store(entry, used)
        for label in () if held.large else entry.meta.labels:
            self._add_label(held, label)
        await self.adopt_launch_code(entry)
        async with self._writing:
            if (await self.last_use(digest) or 0) < used:
                await asyncio.to_thread(self.disk.touch, [(digest, used)])
        return True

    def _note_problem(self, error: OSError) -> None:
        self._counters.add("store_errors")
        problem = f"cannot store in {self.disk.folder}: {error.strerror}"
        if problem != self.store_problem:
            log.warning("%s", problem)
        self.store_problem = problem

    async def _note_stored(self, meta: Meta, size: int, size_before: int | None) -> None:
        self.store_problem, self._may_make_room = "", True
        if name := meta.listed_under:
            async with self._listing:
                await asyncio.to_thread(self.disk.index.add, name, meta.digest, self.disk.has)
        self.disk_bytes += size - (size_before or 0)
        self.disk_entries += size_before is None
        if self.disk_bytes > self._config.now.cache.max_size and not self._trimming.locked():
            await self._trim()

    def _prepare_write(self, digest: str) -> int | None:
        """Returns the size of the file that will be replaced."""
        with contextlib.suppress(OSError):
            self._folders.restore()
        return self.disk.size_of(digest)

    def used(self, entry: Entry, label: Label) -> None:
        if entry.large:  # Opening it notes the use, and it has only its maker's label.
            return
        if not self._uses:
            loop = asyncio.get_running_loop()
            loop.call_later(_TOUCH_SECONDS, lambda: self._tasks.start(self.flush()))
        self._uses[entry.meta.digest] = time.time()
        self._add_label(entry, label)

    def _add_label(self, entry: Entry, label: Label) -> None:
        if label not in entry.meta.labels:
            entry = self.in_memory(entry.meta.digest) or entry
            if label not in entry.meta.labels and len(entry.meta.labels) < _MAX_LABELS:
                entry = entry.with_labels((*entry.meta.labels, label))
                self._remember(entry)
                self._tasks.start(self._rewrite(entry))

    async def amend(self, digest: str, change: Callable[[Entry], Entry]) -> Entry | None:
        """Applies a change to the entry's current version, if it still exists."""
        entry, _ = await self.get(digest)
        if entry:
            entry = change(self.in_memory(digest) or entry)
            self._remember(entry)
            await self._rewrite(entry)
        return entry

    async def adopt_launch_code(self, other: Entry) -> None:
        """From another build of an entry that is here."""
        held, _ = await self.get(other.meta.digest)
        if held and held.with_launch_code_of(other):
            await self.amend(other.meta.digest, lambda now: now.with_launch_code_of(other) or now)

    async def _rewrite(self, entry: Entry) -> None:
        """A change is no use, so the file keeps its time."""
        async with self._writing:  # in order, and never after a removal
            if (used := await self.last_use(entry.meta.digest)) is not None:
                await self.store(self.in_memory(entry.meta.digest) or entry, used)

    async def flush(self) -> None:
        """Put the latest uses and labels on disk."""
        async with self._writing:
            uses, self._uses = self._uses, {}
            await asyncio.to_thread(self.disk.touch, uses.items())

    async def find(self, prefix: str, wanted: Callable[[Meta], bool]) -> list[tuple[Stored, Meta]]:
        """The entries that match, the most recently used first."""
        await self.flush()
        held = (
            {d: e for d, e in self.memory.items() if d.startswith(prefix)}
            if len(prefix) < 64
            else {}
        )
        if len(prefix) == 64 and (entry := self.in_memory(prefix)):
            held = {prefix: entry}

        def look() -> list[tuple[Stored, Meta]]:
            found = {d: (Stored(time.time(), e.size, d), e.meta) for d, e in held.items()}
            for disk in (*self.lower, self.disk):
                for stored in disk.scan(prefix):
                    known = held.get(stored.digest)
                    if meta := (known.meta if known else disk.meta(stored.digest)):
                        found[stored.digest] = stored, meta
            matching = (each for each in found.values() if wanted(each[1]))
            return sorted(matching, key=lambda each: each[0], reverse=True)

        return await asyncio.to_thread(look)

    async def remove(self, digests: Iterable[str], reason: str) -> None:
        async with self._writing:
            await self._remove(list(digests), reason)

    async def _remove(self, digests: list[str], reason: str) -> None:
        for size in await asyncio.to_thread(lambda: list(map(self.disk.remove, digests))):
            self.disk_bytes = max(0, self.disk_bytes - (size or 0))
            self.disk_entries = max(0, self.disk_entries - (size is not None))
        for digest in digests:
            self.memory.pop(digest, None)
            self._gone[digest] = reason

    async def clear(self) -> int:
        """Remove all but pins, also what is too damaged to be listed."""
        stored = await asyncio.to_thread(lambda: [each.digest for each in self.disk.scan()])
        digests = {*stored, *self.memory} - self._pinned()
        await self.remove(digests, "removed")
        await self._sweep_lists()
        self.refusals.clear()
        return len(digests)

    async def refuse(self, digest: str, pid: int) -> None:
        """The driver in the process `pid` would not load this binary."""
        if (self.in_memory(digest) or await self.on_disk(digest)) and self.refusals.add(
            digest, pid
        ):
            self.memory.pop(digest, None)
            await self.remove([digest], "refused")

    def why_absent(self, digest: str) -> str:
        return self._gone.pop(digest, "new")

    async def make_room(self) -> None:
        """The disk is full, so some of the oldest entries go.

        Other programs may be filling it. Only if a store has succeeded since does more go.
        """
        if self._may_make_room:
            self._may_make_room = False
            await self._trim(making_room=True)
        else:
            async with self._trimming:  # Another miss may be at it.
                pass

    async def _trim(self, making_room: bool = False) -> None:
        """Count what is on disk, and evict the least recently used if that is too much."""
        async with self._trimming:
            uses = dict(self._uses)
            self.disk_bytes, self.disk_entries, victims = await asyncio.to_thread(
                self._measure, uses, self._pinned(), making_room
            )
            await self._remove(victims, "evicted")
            self._counters.add("evictions", len(victims))
            if victims:
                await self._sweep_lists()

    async def _sweep_lists(self) -> None:
        async with self._listing:
            await asyncio.to_thread(self.disk.index.sweep, self.disk.has)

    def _measure(
        self, uses: dict[str, float], pinned: set[str], making_room: bool
    ) -> tuple[int, int, list[str]]:
        total = count = 0
        for each in self.disk.scan():
            total, count = total + each.size, count + 1
        limit: float = self._config.now.cache.max_size
        if making_room:
            limit = min(limit, max(total / 2, total - _ROOM_BYTES))
        victims: list[str] = []
        if total > limit:
            excess = total - limit * _LOW_WATER
            by_use = sorted(self.disk.scan(), key=lambda s: uses.get(s.digest, s.used))
            for each in by_use:
                # The newest stays if it fits: its caller was told that it is stored.
                if excess <= 0 or (each is by_use[-1] and each.size <= limit):
                    break
                if each.digest not in pinned:
                    victims.append(each.digest)
                    excess -= each.size
        return total, count, victims

    async def close(self) -> None:
        await self._tasks.finish()
        await self.flush()
