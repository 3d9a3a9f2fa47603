"""Compile errors that a handler for `pyopencl.Error` catches too."""

from __future__ import annotations

import pyopencl as cl

from compiled import errors


class CompileError(errors.CompileError, cl.RuntimeError):  # type: ignore[misc]
    """`code` is ours, and so is a name and no status of OpenCL."""

    routine = "clBuildProgram"

    @property
    def what(self) -> str:  # type: ignore[override]
        return str(self)

    def is_out_of_memory(self) -> bool:
        return False


class CompilerCrashError(errors.CompilerCrashError, CompileError):  # type: ignore[misc]
    pass


class BuildLimitError(errors.BuildLimitError, CompileError):  # type: ignore[misc]
    pass


def for_pyopencl(error: errors.CompileError) -> CompileError:
    kinds = {each.code: each for each in (CompilerCrashError, BuildLimitError)}
    return kinds.get(error.code, CompileError)(error.message, log=error.log, reason=error.reason)
