"""Compiler options, from the forms that users write to one list."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from compiled.errors import RequestError

GivenOptions = str | bytes | Sequence[str | bytes] | None
Defines = Mapping[str, object]
# A driver that ignores quotes would find another option in such a word.
HIDDEN_OPTION = re.compile(rb"\s(?:-[A-Za-z-]|@)|\0")


def split(options: GivenOptions) -> tuple[bytes, ...]:
    """A string is split as a shell would, which is also what PyOpenCL does."""
    if not options:
        return ()
    if isinstance(options, str | bytes):
        text = os.fsdecode(options)
        options = _split_quoted(text) if any(c in text for c in "\"'\\") else text.split()
    try:
        return tuple(map(os.fsencode, options))
    except TypeError:
        raise RequestError(f"options must be a string or a list of them: {options!r}") from None


def _split_quoted(text: str) -> list[str]:
    import shlex

    try:
        return shlex.split(text)
    except ValueError as error:
        raise RequestError(f"cannot split the options {text!r}: {error}") from None


def defined(defines: Defines | None) -> tuple[bytes, ...]:
    """Returns one -D for each. True and False are 1 and 0, and None gives a name no value."""
    if not isinstance(defines, Mapping | None):
        raise RequestError(f"`defines` must map names to values, unlike {defines!r}")
    words = []
    for name, value in (defines or {}).items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise RequestError(f"the define {name!r} is not a C identifier")
        value = getattr(value, "item", lambda value=value: value)()  # NumPy's scalars
        text = "" if value is None else f"={int(value) if isinstance(value, bool) else value}"
        words.append(os.fsencode(f"-D{name}{text}"))
    return tuple(words)


def extend(given: tuple[bytes, ...], added: tuple[bytes, ...]) -> tuple[bytes, ...]:
    # A last option that lacks its value is the user's mistake, which an added one would hide.
    return given if given[-1:] in ((b"-D",), (b"-U",), (b"-I",)) else given + added


def show(options: Sequence[bytes]) -> str:
    return b" ".join(options).decode(errors="replace")
