"""Tells one machine's libraries, CPU and GPU from another's, for the keys of all adapters."""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Iterable
from typing import Any

from . import host

_LARGE_FILE = 8 << 20
_NOTES = 4  # the kind of segment that holds a build ID
_BUILD_ID = re.compile(rb"\x04\0\0\0([\x08-\x40])\0\0\0\x03\0\0\0GNU\0")
# The lines of /proc/cpuinfo from which a compiler chooses instructions, on x86 and on Arm.
_CPU_TRAITS = (
    *("vendor_id", "cpu family", "model", "flags"),
    *("CPU implementer", "CPU architecture", "CPU part", "Features"),
)


def mapped_files() -> list[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        rows = (line.rstrip("\n").split(maxsplit=5) for line in maps)
        return sorted({row[5] for row in rows if len(row) > 5})


def _build_id(path: str) -> tuple[str, int] | None:
    """Returns the digest that the linker has left in an ELF file, and the file's size."""
    with open(path, "rb") as file:
        if not (header := file.read(58)).startswith(b"\x7fELF\2\1"):
            return None
        table, size, count = struct.unpack("<32xQ14xHH", header)  # of the segments
        for at in range(table, table + size * count, size):
            kind, start, length = struct.unpack("<I4xQ16xQ", os.pread(file.fileno(), 40, at))
            notes = os.pread(file.fileno(), min(length, 4096), start) if kind == _NOTES else b""
            if note := _BUILD_ID.search(notes):
                return notes[note.end() :][: ord(note[1])].hex(), os.path.getsize(path)
    return None


def files(paths: Iterable[str]) -> list[object]:
    """Identifies each of the files that exists: a large one by its build ID, if it has one.

    A new container could not hash gigabytes of libraries in time.
    """
    sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    builds = {path: _build_id(path) for path, size in sizes.items() if size > _LARGE_FILE}
    digests = iter(host.digests(path for path in sizes if not builds.get(path)))
    return [builds.get(path) or next(digests) for path in sizes]


def loaded_libraries(*names: str) -> list[tuple[str, object]]:
    """Identifies each library of this process that has one of these names, such as "libcuda"."""
    pattern = re.compile(rf"({'|'.join(names)})\.so[.\d]*")
    found = ((pattern.fullmatch(os.path.basename(path)), path) for path in mapped_files())
    loaded = [(name[1], _build_id(path) or host.digests([path])) for name, path in found if name]
    return sorted(loaded, key=repr)


@functools.cache
def cpu(reason: str) -> list[str]:
    """Returns the CPU's model and flags. If they are not known, it raises with the reason."""
    with open("/proc/cpuinfo") as info:
        traits = {line for line in info if line.partition(":")[0].strip() in _CPU_TRAITS}
    if not any(each.startswith(("flags", "Features")) for each in traits):
        raise host.UnservedError(reason, "the features of this CPU are not known")
    return sorted(traits)


def gpu_model(devices: Any, index: int) -> list[str]:
    """Returns the GPU's name, and what tells its variants apart. `devices` is like `torch.cuda`."""
    properties = devices.get_device_properties(index)
    names = "name", "major", "minor", "multi_processor_count", "gcnArchName"
    return [str(getattr(properties, each, "")) for each in names]


@functools.cache
def gpu_driver() -> object:
    """Identifies NVIDIA's or AMD's driver, which the process must have loaded by now."""
    return loaded_libraries("libcuda", "libamdhip64")
