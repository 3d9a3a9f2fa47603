"""The two kinds of worker. Their methods block, and executor threads call them."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from compiled import compilers
from compiled.base.units import show_size
from compiled.compilers.interface import Environment
from compiled.config import Limits
from compiled.errors import BuildLimitError, CompilerCrashError
from compiled.protocol import codec
from compiled.protocol import messages as m
from compiled_daemon.model.target import Profile
from compiled_daemon.worker.compiler import Compiler
from compiled_daemon.worker.messages import FROM_WORKER, LearnClblast, Probe

_LOOK_SECONDS = 0.1
_START_SECONDS = 60  # for a probe, which no build's limit should cut short
_PAGE = os.sysconf("SC_PAGE_SIZE")
_NOT_INHERITED = (b"OPENCL_LAYERS", b"COMPILED_", b"NOTIFY_SOCKET", b"LISTEN_", b"CREDENTIALS_")


class Worker(Protocol):
    def call(self, message: m.Message, limits: Limits) -> m.Message: ...
    def worn_out(self, limits: Limits) -> bool: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


def worker_environment(own: Mapping[bytes, bytes], wanted: Environment) -> dict[bytes, bytes]:
    """The daemon's environment, with the client's values for all that drivers read."""
    dropped = (*compilers.all_variables(), *_NOT_INHERITED)
    result = {name: value for name, value in own.items() if not name.startswith(dropped)}
    result.update(item.partition(b"=")[::2] for item in wanted)
    # The interpreter itself may need the daemon's folders.
    paths = (each.get(b"LD_LIBRARY_PATH") for each in (result, own))
    if joined := b":".join(dict.fromkeys(filter(None, paths))):
        result[b"LD_LIBRARY_PATH"] = joined
    ones = b"OPENBLAS_NUM_THREADS", b"COMPILED_DISABLE", b"PYOPENCL_NO_CACHE"
    return result | dict.fromkeys(ones, b"1")


def _resident(pid: int | str) -> int:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/statm") as file:
        return int(file.read().split()[1]) * _PAGE
    return 0


class ProcessWorker:
    """A process that starts at the first call."""

    def __init__(
        self, profile: Profile, parent: Path, own: Mapping[bytes, bytes], hidden: Sequence[Path]
    ) -> None:
        self._hidden = hidden
        self._profile = profile
        self._parent = parent
        self._own = own
        self._scratch: Path | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._link, self._far_end = socket.socketpair()
        self._decoder = codec.Decoder(FROM_WORKER)
        self._builds = 0
        self._first_size = self._size = 0

    def _start(self) -> subprocess.Popen[bytes]:
        self._parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._scratch = scratch = Path(tempfile.mkdtemp(dir=self._parent))
        profile = self._profile
        command = [sys.executable, "-P", "-m", "compiled_daemon.worker"]
        if profile.background:
            command.append("--background")
        command += (f"--hide={path}" for path in self._hidden)
        command += [profile.backend, str(scratch), os.fsdecode(profile.library)]
        environment = worker_environment(self._own, profile.environment)
        with open(scratch / "output", "ab") as output, self._far_end:
            return subprocess.Popen(
                command,
                stdin=self._far_end.fileno(),
                stdout=output,
                stderr=output,
                cwd=scratch,
                env=environment | dict.fromkeys((b"TMPDIR", b"XDG_CACHE_HOME"), bytes(scratch)),
                process_group=0,  # so that its linker dies with it, and Ctrl-C spares it
            )

    def call(self, message: m.Message, limits: Limits) -> m.Message:
        if self._process is None:
            self._process = self._start()
        assert self._scratch
        os.truncate(self._scratch / "output", 0)  # what another build printed is not this one's
        building = not isinstance(message, Probe | LearnClblast)
        deadline = time.monotonic() + (limits.build_time if building else _START_SECONDS)
        unsent = memoryview(codec.encode(1, message))
        poller = select.poll()
        while not (frame := self._decoder.next()):
            poller.register(self._link, select.POLLIN | (select.POLLOUT if unsent else 0))
            pause = max(0.0, min(_LOOK_SECONDS, deadline - time.monotonic()))
            for _, events in poller.poll(1000 * pause):
                try:
                    if events == select.POLLOUT:
                        unsent = unsent[self._link.send(unsent, socket.MSG_DONTWAIT) :]
                    elif data := self._link.recv(1 << 20):
                        self._decoder.feed(data)
                    else:
                        raise ConnectionResetError
                except ConnectionError:
                    raise self._crash() from None
            self._enforce(limits, deadline, building)
        if not isinstance(frame.message, m.Message):
            raise frame.message
        if building:
            self._builds += 1
            self._first_size = self._first_size or self._size
        return frame.message

    def _enforce(self, limits: Limits, deadline: float, building: bool) -> None:
        assert self._process
        pid, children = self._process.pid, []
        with contextlib.suppress(OSError):
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        self._size = _resident(pid) or self._size
        if building and max([self._size, *map(_resident, children)]) > limits.build_memory:
            what, key = f"memory limit of {show_size(limits.build_memory)}", "memory"
        elif time.monotonic() > deadline:
            what, key = (
                f"time limit of {limits.build_time if building else _START_SECONDS:g} s",
                "time",
            )
        else:
            return
        self.kill()
        raise BuildLimitError(
            f"the compiler was stopped at the {what}; `build_{key}` under [limits] raises it",
            reason=f"{key}-limit",
        )

    def _crash(self) -> CompilerCrashError:
        assert self._process and self._scratch
        self.kill()
        status = self._process.wait()
        how = f"exit status {status}"
        with contextlib.suppress(ValueError):
            how = signal.Signals(-status).name
        said = b""
        with contextlib.suppress(OSError):
            said = (self._scratch / "output").read_bytes()[-4096:]
        return CompilerCrashError(
            f"the compiler crashed ({how})",
            log=said.decode(errors="replace"),
            reason="killed" if -status in (signal.SIGKILL, signal.SIGTERM) else "crash",
        )

    def worn_out(self, limits: Limits) -> bool:
        grown = self._builds and self._size - self._first_size > limits.worker_growth
        return bool(grown) or self._builds >= limits.worker_builds

    def kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._process:
            self._process.wait()
        self._link.close()
        self._far_end.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


class ThreadWorker:
    """Compiles on the calling thread, with no limits. A process has one working folder, so these
    take turns."""

    _lock: ClassVar = threading.Lock()
    _compilers: ClassVar[dict[str, Compiler]] = {}

    def __init__(self, profile: Profile, parent: Path) -> None:
        self._backend = profile.backend
        self._parent = parent

    def call(self, message: m.Message, limits: Limits) -> m.Message:
        with self._lock:
            if self._backend not in self._compilers:
                scratch = Path(tempfile.mkdtemp(dir=self._parent))
                self._compilers[self._backend] = Compiler(self._backend, scratch, b"")
            return self._compilers[self._backend].answer(message)

    def worn_out(self, limits: Limits) -> bool:
        return False

    def kill(self) -> None:
        """A thread cannot be killed."""

    def close(self) -> None:
        """The driver stays loaded."""
