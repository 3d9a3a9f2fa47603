"""Frees the daemon of the state of the process that happened to start it."""

from __future__ import annotations

import contextlib
import operator
import os
import resource
import signal
from pathlib import Path

from compiled_daemon.model import resources
from compiled_daemon.worker import confine

_USUAL_STACK = 8 << 20
_MOST_FILES = 65536
_ENOUGH_PROCESSES = 4096
_FIRST_TO_BE_KILLED = 500  # Desktop sessions give their processes an oom_score_adj of up to 300.


def reset_signals() -> None:
    """A mask, and which signals are ignored, pass from a process to all that it starts."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python's own two
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_FILES), hard))


def reset_limits() -> None:
    """Undoes a client's soft limits. Its hard ones stay, until the daemon makes way for another."""
    for kind in *resources.KINDS, resource.RLIMIT_NPROC:
        _, hard = resource.getrlimit(kind)
        usual = min(_USUAL_STACK, resources.own(kind)[1])
        resource.setrlimit(kind, (usual if kind == resource.RLIMIT_STACK else hard, hard))
    confine.set_io_class(confine.USUAL_IO)
    os.umask(os.umask(0o077) & 0o077)  # Its owner must be able to use what it writes.


def share_cpus(pid: int) -> bool:
    """Lets the daemon and its workers use a client's CPUs too. Returns whether any was new.

    An MPI rank is often bound to one core, and its daemon serves the whole node.
    """
    with contextlib.suppress(OSError):
        own = os.sched_getaffinity(0)
        if not (cpus := own | os.sched_getaffinity(pid)) - own:
            return False
        os.sched_setaffinity(0, cpus)
        if os.sched_getaffinity(0) != own:  # A cgroup can forbid them.
            _set_affinity(os.getpid(), cpus)
            return True
    return False


def _set_affinity(pid: int | str, cpus: set[int]) -> None:
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread.name), cpus)
            for child in (thread / "children").read_text().split():
                _set_affinity(child, cpus)


def is_freer(pid: int) -> bool:
    """Whether a daemon that this client started would have looser hard limits or a higher priority,
    and be worse off in none of these."""
    with contextlib.suppress(OSError):
        theirs, own = _freedoms(pid), _freedoms(os.getpid())
        return theirs != own and all(map(operator.ge, theirs, own))
    return False


def _freedoms(pid: int) -> list[int]:
    """Returns what a process hands down and its heirs cannot raise. Higher numbers are freer."""

    def hard(kind: int) -> int:
        return (resources.of(pid, kind) or resources.own(kind))[1]

    return [
        -os.getpriority(os.PRIO_PROCESS, pid),
        os.sched_getscheduler(pid) != os.SCHED_IDLE,
        int(Path(f"/proc/{pid}/oom_score_adj").read_text()) < _FIRST_TO_BE_KILLED,
        min(hard(resource.RLIMIT_NOFILE), _MOST_FILES),
        min(hard(resource.RLIMIT_NPROC), _ENOUGH_PROCESSES),
        *map(hard, resources.KINDS),
    ]
