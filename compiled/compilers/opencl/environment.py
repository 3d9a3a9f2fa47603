"""Which environment variables OpenCL drivers read, and what for."""

from __future__ import annotations

import functools
import glob
import os

from compiled.compilers.interface import Environment
from compiled.compilers.opencl import options, pocl
from compiled.compilers.scan import Scan, scan
from compiled.errors import UnservableError

# These choose the driver or its devices. The key holds what they chose, not the variables.
_LOADING = (b"OCL_ICD_VENDORS", b"OCL_ICD_FILENAMES", b"OPENCL_VENDOR_PATH", b"LD_LIBRARY_PATH")
_SELECTING = (
    b"OCL_ICD_PLATFORM_SORT",
    b"CUDA_VISIBLE_DEVICES",
    b"CUDA_DEVICE_ORDER",
    b"ROCR_VISIBLE_DEVICES",
    b"GPU_DEVICE_ORDINAL",
    b"ZE_AFFINITY_MASK",
    b"RUSTICL_ENABLE",
    b"POCL_DEVICES",
)
# These can steer a compiler, by a word in its platform's name. All count for other platforms.
_STEERING = {
    pocl.PLATFORM: (b"POCL_",),
    "NVIDIA": (b"CUDA_FORCE_PTX_JIT", b"CUDA_DISABLE_PTX_JIT", b"CUDA_FORCE_JIT"),
    "Oclgrind": (b"OCLGRIND_",),
    "AMD": (b"AMD_OCL_", b"AMD_COMGR_", b"HSA_OVERRIDE_", b"HSA_XNACK", b"GPU_"),
    "Intel": (b"IGC_", b"CL_CONFIG_", b"NEOReadDebugKeys", b"Override", b"OCL_TBB"),
    "rusticl": (b"RUSTICL_",),
    "Clover": (b"CLOVER_",),
}
_ALL_STEERING = tuple(prefix for prefixes in _STEERING.values() for prefix in prefixes)
_EXTRA_OPTIONS = (
    b"POCL_EXTRA_BUILD_FLAGS=",
    b"OCLGRIND_BUILD_OPTIONS=",
    b"AMD_OCL_BUILD_OPTIONS",
    b"CLOVER_EXTRA_",
)
_HARMLESS = (
    *(name + b"=" for name in _SELECTING),
    b"POCL_EXTRA_BUILD_FLAGS=",  # `steering` checks these two as options
    b"OCLGRIND_BUILD_OPTIONS=",
    b"POCL_WORK_GROUP_METHOD=",
    b"POCL_WORK_GROUP_SPECIALIZATION=",
    b"POCL_MAX_WORK_GROUP_SIZE=",
    b"POCL_FULL_REPLICATION_THRESHOLD=",
    b"CUDA_FORCE_PTX_JIT=",
    b"HSA_OVERRIDE_GFX_VERSION=",
)
PREFIXES = _LOADING + _SELECTING + _ALL_STEERING


@functools.lru_cache(maxsize=256)
def relevant(environment: Environment) -> Environment:
    wanted = (item for item in environment if item.startswith(PREFIXES) and b"=" in item)
    return tuple(sorted(item for item in wanted if not item.startswith(pocl.NEUTRAL_VARIABLES)))


@functools.lru_cache(maxsize=256)
def steering(platform: str, environment: Environment) -> Environment:
    prefixes = next((each for word, each in _STEERING.items() if word in platform), _ALL_STEERING)
    result = tuple(
        item
        for item in environment
        if item.startswith(prefixes) and not item.startswith(_SELECTING)
    )
    for item in result:
        if item.startswith(_EXTRA_OPTIONS):
            name, _, value = item.partition(b"=")
            extra = options.parse(value)
            if extra.folders or extra.unsupported or scan(value) != Scan():
                raise UnservableError(
                    f"{os.fsdecode(name)} holds options that can reach outside the snapshot",
                    reason="environment",
                )
    return result


@functools.lru_cache(maxsize=256)
def admitted(theirs: Environment, own: Environment) -> Environment:
    kept = (item for item in theirs if item.startswith(_HARMLESS) or item in own)
    return tuple(sorted({*kept, *(item for item in own if item.startswith(_LOADING))}))


def icd_files(environment: Environment) -> list[bytes]:
    """The folder that tells the loader which drivers exist, and its files."""
    values = {name: value for name, _, value in (item.partition(b"=") for item in environment)}
    default = values.get(b"OPENCL_VENDOR_PATH") or b"/etc/OpenCL/vendors"
    folder = os.path.join(default, values.get(b"OCL_ICD_VENDORS", b""))
    return [folder, *sorted(glob.glob(os.path.join(glob.escape(folder), b"*.icd")))]
