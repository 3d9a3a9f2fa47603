"""The values that messages carry."""

from __future__ import annotations

import msgspec


class Record(msgspec.Struct, frozen=True):
    """A msgpack map. Readers ignore keys they do not know, so fields can be added."""


class Device(Record, frozen=True):
    """Something to compile for."""

    backend: str
    name: str
    vendor: str
    type: str  # gpu | cpu | accelerator | other
    architecture: str
    platform: str
    platform_version: str
    driver_version: str
    version: str
    index: int  # its place on its platform
    slot: str  # tells it from its twins
    precisions: tuple[str, ...]
    library: bytes  # the driver's file
    files: tuple[bytes, ...]  # the files that make up the compiler
    traits: tuple[str, ...]  # capabilities that the compiler sees
    # The daemon fills in the rest.
    id: str = ""  # such as "opencl:0"
    driver: str = ""  # digest of the compiler build
    kind: str = ""  # equal for devices that can share binaries


class DeviceRef(Record, frozen=True):
    """A device as an application that has loaded the driver sees it."""

    name: str
    version: str
    driver_version: str
    platform_version: str
    index: int
    library: bytes
    library_size: int


class KernelInfo(Record, frozen=True):
    """What a source build knows of a kernel and a binary may have lost."""

    name: str
    attributes: str = ""


class File(Record, frozen=True):
    """A file as its reader saw it. `error` says why one that exists could not be read."""

    content: bytes = b""
    device: int = 0
    inode: int = 0
    error: str = ""


class Routine(Record, frozen=True):
    """A named program with the ways to build it. Paths are absolute."""

    name: str
    sources: tuple[bytes, ...]
    folder: bytes
    backend: str = "opencl"
    precisions: tuple[str, ...] = ()
    options: tuple[bytes, ...] = ()
    variants: tuple[tuple[bytes, ...], ...] = ()
    devices: tuple[str, ...] = ()
    parameters: dict[str, int] = {}
    search: dict[str, tuple[int, ...]] = {}


class Query(Record, frozen=True):
    """Picks cache entries. Fields that are left out match all."""

    cache: str | None = None  # binary | program
    digest: str | None = None  # or its beginning
    device: DeviceRef | str | None = None
    routine: str | None = None
    precision: str | None = None
    context: str | None = None


class CacheEntry(Record, frozen=True):
    """One line of a cache's listing."""

    cache: str
    digest: str
    backend: str
    device: str
    routines: tuple[str, ...] = ()
    precision: str = ""
    kernels: tuple[str, ...] = ()
    size: int = 0
    seconds: float = 0.0  # what the build took
    used: float = 0.0  # Unix time
    context: str = ""
    options: str = ""
    state: str = "ready"  # building | ready | failed


class Outcome(Record, frozen=True):
    """What became of one program in a prewarm."""

    routine: str
    precision: str
    variant: str
    device: str
    status: str  # compiled | cached | skipped | failed
    seconds: float = 0.0
    detail: str = ""
