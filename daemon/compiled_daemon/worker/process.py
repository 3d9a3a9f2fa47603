"""The two kinds of worker. Their methods block, and executor threads call them."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from compiled import layer
from compiled.base.text import last_line
from compiled.config import Limits
from compiled.errors import CompilerCrashError, UnservableError
from compiled.protocol import codec
from compiled.protocol import messages as m
from compiled_daemon.base.folders import Folders
from compiled_daemon.model.target import Profile
from compiled_daemon.worker.compiler import Compiler
from compiled_daemon.worker.environment import worker_environment
from compiled_daemon.worker.messages import FROM_WORKER, LearnClblast, Ping, Probe, Question
from compiled_daemon.worker.observer import Ask
from compiled_daemon.worker.watch import Watch

_LOOK_SECONDS = 0.1


class Worker(Protocol):
    def call(self, message: m.Message, limits: Limits, ask: Ask | None) -> m.Message: ...
    def worn_out(self, limits: Limits) -> bool: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


class ProcessWorker:
    """A process that starts at the first call."""

    def __init__(
        self,
        profile: Profile,
        folders: Folders,
        own: Mapping[bytes, bytes],
        hidden: Sequence[Path],
        *,
        lend_libraries: bool,
    ) -> None:
        self._hidden = hidden
        self._profile = profile
        self._folders = folders
        self._own = own
        self._lend_libraries = lend_libraries
        self._scratch: Path | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False
        self._link, self._far_end = socket.socketpair()
        self._decoder = codec.Decoder(FROM_WORKER)
        self._builds = 0
        self._first_size = self._size = 0

    def _spawn(self) -> subprocess.Popen[bytes]:
        try:
            self._folders.restore()
            self._scratch = scratch = Path(tempfile.mkdtemp(dir=self._folders.scratch))
        except OSError as error:
            text = f"cannot write in {self._folders.cache}: {error.strerror}"
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise UnservableError(text, reason="disk-full" if full else "disk-unwritable") from None
        profile = self._profile
        command = [sys.executable, "-P", "-m", "compiled_daemon.worker"]
        if profile.background:
            command.append("--background")
        if profile.guest is not None:
            command.append("--guest")
        if profile.stack:
            command.append(f"--stack={profile.stack}")
        command += (f"--hide={path}" for path in self._hidden)
        command += [profile.backend, str(scratch), os.fsdecode(profile.library)]
        environment = worker_environment(
            self._own, profile.environment, scratch, lend_libraries=self._lend_libraries
        )
        with contextlib.suppress(OSError):  # An observed build will say that it is missing.
            environment[b"LD_PRELOAD"] = os.fsencode(layer.observer())
        with open(scratch / "output", "ab") as output, self._far_end:
            return subprocess.Popen(
                command,
                stdin=self._far_end.fileno(),
                stdout=output,
                stderr=output,
                cwd=scratch,
                env=environment,
                process_group=0,  # Its linker dies with it, and Ctrl-C spares it.
            )

    def _start(self, limits: Limits) -> None:
        """Waits until the process has done its imports, so that no source is blamed for those."""
        try:
            self._process = self._spawn()
            if self._killed:
                self.kill()
            self._exchange(Ping(), limits)
        except (OSError, CompilerCrashError) as error:
            text = f"a worker could not start: {last_line(str(error))}"
            raise UnservableError(text, reason="worker-start") from None

    def call(self, message: m.Message, limits: Limits, ask: Ask | None) -> m.Message:
        if self._process is None:
            self._start(limits)
        assert self._scratch
        os.truncate(self._scratch / "output", 0)  # What another build printed is not this one's.
        return self._exchange(message, limits, ask)

    def _exchange(self, message: m.Message, limits: Limits, ask: Ask | None = None) -> m.Message:
        assert self._process
        building = not isinstance(message, Ping | Probe | LearnClblast)
        watch = Watch(
            self._process.pid, limits, building=building, background=self._profile.background
        )
        pause = max(0.001, min(_LOOK_SECONDS, limits.build_time))
        answer = self._round_trip(message, watch, pause)
        while isinstance(answer, Question) and ask:
            answer = self._round_trip(ask(answer), watch, pause)
        watch.look()
        if building:
            self._builds += 1
            self._size = watch.resident
            self._first_size = self._first_size or self._size
        return answer

    def _round_trip(self, message: m.Message, watch: Watch, pause: float) -> m.Message:
        unsent = memoryview(codec.encode(1, message))
        poller = select.poll()
        while not (frame := self._decoder.next()):
            poller.register(self._link, select.POLLIN | (select.POLLOUT if unsent else 0))
            for _, events in poller.poll(1000 * pause):
                try:
                    if events == select.POLLOUT:
                        unsent = unsent[self._link.send(unsent, socket.MSG_DONTWAIT) :]
                    elif data := self._link.recv(1 << 16):
                        self._decoder.feed(data)
                    else:
                        raise ConnectionResetError
                except ConnectionError:
                    raise self._crash() from None
            if watch.is_due(pause):
                watch.look()
        if not isinstance(frame.message, m.Message):
            raise frame.message
        return frame.message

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
        self._killed = True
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

    def call(self, message: m.Message, limits: Limits, ask: Ask | None) -> m.Message:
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
