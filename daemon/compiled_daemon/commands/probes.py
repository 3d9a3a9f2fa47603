"""Asks a command's caller about thousands of paths in one message.

A probe is a letter, a path and a NUL. layer/commands/probes.c answers each with its stamp, mode and
flags, and then adds the texts that some of them ask for:

    r   what is there, if anything
    e   the same, and the real path if it ends in a symbolic link
    p   the same, and the real path in any case
    l   the same, and the names in that folder
    s   whether the file holds the text of the last `n`, outside the preprocessor's line markers
    g   the lines that hold that text, each after the line marker that says where it came from,
        and with the next character of the code
"""

from __future__ import annotations

import functools
import stat
import struct
from collections.abc import Iterable, Sequence

from cachetools import LRUCache

from compiled.errors import ProtocolError, UnservableError
from compiled_daemon.headers.file_digests import FileDigests
from compiled_daemon.model.caller import Caller

_ANSWER = struct.Struct("=40sII")
STAMP = struct.Struct(
    "=QQQqq"
)  # device, inode, size, and the times of change of content and status
_CERTAIN, _HAS_TEXT, _HOLDS_NEEDLE = 1, 2, 4
_MOST_STAMPS = 1 << 18


class Answers:
    def __init__(self, content: bytes, size: int) -> None:
        self.content = content
        self.texts = content[size:]  # each ends in a NUL
        self._size = size

    @functools.cached_property
    def found(self) -> list[tuple[bytes, int, int]]:
        """The stamp, mode and flags of each."""
        return list(_ANSWER.iter_unpack(memoryview(self.content)[: self._size]))


def joined(probes: Iterable[bytes]) -> bytes:
    return b"".join(each + b"\0" for each in probes)


async def ask(caller: Caller, probes: bytes) -> Answers:
    content, size = await caller.probe(probes), probes.count(0) * _ANSWER.size
    if len(content) < size:
        raise ProtocolError("some probes have no answer")
    return Answers(content, size)


async def any_holds(caller: Caller, needle: bytes, paths: Sequence[bytes]) -> bool:
    answers = await ask(caller, joined([b"n" + needle, *(b"s" + each for each in paths)]))
    return any(flags & _HOLDS_NEEDLE or not mode for _, mode, flags in answers.found[1:])


async def lines_with(
    caller: Caller, needle: bytes, paths: Sequence[bytes]
) -> set[tuple[bytes, bytes]] | None:
    """Returns each line after its line marker, or None if the caller cannot tell them all."""
    answers = await ask(caller, joined([b"n" + needle, *(b"g" + each for each in paths)]))
    if any(flags & (_HAS_TEXT | _HOLDS_NEEDLE) != _HAS_TEXT for *_, flags in answers.found[1:]):
        return None
    lines = answers.texts.replace(b"\0", b"").split(b"\n")
    return set(zip(lines[::2], lines[1::2], strict=False))


class Findings:
    def __init__(self, digests: FileDigests) -> None:
        self._digests = digests
        # By user and stamp. A hit looks thousands up, so these are plain dicts.
        self._known: dict[int, dict[bytes, bytes]] = {}
        # The answers for which a manifest has held, so that further ranks need not compare each.
        self.held: LRUCache[object, bool] = LRUCache(4096)

    def are_certain(self, caller: Caller, answers: Answers) -> bool:
        """Whether equal answers stand for equal contents."""
        known = self._known.get(caller.uid, {})
        return all(stamp in known for stamp, mode, _ in answers.found if stat.S_ISREG(mode))

    async def contents(self, caller: Caller, probes: bytes, answers: Answers) -> list[bytes]:
        """Returns the digest of each file, and nothing for whatever else was found."""
        known = self._known.setdefault(caller.uid, {})
        digests = [known.get(stamp, b"") for stamp, _, _ in answers.found]
        new = [
            n for n, each in enumerate(answers.found) if not digests[n] and stat.S_ISREG(each[1])
        ]
        if not new:
            return digests
        if len(known) > _MOST_STAMPS:
            known.clear()
        paths = probes.split(b"\0")
        files = await self._digests.of(caller, [paths[n][1:] for n in new])
        for n, file in zip(new, files, strict=True):
            stamp, _, flags = answers.found[n]
            if not (file and file.digest):
                text = f"the file {paths[n][1:].decode(errors='replace')} cannot be read"
                raise UnservableError(text, reason="unreadable-header")
            digests[n] = file.digest
            if flags & _CERTAIN and file.stamp == stamp:
                known[stamp] = file.digest
        return digests


def facts(answers: Answers, contents: Sequence[bytes], texts: Iterable[bytes]) -> list[object]:
    """Returns all that a compiler can tell of what each probe found.

    It notices which paths lead to one file or folder. For `#pragma once`, GCC also takes two files
    for one if they have the same content, and were changed in the same second.
    """
    first: dict[object, int] = {}
    found: list[object] = []
    texts, unpack = iter(texts), STAMP.unpack
    for number, (stamp, mode, flags) in enumerate(answers.found):
        if mode <= 1:
            found.append(mode)
            continue
        text, twin = (
            next(texts, b"") if flags & _HAS_TEXT else None,
            first.setdefault(stamp[:16], number),
        )
        if content := contents[number]:
            _, _, size, modified, _ = unpack(stamp)
            copy = first.setdefault((content, size and modified // 1_000_000_000), number)
            found.append((content, mode & 0o111 != 0, size and twin, copy, text))
        else:
            found.append((stat.S_IFMT(mode), twin, text))
    return found
