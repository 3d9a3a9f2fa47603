"""What a hit asks of the driver in this process: which device it is, and to load a binary."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, cast

import pyopencl as cl
from pyopencl._cl import _Program  # pyopencl.Program would add options and a disk cache of its own

from compiled.base import libraries
from compiled.compilers.opencl import options
from compiled.protocol.frames import Fields

# Drivers link these; a compiler can be upgraded while the driver's own file and version stay.
COMPILER_SYMBOLS = ("LLVMContextCreate", "_ZN5clang19getClangFullVersionB5cxx11Ev")


def ask(device: cl.Device, name: str) -> Any:
    """Returns None if the driver does not know the query."""
    try:
        return getattr(device, name)
    except (cl.Error, AttributeError):
        return None


def function_of(platform: cl.Platform) -> int:
    """Returns the address of one of the driver's functions."""
    # Every object of an installable driver begins with a pointer to its table of functions.
    table = ctypes.cast(platform.int_ptr, ctypes.POINTER(ctypes.POINTER(ctypes.c_size_t)))[0]
    return int(table[1])


def reference(device: cl.Device) -> Fields:
    """Returns the protocol's `DeviceRef` for a device. A sub-device compiles as its parent does."""
    while device not in (siblings := device.platform.get_devices()):
        parent = ask(device, "parent_device")
        if parent is None:
            return _reference(device, -1)
        device = parent
    return _root_reference(device, siblings.index(device))


def _reference(device: cl.Device, index: int) -> Fields:
    function = function_of(device.platform)
    name = libraries.name_at(function)
    linked = (libraries.address_of(symbol, name) for symbol in COMPILER_SYMBOLS)
    files = list(map(libraries.describe, libraries.mapped_at([function, *linked])))
    return {
        "name": device.name,
        "version": device.version,
        "driver_version": device.driver_version,
        "platform_version": device.platform.version,
        "index": index,
        "library": libraries.at(function),
        "library_size": files[0]["size"],
        "compiler": files,
    }


# Remembered, so that it keeps describing the driver that is loaded if the file is replaced.
_root_reference = functools.cache(_reference)


def load(
    context: cl.Context, devices: Sequence[cl.Device], binaries: list[bytes], flags: Sequence[bytes]
) -> _Program:
    program = _Program(context, list(devices), binaries)
    # With the source's options, or the driver would drop the argument info.
    program._build(options.join(flags), None)
    return program


def preferred_multiple(kernel: cl.Kernel, device: cl.Device) -> int:
    query = cl.kernel_work_group_info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE
    return cast("int", cl.Kernel.get_work_group_info(kernel, query, device))
