"""How many builds this process may run at once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path


def cpus(proc: Path = Path("/proc/self"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that it may run on, or fewer if a cgroup above it has a quota."""
    return max(1, min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas(proc, mount))]))


def _quotas(proc: Path, mount: Path) -> Iterator[float]:
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container the mount shows only the end of the path, so each level is tried.
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = mount / controllers / level
            if controllers:
                words = [_read(folder / f"cpu.cfs_{each}_us") for each in ("quota", "period")]
            else:
                words = _read(folder / "cpu.max").split()
            if len(words) == 2 and all(word.isdigit() for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
