"""What a worker does with a finished binary."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyopencl as cl

from compiled.base import libraries
from compiled.compilers import driver_cache
from compiled.compilers.opencl import driver, hit, pocl
from compiled.protocol.records import Device


def launch_code(
    scratch: Path, device: Device, binary: bytes, flags: Sequence[bytes], path: str
) -> bytes:
    """The file of PoCL's cache at `path`; empty if it could not be made."""
    context = driver.context_for(device)
    parent = os.getpid()
    kernel, shape = path.split("/")[-3:-1]
    with warnings.catch_warnings(action="ignore"):  # PoCL's one thread sleeps, and holds no lock
        child = os.fork()
    if not child:
        status = 1
        try:
            libraries.die_with_parent()
            if os.getppid() != parent:
                os._exit(1)
            program = hit.load(context, context.devices, [binary], flags)
            kernels = str(program.get_info(cl.program_info.KERNEL_NAMES)).split(";")
            export = functools.partial(program.get_info, cl.program_info.BINARY_SIZES)
            pocl.launch_code(scratch, kernels, kernel, shape, export)
            status = 0
        finally:
            os._exit(status)
    try:
        return b"" if os.waitpid(child, 0)[1] else (pocl.cache_dir(scratch) / path).read_bytes()
    except FileNotFoundError:
        return b""
    finally:
        pocl.empty_cache(scratch)


def same_kernels(
    device: Device, binaries: Sequence[bytes], flags: Sequence[bytes], files: Mapping[str, bytes]
) -> bool:
    """Whether NVIDIA's driver loads all these binaries, and answers every query alike."""
    driver_cache.store(os.environ["CUDA_CACHE_PATH"], files.items())
    context = driver.context_for(device)
    with contextlib.suppress(cl.Error):
        programs = (hit.load(context, context.devices, [each], flags) for each in binaries)
        first, *others = (
            [_answers(k, context.devices[0]) for k in p.all_kernels()] for p in programs
        )
        return all(each == first for each in others)
    return False


def _answers(kernel: cl.Kernel, device: cl.Device) -> list[object]:
    def ask(query: Callable[..., object], *arguments: Any) -> object:
        try:
            return query(*arguments)
        except cl.Error as error:
            return error.code

    def every(names: type) -> list[int]:
        return [value for name, value in vars(names).items() if name.isupper()]

    return [
        (kernel.function_name, kernel.num_args, kernel.attributes),
        [ask(kernel.get_work_group_info, n, device) for n in every(cl.kernel_work_group_info)],
        [
            ask(kernel.get_arg_info, index, name)
            for index in range(kernel.num_args)
            for name in every(cl.kernel_arg_info)
        ],
    ]
