"""Reads the files that the daemon names, with this process's rights and working folder."""

from __future__ import annotations

import errno
import os
import stat

from compiled.protocol.records import File

MAX_FILE = 256 << 20
ANY_KIND = b"/./."  # after a path: only say whether a file or a folder is there
_ABSENT = (errno.ENOENT, errno.ENOTDIR)


def read(path: bytes, piece: tuple[int, int] | None = None) -> File | None:
    try:
        if path.endswith(ANY_KIND):
            return File() if os.path.exists(path.removesuffix(ANY_KIND)) else None
        # Look before opening: to open a pipe or a device can block or have effects.
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return None  # as for a compiler, which goes on searching
        if not stat.S_ISREG(status.st_mode):
            return File(error="not a regular file")
        if status.st_size > MAX_FILE and not piece:
            return File(error=f"larger than {MAX_FILE >> 20} MiB")
        with open(path, "rb") as file:
            offset, length = piece or (0, -1)
            file.seek(offset)
            return File(file.read(length), status.st_dev, status.st_ino)
    except OSError as error:
        return None if error.errno in _ABSENT else File(error=error.strerror or "unreadable")
    except ValueError:
        return File(error="its name holds a NUL byte")
