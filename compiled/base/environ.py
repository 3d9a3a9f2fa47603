"""The environment as C code sees it, and so as a driver does.

`os.environ` is a copy, which lacks what C code has set since Python started.
"""

from __future__ import annotations

import ctypes
import itertools
import os

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_libc = ctypes.PyDLL(None)  # Its calls keep the interpreter's lock, so no thread changes a value.
_libc.getenv.restype = ctypes.c_char_p
_strings = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ")
_address = ctypes.c_size_t.in_dll(_libc, "environ")


def get(name: str) -> str:
    return os.fsdecode(_libc.getenv(os.fsencode(name)) or b"")


class Selection:
    """The variables whose names begin with one of some prefixes."""

    def __init__(self, prefixes: tuple[bytes, ...]) -> None:
        self._prefixes = prefixes
        # The array's address and its pointers, and the chosen items by their place in it.
        self._last: tuple[int, bytes, dict[int, bytes]] = 0, b"", {}

    def now(self) -> tuple[bytes, ...]:
        """Returns NAME=value for each. This is quick as long as the environment stays the same."""
        address, pointers, chosen = self._last
        if not _address.value:  # The application has cleared its environment.
            return ()
        if (
            address != _address.value
            or ctypes.string_at(address, len(pointers)) != pointers
            or any(_strings[place] != item for place, item in chosen.items())
        ):
            items = list(itertools.takewhile(lambda each: each is not None, iter(_strings)))
            chosen = {n: item for n, item in enumerate(items) if item.startswith(self._prefixes)}
            address = _address.value
            self._last = address, ctypes.string_at(address, (len(items) + 1) * _POINTER), chosen
        return tuple(chosen.values())
