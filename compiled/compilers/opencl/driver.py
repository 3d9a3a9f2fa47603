"""Builds with the OpenCL driver in this process."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import pyopencl as cl
from pyopencl._cl import _Program  # pyopencl.Program would add options and a disk cache of its own

from compiled.compilers.interface import Product
from compiled.compilers.job import Job
from compiled.compilers.opencl import identity, nvidia, options, pocl
from compiled.errors import CompileError, UnservableError
from compiled.protocol.records import Device, KernelInfo

_REJECTED = (cl.status_code.BUILD_PROGRAM_FAILURE, cl.status_code.INVALID_BUILD_OPTIONS)
_contexts: dict[object, cl.Context] = {}


def read_log(program: _Program, device: cl.Device) -> bytes:
    try:
        return str(program.get_build_info(device, cl.program_build_info.LOG)).encode()
    except UnicodeDecodeError as error:
        return error.object
    except cl.Error:
        return b""


def build(program: _Program, devices: Sequence[cl.Device], flags: bytes) -> None:
    """Raises CompileError if the source is at fault, and pyopencl's error otherwise."""
    try:
        program._build(flags, list(devices))
    except cl.Error as error:
        if error.code not in _REJECTED:
            raise
        logs = dict.fromkeys(read_log(program, device) for device in devices)
        what = "the source" if error.code == _REJECTED[0] else "the options"
        raise CompileError(
            f"the compiler of {devices[0].name} rejected {what}",
            log=b"\n".join(logs).decode(errors="replace"),
            reason="source" if error.code == _REJECTED[0] else "options",
        ) from None


def load(
    context: cl.Context, devices: Sequence[cl.Device], binaries: list[bytes], flags: Sequence[bytes]
) -> _Program:
    program = _Program(context, list(devices), binaries)
    # With the source's options, or the driver would drop the argument info.
    program._build(options.join(flags), None)
    return program


def context_for(wanted: Device) -> cl.Context:
    """One context serves all twins, since each takes hundreds of MB on a GPU."""
    key = wanted.library, wanted.name, wanted.traits
    if key not in _contexts:
        _contexts[key] = cl.Context([identity.handle(wanted)])
    return _contexts[key]


def compile_job(
    job: Job, wanted: Device, worker_folder: Path | None, *, full_export: bool, may_load: bool
) -> Product:
    scratch = worker_folder if wanted.platform == pocl.PLATFORM else None
    try:
        context = context_for(wanted)
        (device,) = context.devices
        program = _Program(context, job.source or b"\n")
        build(program, [device], options.join(job.flags, job.folders))
        log = read_log(program, device)
        kernels = _kernels(program, device)
        export = functools.partial(_export, program)
        binary = None
        if scratch and not full_export and kernels and wanted.type == "cpu":
            binary = pocl.lean_export(scratch, [kernel.name for kernel in kernels], export)
        if binary is None and scratch and kernels and not may_load:
            raise UnservableError("this program's export would run its code", reason="export")
        binary = binary or export()
        if scratch:
            folder = pocl.program_folder(scratch) if wanted.type == "cpu" else ""
            return Product(binary, pocl.tidy_log(log, scratch), kernels, launch_folder=folder)
        files = nvidia.compiled_ptx(worker_folder, binary) if worker_folder else {}
        return Product(binary, log, kernels, files=files)
    except CompileError as error:
        if scratch:
            raise error.with_log(pocl.tidy_log(error.log.encode(), scratch)) from None
        raise
    except cl.Error as error:
        raise UnservableError(f"the driver failed: {error}", reason="driver-error") from None
    finally:
        if scratch:
            pocl.empty_cache(scratch)
        elif worker_folder:
            nvidia.empty_cache(worker_folder)


def _kernels(program: _Program, device: cl.Device) -> tuple[KernelInfo, ...]:
    if not program.get_info(cl.program_info.NUM_KERNELS):
        return ()
    return tuple(
        KernelInfo(each.function_name, _attributes(each), preferred_multiple(each, device))
        for each in program.all_kernels()
    )


def _attributes(kernel: cl.Kernel) -> str:
    try:
        return kernel.attributes
    except UnicodeDecodeError as error:  # Oclgrind answers from memory that it has freed
        return error.object.decode(errors="replace")


def preferred_multiple(kernel: cl.Kernel, device: cl.Device) -> int:
    query = cl.kernel_work_group_info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE
    return cast("int", cl.Kernel.get_work_group_info(kernel, query, device))


def _export(program: _Program) -> bytes:
    (binary,) = cast("list[bytes]", program.get_info(cl.program_info.BINARIES))
    if not binary:
        raise UnservableError("the driver gives no binary for this program", reason="no-binary")
    return binary
