"""The limits that the kernel sets for a process, such as those of the shell's `ulimit`."""

from __future__ import annotations

import contextlib
import resource
import sys

UNLIMITED = sys.maxsize
# Those that can fail a compile, with the options by which `ulimit` knows them.
KINDS = {
    resource.RLIMIT_FSIZE: "-f",
    resource.RLIMIT_AS: "-v",
    resource.RLIMIT_DATA: "-d",
    resource.RLIMIT_CPU: "-t",
    resource.RLIMIT_STACK: "-s",
}


def own(kind: int) -> tuple[int, int]:
    """Returns this process's soft and hard limit, which its workers inherit."""
    return _comparable(resource.getrlimit(kind))


def of(pid: int, kind: int) -> tuple[int, int] | None:
    """Returns None if the process cannot be seen, as when it runs in another container."""
    with contextlib.suppress(OSError):
        return _comparable(resource.prlimit(pid, kind)) if pid else None
    return None


def stack_of(pid: int) -> int:
    """Returns the stack limit of a caller if it is higher than a worker's, and else 0."""
    theirs = of(pid, resource.RLIMIT_STACK)
    return theirs[0] if theirs and theirs[0] > own(resource.RLIMIT_STACK)[0] else 0


def tighter_than(pid: int) -> list[str]:
    """Names the limits, the stack's aside, that a worker has and this caller may not have."""
    return [
        f"ulimit {option}"
        for kind, option in KINDS.items()
        if kind != resource.RLIMIT_STACK and own(kind)[0] < (of(pid, kind) or [UNLIMITED])[0]
    ]


def _comparable(limits: tuple[int, int]) -> tuple[int, int]:
    soft, hard = (UNLIMITED if each < 0 else each for each in limits)
    return soft, hard
