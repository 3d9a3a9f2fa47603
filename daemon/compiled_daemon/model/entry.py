"""An entry: a binary with all that a hit must reproduce."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from compiled.compilers.driver_cache import is_plain
from compiled.protocol.records import KernelInfo, Record
from compiled_daemon.model.caller import OWNER, SHARED


class Label(Record, frozen=True):
    """Who asked for an entry, and under what name."""

    uid: int
    routine: str = ""
    precision: str = ""


class Meta(Record, frozen=True):
    """All of an entry but its large parts. It is stored, so its fields keep their names."""

    digest: str
    backend: str
    device: str
    kind: str
    log: bytes = b""
    kernels: tuple[KernelInfo, ...] = ()
    seconds: float = 0.0
    labels: tuple[Label, ...] = ()
    lowered: dict[str, str] = {}
    files: dict[str, int] = {}  # for the caller's driver cache: path and size
    launch_folder: str = ""
    native: bool | None = None  # whether the cubin in `files` passed its check, once it had one
    link_options: bytes = b""
    outputs: dict[str, int] = {}  # the named parts of the binary, with their sizes
    # For a value that a caller made: the one user who may get it, or SHARED for the daemon's owner,
    # who has other numbers on other machines.
    made_by: int | None = None
    manifest: bytes = b""  # as msgpack, if the headers were observed
    listed_under: str = ""  # the digest of the same request without the files that it reads
    # In place of `outputs`, after a compile that failed. A release that does not know of these then
    # finds no outputs, and its caller compiles.
    failed_outputs: dict[str, int] = {}

    @property
    def launches(self) -> tuple[str, ...]:
        """The paths of the launch code within its folder, which hold for any version of PoCL."""
        inside = self.launch_folder + "/"
        return tuple(path.removeprefix(inside) for path in self.files if path.startswith(inside))

    def is_for(self, uid: int) -> bool:
        return self.made_by in (None, maker_of(uid))


def maker_of(uid: int) -> int:
    return SHARED if uid == OWNER else uid


class Extent(NamedTuple):
    """Where a large value lies. It is the end of its entry's file, and is never held in memory."""

    path: str
    size: int
    checked: tuple[int, int]  # the file's inode and change time when its checksum was last right


class Entry(NamedTuple):
    meta: Meta
    binary: bytes
    files: Mapping[str, bytes] = {}
    large: Extent | None = None  # in place of `binary`

    @property
    def size(self) -> int:
        parts = self.binary, self.meta.log, self.meta.manifest
        return sum(map(len, parts)) + sum(self.meta.files.values()) + 512

    def with_meta(self, **changes: object) -> Entry:
        return self._replace(meta=msgspec.structs.replace(self.meta, **changes))

    def with_labels(self, labels: tuple[Label, ...]) -> Entry:
        return self.with_meta(labels=labels)

    def with_launch_code_of(self, other: Entry) -> Entry | None:
        """Adds the launch code of another build of this program. Returns None if none is new."""
        same = self.meta.launch_folder and self.meta.launch_folder == other.meta.launch_folder
        return self.with_files(other.files) if same and other.files.keys() - self.files else None

    def with_files(self, added: Mapping[str, bytes]) -> Entry:
        """A path that would make the stored entry unreadable is left out."""
        files = {**self.files, **{path: added[path] for path in added if is_plain(path)}}
        sizes = {path: len(content) for path, content in files.items()}
        return self._replace(files=files).with_meta(files=sizes)
