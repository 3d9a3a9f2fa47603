"""What the daemon and its workers say to each other."""

from __future__ import annotations

import msgspec

from compiled import messages as m
from compiled.backend import Product
from compiled.records import Device


class Job(msgspec.Struct, frozen=True, omit_defaults=True):
    """A compile that needs nothing but a compiler. Its encoding is hashed into the key, so a new
    field needs a default that keeps the old meaning. Paths are relative to an empty folder."""

    backend: str
    source: bytes
    flags: tuple[bytes, ...] = ()
    folders: tuple[bytes, ...] = ()  # to search, relative to `cwd`
    cwd: bytes = b"work"
    files: tuple[tuple[bytes, bytes], ...] = ()  # path, content
    links: tuple[tuple[bytes, bytes], ...] = ()  # path, the file that it is a hard link to
    directories: tuple[bytes, ...] = ()
    absent: tuple[bytes, ...] = ()  # include names that the caller has nowhere
    names: tuple[bytes, ...] = ()  # name expressions
    without_toolkit: bool = False  # the caller has its own copy of some of those headers

    @property
    def size(self) -> int:
        return len(self.source) + sum(len(content) for _, content in self.files)


class Probe(m.Message, frozen=True):
    warm_up: bool = False  # after the answer, get ready for builds


class Compile(m.Message, frozen=True):
    job: Job
    device: Device
    export: bool = False
    may_load: bool = True


class Compiled(m.Message, frozen=True):
    product: Product
    seconds: float


class MakeLaunchCode(m.Message, frozen=True):
    device: Device
    binary: bytes
    flags: tuple[bytes, ...]
    path: str


class CompareBinaries(m.Message, frozen=True):
    """Answered by Done, with a count of 1 if they are alike."""

    device: Device
    binaries: tuple[bytes, ...]
    flags: tuple[bytes, ...]
    files: dict[str, bytes]


class LearnClblast(m.Message, frozen=True):
    device: Device
    options: bytes | None


class ClblastPrograms(m.Message, frozen=True):
    programs: tuple[tuple[str, str, bytes, bytes], ...]  # routine, precision, source, options


TO_WORKER = (Probe, Compile, MakeLaunchCode, CompareBinaries, LearnClblast)
FROM_WORKER = (m.Devices, Compiled, ClblastPrograms, m.DriverFiles, m.Done, m.Failure)
