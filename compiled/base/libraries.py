"""Asks the dynamic linker which files the code in this process came from."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9
_libc = ctypes.CDLL(None)
_libc.dlopen.restype = ctypes.c_void_p


class _AddressInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in "bsa"))


def at(address: int) -> bytes:
    """The library that holds `address`, by the path it was loaded from; empty if none does."""
    info = _AddressInfo()
    if not _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info)) or not info.file:
        return b""
    file: bytes = info.file
    return os.path.abspath(file)


def holding(symbol: str, library: bytes | None) -> bytes:
    """The file that defines `symbol` for the loaded `library`: itself or one that it needs."""
    try:
        handle = ctypes.CDLL(os.fsdecode(library), mode=os.RTLD_NOLOAD) if library else _libc
        return at(ctypes.cast(handle[symbol], ctypes.c_void_p).value or 0)
    except (OSError, AttributeError):
        return b""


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
