"""Says exactly which device and which driver build a pyopencl device is."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

import pyopencl as cl

from compiled.base import libraries
from compiled.compilers.opencl import intel, pocl
from compiled.errors import UnservableError
from compiled.protocol.records import Device, DeviceRef, LoadedFile

# Drivers link these; a compiler can be upgraded while the driver's own file and version stay.
_COMPILER_SYMBOLS = ("LLVMContextCreate", "_ZN5clang19getClangFullVersionB5cxx11Ev")
# Drivers open these by themselves, by a word in their platform's name.
_COMPILER_FILES = {
    "Oclgrind": rb"liboclgrind",
    "AMD": rb"libamd_comgr",
    "Intel": rb"lib(igc|igdfcl|opencl-clang|common_clang|OclCpuBackEnd|cpu_device)",
}
_TRAITS = (  # not vendor_id: PoCL counts it up for each twin
    "profile",
    "opencl_c_version",
    "extensions",
    "address_bits",
    "endian_little",
    "image_support",
    "single_fp_config",
    "double_fp_config",
    "max_work_group_size",
    "native_vector_width_float",
)


def _ask(device: cl.Device, name: str) -> Any:
    try:
        return getattr(device, name)
    except (cl.Error, AttributeError):
        return None


def _function_of(platform: cl.Platform) -> int:
    # Every object of an installable driver begins with a pointer to its table of functions.
    table = ctypes.cast(platform.int_ptr, ctypes.POINTER(ctypes.POINTER(ctypes.c_size_t)))[0]
    return int(table[1])


def reference(device: cl.Device) -> DeviceRef:
    """Describe a caller's device to the daemon. A sub-device compiles as its parent does."""
    while device not in (siblings := device.platform.get_devices()):
        parent = _ask(device, "parent_device")
        if parent is None:
            return _reference(device, -1)
        device = parent
    return _root_reference(device, siblings.index(device))


def _reference(device: cl.Device, index: int) -> DeviceRef:
    function = _function_of(device.platform)
    name = libraries.name_at(function)
    linked = (libraries.address_of(symbol, name) for symbol in _COMPILER_SYMBOLS)
    files = tuple(map(LoadedFile.at, libraries.mapped_at([function, *linked])))
    versions = device.version, device.driver_version, device.platform.version
    return DeviceRef(device.name, *versions, index, libraries.at(function), files[0].size, files)


# Remembered, so that it keeps describing the driver that is loaded if the file is replaced.
_root_reference = functools.cache(_reference)


@functools.cache
def devices() -> list[tuple[Device, cl.Device]]:
    found: list[tuple[Device, cl.Device]] = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return found
    for platform in dict.fromkeys(platforms):  # a driver that is named twice is listed twice
        try:
            handles = platform.get_devices()
        except cl.Error:
            continue
        for index, handle in enumerate(handles):
            twins_before = sum(other.name == handle.name for other in handles[:index])
            found.append((_describe(handle, index, twins_before), handle))
    return found


def handle(wanted: Device) -> cl.Device:
    for device, its_handle in devices():
        same = (device.index, device.name) == (wanted.index, wanted.name)
        if same and os.path.samefile(device.library, wanted.library):
            return its_handle
    raise UnservableError(f"{wanted.name} is gone", reason="driver-changed")


def _describe(device: cl.Device, index: int, twins_before: int) -> Device:
    platform, extensions = device.platform, device.extensions.split()
    library = libraries.at(_function_of(platform))
    files = [library, *(libraries.holding(symbol, library) for symbol in _COMPILER_SYMBOLS)]
    for word, name in _COMPILER_FILES.items():
        if word in platform.name:
            files += libraries.mapped(name)
    files += intel.settings_files(library)
    architecture, slot = "", str(twins_before)
    if "cl_nv_device_attribute_query" in extensions:
        architecture = (
            f"SM{device.compute_capability_major_nv}.{device.compute_capability_minor_nv}"
        )
        # The order of GPUs depends on the environment; their place on the bus does not.
        place = [_ask(device, f"pci_{part}_id_nv") for part in ("domain", "bus", "slot")]
        slot = "pci-" + "-".join(map(str, place))
    elif "cl_amd_device_attribute_query" in extensions:
        architecture = device.name
        if topology := _ask(device, "topology_amd"):
            slot = f"pci-{topology.bus}-{topology.device}-{topology.function}"
    precisions = ["single", "complex-single"]
    if "cl_khr_fp16" in extensions:
        precisions.insert(0, "half")
    if "cl_khr_fp64" in extensions:
        precisions += ["double", "complex-double"]
    types = ("gpu", "cpu", "accelerator")
    traits = [f"{name}={_ask(device, name)}" for name in _TRAITS]
    if not pocl.major_version(platform.version):  # PoCL derives it from the host's caches
        traits.append(f"local_mem_size={device.local_mem_size}")
    return Device(
        backend="opencl",
        name=device.name,
        vendor=device.vendor,
        type=next((t for t in types if device.type & getattr(cl.device_type, t.upper())), "other"),
        architecture=architecture,
        platform=platform.name,
        platform_version=platform.version,
        driver_version=device.driver_version,
        version=device.version,
        index=index,
        slot=slot,
        precisions=tuple(precisions),
        library=library,
        files=tuple(dict.fromkeys(filter(None, files))),
        traits=tuple(traits),
        board=_ask(device, "board_name_amd") or "" if architecture == device.name else "",
    )
