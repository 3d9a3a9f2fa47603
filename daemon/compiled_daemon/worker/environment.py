"""A worker's environment, which is built from a list and from its caller's variables."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from compiled.base import python
from compiled.compilers.interface import Environment

# The interpreter needs these of the daemon's. No compiler reads them.
_INHERITED = (*python.NEEDED, "PYTHONPATH", "PYTHONSAFEPATH", "COMPILED_IMPORT_PATH")


def worker_environment(
    own: Mapping[bytes, bytes], wanted: Environment, scratch: Path, *, lend_libraries: bool
) -> dict[bytes, bytes]:
    """With `lend_libraries`, the daemon's library folders are searched after the caller's."""
    result = {name: own[name] for name in map(os.fsencode, _INHERITED) if name in own}
    result.update(item.partition(b"=")[::2] for item in wanted)
    folders = result.pop(b"LD_LIBRARY_PATH", b"").split(b":")
    if lend_libraries:
        folders += own.get(b"LD_LIBRARY_PATH", b"").split(b":")
    if joined := b":".join(each for each in folders if each.startswith(b"/")):
        result[b"LD_LIBRARY_PATH"] = joined
    result[b"PATH"] = search_path(own)
    result[b"TMPDIR"] = result[b"XDG_CACHE_HOME"] = bytes(scratch)
    ones = b"OPENBLAS_NUM_THREADS", b"COMPILED_DISABLE", b"PYOPENCL_NO_CACHE"
    return result | dict.fromkeys(ones, b"1")


def search_path(own: Mapping[bytes, bytes]) -> bytes:
    """Returns the PATH of a worker, on which PoCL looks for `ld`."""
    folders = *own.get(b"PATH", b"").split(b":"), *os.fsencode(python.SYSTEM_PATH).split(b":")
    return b":".join(each for each in dict.fromkeys(folders) if each.startswith(b"/"))
