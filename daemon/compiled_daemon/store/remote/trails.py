"""Fetches what an application will probably ask for next, while it waits for its first build.

A *run* is the requests that reach the shared tier until `compiled run` ends, or until a pause. A
*trail* says what followed one request in an earlier run: it is a msgpack list of `Step`s, stored
under that request's digest. It is only a guess, and what it brings is checked as any entry is.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from compiled_daemon.base.tasks import Tasks
from compiled_daemon.model.entry import Entry

_PAUSE_SECONDS = 60
_MOST_REQUESTS = 2048  # of a run; a longer one counts as several
_SHORTEST = 3  # steps; a shorter trail is not worth its write
_MOST_UNUSED_BYTES = 32 << 20
_BATCH_NAMES, _BATCH_BYTES = 32, 4 << 20
_SMALL = 1024  # what a list, or the head of a large value, is taken to weigh


class Step(NamedTuple):
    name: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]  # of an entry or a list
    size: Annotated[int, msgspec.Meta(ge=0)]


class _Fetched(NamedTuple):
    batch: asyncio.Task[dict[str, bytes]]
    size: int


class Trails:
    def __init__(
        self,
        read: Callable[[str], Awaitable[bytes | None]],
        write: Callable[[str, bytes], object],
        read_entries: Callable[[Sequence[str]], Coroutine[Any, Any, dict[str, bytes]]],
    ) -> None:
        self._read, self._write, self._read_entries = read, write, read_entries
        self.tasks = Tasks()
        self._run: dict[str, list[Step]] = {}  # by request, in their order
        self._starts: list[str] = []  # the requests whose trails were looked for
        self._foreseen: set[str] = set()
        self._queued: dict[str, int] = {}  # sizes, by name
        self._fetched: dict[str, _Fetched] = {}
        self._fetching: asyncio.Task[None] | None = None
        self._pause: asyncio.TimerHandle | None = None

    def note_request(self, digest: str) -> None:
        """Trails start at the places 0, 1, 2, 4, 8 and so on of a run.

        So they cost few operations, and applications that begin alike each find their own later.
        """
        if len(self._run) == _MOST_REQUESTS:
            self.end_run()
        if self._pause:
            self._pause.cancel()
        self._pause = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self.end_run)
        if digest not in self._run:
            place, self._run[digest] = len(self._run), []
            if place.bit_count() < 2 and digest not in self._foreseen:
                self._starts.append(digest)
                self.tasks.start(self._follow(digest))

    def note_answer(self, entry: Entry) -> None:
        """The store has this entry, or will soon."""
        meta = entry.meta
        if (request := meta.listed_under or meta.digest) in self._run:
            step = Step(meta.digest, _SMALL if entry.large else entry.size)
            self._run[request] = [Step(request, _SMALL), step] if meta.listed_under else [step]

    def foresees(self, digest: str) -> bool:
        return digest in self._foreseen

    async def take(self, name: str) -> bytes | None:
        """Returns the sealed value if it was fetched ahead. A second call gets nothing."""
        fetched = self._fetched.get(name)
        self.forget(name)
        return (await asyncio.shield(fetched.batch)).pop(name, None) if fetched else None

    def forget(self, name: str) -> None:
        self._queued.pop(name, None)
        if self._fetched.pop(name, None):
            self._go_on()

    def end_run(self) -> None:
        """Writes the trails that would have foreseen more, and drops what nobody has asked for."""
        requests = list(self._run)
        for start in self._starts:
            later = requests[requests.index(start) :]
            steps = [step for each in later for step in self._run[each] if step.name != start]
            if len(steps) >= _SHORTEST and any(each.name not in self._foreseen for each in steps):
                self._write(start, msgspec.msgpack.encode(steps))
        for each in self._run, self._starts, self._foreseen, self._queued, self._fetched:
            each.clear()

    async def _follow(self, start: str) -> None:
        if not (content := await self._read(start)) or start not in self._run:
            return
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            steps = dict(msgspec.msgpack.decode(content, type=list[Step]))
            known = self._foreseen | self._run.keys()
            new = {n: size for n, size in steps.items() if n not in known and size <= _BATCH_BYTES}
            self._foreseen |= steps.keys()
            self._queued = new | self._queued
            self._go_on()

    def _go_on(self) -> None:
        if self._queued and (not self._fetching or self._fetching.done()):
            self._fetching = self.tasks.start(self._fetch())

    async def _fetch(self) -> None:
        while sizes := self._next_batch():
            batch = self.tasks.start(self._read_entries(list(sizes)))
            self._fetched |= {name: _Fetched(batch, size) for name, size in sizes.items()}
            await asyncio.wait([batch])

    def _next_batch(self) -> dict[str, int]:
        unused = sum(each.size for each in self._fetched.values())
        room, sizes = min(_BATCH_BYTES, _MOST_UNUSED_BYTES - unused), {}
        for name in list(self._queued)[:_BATCH_NAMES]:
            if (room := room - self._queued[name]) < 0:
                break
            sizes[name] = self._queued.pop(name)
        return sizes
