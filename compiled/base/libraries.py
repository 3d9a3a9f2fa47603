"""Asks the dynamic linker which files the code in this process came from."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9
_CODE = re.compile(rb"(?m)^(\w+)-(\w+) r.x[^/\n]*(/.*)")  # a line of /proc/self/maps
_libc = ctypes.CDLL(None)
_libc.dlopen.restype = ctypes.c_void_p


class _AddressInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in "bsa"))


def name_at(address: int) -> bytes:
    """Returns the name by which the library at `address` was loaded, or nothing if none is
    there."""
    info = _AddressInfo()
    return (
        bytes(info.file or b"")
        if _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info))
        else b""
    )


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
    """Returns the files that are mapped at these addresses, by the kernel's names for them.

    Those are absolute, and end with " (deleted)" if the file was replaced after it was loaded.
    """
    found = dict.fromkeys(filter(None, addresses), b"")
    with open("/proc/self/maps", "rb") as maps:
        for start, end, path in _CODE.findall(maps.read()):
            inside = (each for each in found if int(start, 16) <= each < int(end, 16))
            found.update(dict.fromkeys(inside, path))
    return list(dict.fromkeys(filter(None, found.values())))


def mapped(name: bytes) -> list[bytes]:
    """The loaded files whose name matches the pattern `name`."""
    with open("/proc/self/maps", "rb") as maps:
        paths = {line[line.find(b"/") :].rstrip(b"\n") for line in maps if b"/" in line}
    return sorted(path for path in paths if re.match(name, os.path.basename(path)))


def loads(path: Path) -> bool:
    handle = _libc.dlopen(os.fsencode(path), os.RTLD_NOW)
    return bool(handle) and _libc.dlclose(ctypes.c_void_p(handle)) == 0


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, _SIGKILL)
