"""Asks the dynamic linker which files the code in this process came from."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG, _PR_GET_CHILD_SUBREAPER, _SIGKILL = 1, 37, 9
_libc = ctypes.CDLL(None)
_libc.dlopen.restype = ctypes.c_void_p


class _AddressInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        *((name, ctypes.c_size_t) for name in ("base", "symbol", "address")),
    )


def _info(address: int) -> _AddressInfo:
    info = _AddressInfo()
    return info if _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info)) else _AddressInfo()


def name_at(address: int) -> bytes:
    """Returns the name by which the library at `address` was loaded, or nothing if none is
    there."""
    return bytes(_info(address).file or b"")


def at(address: int) -> bytes:
    """The same as an absolute path."""
    name = name_at(address)
    return name and os.path.abspath(name)


def holding(symbol: str, library: bytes | None) -> bytes:
    """Returns the file that defines `symbol` for the loaded `library`: itself, or one it needs."""
    return at(address_of(symbol, library))


def address_of(symbol: str, library: bytes | None) -> int:
    """Returns 0 if `library` is not loaded, or has no such symbol. This loads nothing."""
    try:
        handle = ctypes.CDLL(os.fsdecode(library), mode=os.RTLD_NOLOAD) if library else _libc
        return ctypes.cast(handle[symbol], ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


def mapped_at(addresses: Iterable[int]) -> list[bytes]:
    """Returns the libraries that hold these addresses, by the kernel's names for them.

    Those are absolute, and end with " (deleted)" if the file was replaced after it was loaded.
    """
    with open("/proc/self/maps", "rb") as file:
        maps = b"\n" + file.read()
    found = []
    for base in filter(None, (_info(each).base for each in addresses)):
        line = maps.partition(b"\n%08x-" % base)[2].partition(b"\n")[0]
        found += line.split(maxsplit=5)[5:]
    return list(dict.fromkeys(found))


def mapped(name: bytes) -> list[bytes]:
    """The loaded files whose name matches the pattern `name`."""
    with open("/proc/self/maps", "rb") as maps:
        paths = {line[line.find(b"/") :].rstrip(b"\n") for line in maps if b"/" in line}
    return sorted(path for path in paths if re.match(name, os.path.basename(path)))


def describe(path: bytes) -> dict[str, Any]:
    """Returns the fields of the protocol's `LoadedFile` for the library at `path`."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return {"path": path, "size": -1}
    modified = max(0, status.st_mtime_ns // 10**9)
    return {"path": path, "size": status.st_size, "modified": modified, "inode": status.st_ino}


def loads(path: Path) -> bool:
    handle = _libc.dlopen(os.fsencode(path), os.RTLD_NOW)
    return bool(handle) and _libc.dlclose(ctypes.c_void_p(handle)) == 0


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, _SIGKILL)


def adopts_orphans() -> bool:
    """Whether this process was made a subreaper, which the program that it becomes is too."""
    _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(answer := ctypes.c_int()))
    return bool(answer.value)
