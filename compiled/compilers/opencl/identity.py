"""Says exactly which device and which driver build a pyopencl device is."""

from __future__ import annotations

import functools
import os

import msgspec
import pyopencl as cl

from compiled.base import libraries
from compiled.compilers.opencl import hit, intel, pocl
from compiled.errors import UnservableError
from compiled.protocol.records import Device, DeviceRef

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


def reference(device: cl.Device) -> DeviceRef:
    """Describes a caller's device to the daemon."""
    return msgspec.convert(hit.reference(device), DeviceRef, builtin_types=(bytes,))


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
    library = libraries.at(hit.function_of(platform))
    files = [library, *(libraries.holding(symbol, library) for symbol in hit.COMPILER_SYMBOLS)]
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
        place = [hit.ask(device, f"pci_{part}_id_nv") for part in ("domain", "bus", "slot")]
        slot = "pci-" + "-".join(map(str, place))
    elif "cl_amd_device_attribute_query" in extensions:
        architecture = device.name
        if topology := hit.ask(device, "topology_amd"):
            slot = f"pci-{topology.bus}-{topology.device}-{topology.function}"
    precisions = ["single", "complex-single"]
    if "cl_khr_fp16" in extensions:
        precisions.insert(0, "half")
    if "cl_khr_fp64" in extensions:
        precisions += ["double", "complex-double"]
    types = ("gpu", "cpu", "accelerator")
    traits = [f"{name}={hit.ask(device, name)}" for name in _TRAITS]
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
        board=hit.ask(device, "board_name_amd") or "" if architecture == device.name else "",
    )
