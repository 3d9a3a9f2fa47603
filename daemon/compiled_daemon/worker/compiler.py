"""Lays a job's snapshot out on disk, and compiles in it."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from compiled import compilers
from compiled.compilers.interface import Product
from compiled.compilers.job import Job
from compiled.compilers.scan import BOM
from compiled.errors import CompiledError, CompileError, UnservableError
from compiled.protocol import messages as m
from compiled_daemon.worker.messages import (
    ClblastPrograms,
    CompareBinaries,
    Compile,
    Compiled,
    LearnClblast,
    MakeLaunchCode,
    Ping,
)
from compiled_daemon.worker.observer import Ask, Observer

_TRIPWIRE = "compiled_header_is_not_in_the_snapshot"


class Compiler:
    def __init__(self, backend: str, scratch: Path, library: bytes, ask: Ask | None = None) -> None:
        self._backend = compilers.get(backend)
        self._observer = ask and Observer(self._backend, scratch, ask)
        self._root = os.fsencode(scratch / "job")
        self._backend.prepare(scratch, library)

    def answer(self, message: m.Message) -> m.Message:
        try:
            if isinstance(message, Ping):
                return m.Done()
            if isinstance(message, LearnClblast):
                programs = self._backend.clblast_programs(message.device, message.options)
                return ClblastPrograms(tuple(programs))
            if isinstance(message, MakeLaunchCode):
                code = self._backend.launch_code(
                    message.device, message.binary, message.flags, message.path
                )
                return m.DriverFiles((code,))
            if isinstance(message, CompareBinaries):
                same = self._backend.same_kernels(
                    message.device, message.binaries, message.flags, message.files
                )
                return m.Done(int(same))
            if not isinstance(message, Compile):
                known = self._backend.architectures()
                return m.Devices(architectures=tuple(known), devices=tuple(self._backend.devices()))
            started = time.monotonic()
            product, looked = self._compile(message)
            return Compiled(product, time.monotonic() - started, looked)
        except CompiledError as error:
            return m.Failure.of(error)
        except Exception as error:
            # Such as a full disk. The caller's own driver may well do better.
            text = f"the worker failed: {type(error).__name__}: {error}"
            return m.Failure.of(UnservableError(text, reason="worker-error"))

    def warm_up(self) -> None:
        """A first build also makes a context, and loads the compiler's libraries."""
        with contextlib.suppress(CompiledError):
            devices = self._backend.devices()
            if len({each.name for each in devices}) == 1:
                self.answer(Compile(Job(self._backend.name, b""), devices[0]))

    def _compile(self, message: Compile) -> tuple[Product, tuple[bytes, ...]]:
        job = message.job
        build = functools.partial(
            self._backend.compile,
            device=message.device,
            export=message.export,
            may_load=message.may_load,
        )
        if job.observed:
            assert self._observer
            return self._observer.compile(job, message.device, build)
        try:
            self._lay_out(job)
            with contextlib.chdir(self._path(job.cwd)):
                return self._compile_guarded(job, build), ()
        except CompileError as error:
            lacking = job.without_toolkit and self._backend.missing_own_header(error.log)
            if lacking or "': Permission denied" in error.log:
                text = "the source needs a header that the worker must not use"
                raise UnservableError(text, reason="system-header") from None
            raise
        finally:
            shutil.rmtree(self._root, ignore_errors=True)

    def _compile_guarded(self, job: Job, build: Callable[[Job], Product]) -> Product:
        """A compiler may find a header that the caller lacks in folders of its own, and the key
        would not cover it. A last include folder that holds an #error under each such name tells
        whether one is really included."""
        foreign = [name for name in job.absent if not self._backend.own_header(name)]
        if not foreign:
            return build(job)
        folder = b"tripwires" + job.cwd.removeprefix(b"work")
        for name in foreign:
            with contextlib.suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
                self._write(os.path.join(folder, name), f"#error {_TRIPWIRE}\n".encode())
        last = os.path.relpath(self._path(folder), self._path(job.cwd))
        try:
            return build(msgspec.structs.replace(job, folders=(*job.folders, last)))
        except CompileError as error:
            if _TRIPWIRE not in error.log:
                raise
        build(job)  # As a rule, this raises the compiler's own "not found".
        raise UnservableError(
            "the source includes a header from the compiler's own folders", reason="system-header"
        )

    def _lay_out(self, job: Job) -> None:
        for folder in (job.cwd, *job.directories):
            os.makedirs(self._path(folder), exist_ok=True)
        for path, content in job.files:
            self._write(path, content if self._backend.reads_bom else content.removeprefix(BOM))
        for path, target in job.links:
            os.makedirs(os.path.dirname(self._path(path)), exist_ok=True)
            os.link(self._path(target), self._path(path))

    def _write(self, path: bytes, content: bytes) -> None:
        os.makedirs(os.path.dirname(self._path(path)), exist_ok=True)
        with open(self._path(path), "xb") as file:
            file.write(content)

    def _path(self, relative: bytes) -> bytes:
        path = os.path.normpath(os.path.join(self._root, relative))
        if not (path + b"/").startswith(self._root + b"/"):
            raise UnservableError("a path leaves the snapshot", reason="unsupported-include")
        return path
