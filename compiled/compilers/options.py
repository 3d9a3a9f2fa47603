"""Compiler options, from the forms that users write to one list."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from compiled.errors import RequestError

GivenOptions = str | bytes | Sequence[str | bytes] | None
# A driver that ignores quotes would find another option in such a word.
HIDDEN_OPTION = re.compile(rb"\s(?:-[A-Za-z-]|@)|\0")


def split(options: GivenOptions) -> tuple[bytes, ...]:
    """A string is split as a shell would, which is also what PyOpenCL does."""
    if not options:
        return ()
    if isinstance(options, str | bytes):
        text = os.fsdecode(options)
        try:
            options = shlex.split(text) if any(c in text for c in "\"'\\") else text.split()
        except ValueError as error:
            raise RequestError(f"cannot split the options {text!r}: {error}") from None
    try:
        return tuple(map(os.fsencode, options))
    except TypeError:
        raise RequestError(f"options must be a string or a list of them: {options!r}") from None


def extend(given: tuple[bytes, ...], added: tuple[bytes, ...]) -> tuple[bytes, ...]:
    # A last option that lacks its value is the user's mistake, which an added one would hide.
    return given if given[-1:] in ((b"-D",), (b"-U",), (b"-I",)) else given + added


def show(options: Sequence[bytes]) -> str:
    return b" ".join(options).decode(errors="replace")
