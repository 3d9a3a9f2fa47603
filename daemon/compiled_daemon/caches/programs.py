"""The daemon's program cache: what each context has asked for, and how that stands."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from compiled_daemon.caches.entry import Meta


class Key(NamedTuple):
    uid: int
    context: str
    device: str  # its queue, which tells twins apart
    precision: str
    routine: str
    flags: tuple[bytes, ...]
    content: str  # tells nameless programs apart


@dataclass(slots=True)
class Program:
    meta: Meta
    state: str = "building"
    size: int = 0
    used: float = 0.0


class Programs:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._programs: OrderedDict[Key, Program] = OrderedDict()

    def __len__(self) -> int:
        return len(self._programs)

    def enter(self, key: Key, digest: str, describe: Callable[[], Meta]) -> Program:
        """A name never stands for content: with another digest, the program is a new one."""
        program = self._programs.get(key)
        if program is None or program.meta.digest != digest:
            program = self._programs[key] = Program(describe())
        self._programs.move_to_end(key)
        while len(self._programs) > self.capacity:
            self._programs.popitem(last=False)
        program.used = time.time()
        return program

    def find(self, wanted: Callable[[Key, Program], bool]) -> list[tuple[Key, Program]]:
        return [each for each in reversed(self._programs.items()) if wanted(*each)]

    def remove(self, wanted: Callable[[Key, Program], bool]) -> int:
        found = self.find(wanted)
        for key, _ in found:
            del self._programs[key]
        return len(found)
