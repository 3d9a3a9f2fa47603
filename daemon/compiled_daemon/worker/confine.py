"""Takes from a worker what a compiler does not need. See landlock(7) and seccomp(2)."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from compiled import compilers

_libc = ctypes.CDLL(None, use_errno=True)
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on all architectures
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE, _IOCTL = 1, 2, 4, 8, 1 << 14, 1 << 15
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_USE = _READ | _WRITE_FILE | _TRUNCATE | _IOCTL
_FILE_RIGHTS = _USE & ~_READ_DIR
_RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15}  # how many bits each knows; 16 from then on
# By machine: its audit number, and those of connect, ioprio_set and sched_setattr.
_MACHINES = {
    "x86_64": (0xC000003E, 42, 251, 314),
    "aarch64": (0xC00000B7, 203, 30, 274),
    "ppc64le": (0xC0000015, 328, 273, 355),
}
_IO_URING_SETUP = 425
USUAL_IO, _IDLE_IO = 0, 3

_SYSTEM = ("/usr", "/lib*", "/bin", "/sbin", "/nix/store", "/sys", "/proc")
_SETTINGS = ("/etc/ld.so.*", "/etc/OpenCL", "/etc/alternatives", "/etc/localtime")
_DISTRIBUTION = ("/etc/*-release", "/etc/debian_version")  # clang finds its headers by these
_DEVICES = ("null", "zero", "*random")


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    values = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = _libc.syscall(ctypes.c_long(number), *values)
    return result


def landlock_version() -> int:
    """0 if this kernel has none."""
    return max(0, _syscall(_CREATE_RULESET, None, 0, 1))


def yield_to_hits() -> None:
    """From Linux 6.12 on, a task with a long time slice gives way to one that wakes up with the
    usual slice, if that one has not had more than its share. Two steps of nice make that the rule.
    See sched_setattr(2)."""
    if (machine := _MACHINES.get(os.uname().machine)) and os.sched_getscheduler(0) == 0:
        nice = min(os.getpriority(os.PRIO_PROCESS, 0) + 2, 19)
        _syscall(machine[3], 0, struct.pack("IIQiIQQQ", 48, 0, 0, nice, 0, 100_000_000, 0, 0), 0)


def lower_priority() -> None:
    os.nice(15)
    set_io_class(_IDLE_IO)


def set_io_class(number: int) -> None:
    """Sets it for this process. See ioprio_set(2)."""
    if machine := _MACHINES.get(os.uname().machine):
        _syscall(machine[2], 1, 0, number << 13)


def confine(
    scratch: Path, driver_files: Iterable[bytes], hidden: Sequence[Path], *, landlock: bool = True
) -> None:
    """From now on this thread and what it starts can write only in `scratch`, read only the
    system's and the driver's software, never read `hidden`, and connect to nothing.

    Without `landlock`, only the last of these holds.
    """
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _forbid_connections()
    if not (landlock and (version := landlock_version())):
        return
    known = (1 << _RIGHTS_BY_ABI.get(version, 16)) - 1
    # File rights; TCP; and signals and abstract sockets outside the domain.
    handled = struct.pack("QQQ", known, 3 * (version >= 4), 3 * (version >= 6))
    ruleset = _check(_syscall(_CREATE_RULESET, handled, len(handled), 0))
    try:
        for folder in {each.resolve() for each in _software(driver_files)}:
            for path in _without(folder, [each.resolve() for each in hidden]):
                _allow(ruleset, path, _READ & known)
        nodes = [node for name in compilers.names() for node in compilers.get(name).device_nodes]
        # NVIDIA's driver names its threads through /proc/self.
        for path in *_matching(f"/dev/{name}" for name in (*_DEVICES, *nodes)), Path("/proc/self"):
            _allow(ruleset, path, _USE & known)
        _allow(ruleset, scratch, known)
        _check(_syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"cannot confine: {os.strerror(ctypes.get_errno())}")
    return result


def _matching(patterns: Iterable[str]) -> Iterator[Path]:
    return (Path(path) for pattern in patterns for path in glob.glob(pattern))


def _software(driver_files: Iterable[bytes]) -> Iterator[Path]:
    yield from _matching(_SYSTEM + _SETTINGS + _DISTRIBUTION)
    yield from map(Path, (sys.prefix, sys.base_prefix, *filter(None, sys.path)))
    # In an environment that is made of links, each package may lie anywhere.
    for name, module in list(sys.modules.items()):
        if "." not in name and (file := getattr(module, "__file__", None)):
            real = Path(file).resolve()
            yield real.parent if hasattr(module, "__path__") else real
    for name in "PATH", "LD_LIBRARY_PATH", "OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH", "PYOPENCL_HOME":
        for folder in os.environ.get(name, "").split(":"):
            if folder.startswith("/"):
                yield _installation(Path(folder))
    for file in driver_files:
        path = Path(os.fsdecode(file))
        yield from (_installation(each.parent) for each in (path, path.resolve()))
        yield path


def _installation(folder: Path) -> Path:
    """A driver's headers and bitcode lie beside its `lib`; a home folder is no installation."""
    for level in (folder, *folder.parents[:2]):
        prefix = level.parent
        if level.name in ("lib", "lib64", "bin") and len(prefix.parts) > 2:
            return folder if prefix == Path(os.path.expanduser("~")) else prefix
    return folder


def _without(folder: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """Rules can only allow, so a folder that holds something hidden is allowed piece by piece."""
    if any(folder.is_relative_to(each) for each in hidden):
        return
    if not any(each.is_relative_to(folder) for each in hidden):
        yield folder
        return
    with contextlib.suppress(OSError):
        for child in list(folder.iterdir()):
            if not child.is_symlink():
                yield from _without(child, hidden)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return
    rights &= -1 if os.path.isdir(path) else _FILE_RIGHTS
    _syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
    os.close(descriptor)


def _forbid_connections() -> None:
    """Over the daemon's socket, a worker would count as the daemon's owner."""
    if not (machine := _MACHINES.get(os.uname().machine)):
        return
    load, equal, at_least, give = 0x20, 0x15, 0x35, 0x06
    steps = [  # operation, steps to skip if true, and if false, operand
        (load, 0, 0, 4),
        (equal, 0, 5, machine[0]),  # calls in another architecture's numbers are refused
        (load, 0, 0, 0),
        (at_least, 3, 0, 0x40000000),
        (equal, 2, 0, machine[1]),
        (equal, 1, 0, _IO_URING_SETUP),
        (give, 0, 0, 0x7FFF0000),
        (give, 0, 0, 0x00050000 | errno.EACCES),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(2), program)
