"""Puts files that a worker's driver made into this process's driver cache.

A driver that finds them there does not compile a loaded binary again.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Sequence

# A kernel's name is part of a path, and may be any identifier. A range of all characters beyond
# ASCII would take ten milliseconds to compile, so the pattern names those that it is not.
_LETTER = r"(?:[\w$]|[^\0-\x7f])"
_NAME = rf"{_LETTER}(?:{_LETTER}|[.-])*+"
_PLAIN = rf"{_NAME}(?:/{_NAME})+"


def is_plain(path: str) -> bool:
    return bool(re.fullmatch(_PLAIN, path))


def folder(rules: Sequence[str]) -> str:
    """Each rule is VARIABLE=ending, and the first whose variable is set holds."""
    from compiled.base import environ

    for name, _, ending in (rule.partition("=") for rule in rules):
        if value := environ.get(name):
            return value + ending
    return ""


def missing(root: str, paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        p for p in paths if root and not os.access(os.fsencode(root) + b"/" + p.encode(), os.F_OK)
    )


def store(root: str, files: Iterable[tuple[str, bytes]]) -> None:
    """Whole or not at all. Without a file, the driver only does the work itself."""
    for path, content in files:
        if not (content and is_plain(path)):
            continue
        target, partial = os.fsencode(root) + b"/" + path.encode(), b""
        try:
            os.makedirs(root, mode=0o700, exist_ok=True)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=os.path.dirname(target))
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(partial, target)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
