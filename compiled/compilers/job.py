"""What a compiler is asked to build."""

import msgspec


class Job(msgspec.Struct, frozen=True, omit_defaults=True):
    """A source with its options and a copy of its headers, so that it needs only a compiler.

    Paths are relative to an empty folder. The encoding is hashed into the key, names included:
    never rename a field, and give a new one a default that keeps the old meaning.
    """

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
