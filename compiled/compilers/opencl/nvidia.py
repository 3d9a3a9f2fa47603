"""What is particular to NVIDIA's OpenCL driver.

Its binaries are PTX, which it compiles again when they are loaded, unless its own cache has the
result. That cache names a file after a hash of the file's key, and checks the key when it reads it.
"""

from __future__ import annotations

import os
import shutil
import struct
from pathlib import Path

PLATFORM = "NVIDIA CUDA"
CACHE = ("CUDA_CACHE_PATH=", "HOME=/.nv/ComputeCache")
CACHE_OFF = b"CUDA_CACHE_DISABLE="
_HEAD = struct.Struct("<IQQQ")  # a version, the sizes of the key and of the data, a hash


def prepare(scratch: Path) -> None:
    os.environ.update(
        CUDA_CACHE_PATH=str(scratch / "nvidia"),
        # A worker launches nothing, and with one queue a context starts four times sooner.
        CUDA_DEVICE_MAX_CONNECTIONS="1",
    )


def compiled_ptx(scratch: Path, binary: bytes) -> dict[str, bytes]:
    """The files of the worker's cache that hold the machine code for this PTX."""
    ptx, found = binary.rstrip(b"\0\n"), {}
    for path in (scratch / "nvidia").glob("?/?/*"):
        content = path.read_bytes()
        if cubin_in(content) and ptx in content:
            found[str(path.relative_to(scratch / "nvidia"))] = content
    return found


def cubin_in(content: bytes) -> bytes:
    """Empty if the file holds none, or has an unknown layout."""
    if len(content) < _HEAD.size:
        return b""
    _, key, size, _ = _HEAD.unpack_from(content)
    data = content[_HEAD.size + key :]
    return data if len(data) == size and data.startswith(b"\x7fELF") else b""


def empty_cache(scratch: Path) -> None:
    for folder in (scratch / "nvidia").glob("?"):
        shutil.rmtree(folder, ignore_errors=True)
