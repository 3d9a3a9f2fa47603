"""What a caller's environment variables mean for its OpenCL builds."""

from __future__ import annotations

import functools
import glob
import os

from compiled.compilers.interface import Environment, in_the_caller
from compiled.compilers.namesakes import UNRELATED
from compiled.compilers.opencl import options, pocl
from compiled.compilers.opencl.variables import (
    ALL_STEERING,
    LIBRARIES,
    LOADING,
    POCL_ON_A_GPU,
    PREFIXES,
    PYOPENCL,
    SELECTING,
    STEERING,
    bundled_drivers,
    pyopencl_folder,
)

_NEUTRAL = (*pocl.NEUTRAL_VARIABLES, b"NEO_CACHE_")
# With one of these switched on, no stored binary can stand for the caller's own build.
_FOR_THE_CALLER = {
    "keeps or prints the compiler's intermediate files": (
        *(b"POCL_LEAVE_KERNEL_COMPILER_TEMP_FILES=", b"POCL_DEBUG_LLVM_PASSES="),
        *(b"POCL_VECTORIZER_REMARKS=", b"OCLGRIND_DUMP_SPIR=", b"CL_CONFIG_DUMP_"),
        *(b"AMD_COMGR_SAVE_", b"IGC_ShaderDump"),
    ),
    "names a file that the key does not cover": (
        *(b"POCL_BITCODE_FINALIZER=", b"OCLBACKEND_PLUGINS=", b"CL_CONFIG_REPLACE_IR_"),
        *(b"OCLGRIND_PCH_DIR=", b"POCL_PATH_", b"POCL_BUILDING="),
    ),
    "lets variables of any name steer the compiler": (b"NEOReadDebugKeys=",),
}
_EXTRA_OPTIONS = (
    b"POCL_EXTRA_BUILD_FLAGS=",
    b"OCLGRIND_BUILD_OPTIONS=",
    b"AMD_OCL_BUILD_OPTIONS",
    b"CLOVER_EXTRA_",
    b"OPENCL_PROGRAM_COMPILE_OPTIONS=",
)
_HARMLESS = (
    *(name + b"=" for name in SELECTING),
    b"POCL_EXTRA_BUILD_FLAGS=",  # `steering` checks these two as options
    b"OCLGRIND_BUILD_OPTIONS=",
    b"POCL_WORK_GROUP_METHOD=",
    b"POCL_WORK_GROUP_SPECIALIZATION=",
    b"POCL_MAX_WORK_GROUP_SIZE=",
    b"POCL_FULL_REPLICATION_THRESHOLD=",
    b"CUDA_FORCE_PTX_JIT=",
    b"HSA_OVERRIDE_GFX_VERSION=",
)


@functools.lru_cache(maxsize=256)
def relevant(environment: Environment) -> Environment:
    """Where the caller has the same PyOpenCL drivers as this process, that is left unsaid."""
    wanted = (
        i for i in environment if i.startswith((*PREFIXES, PYOPENCL, LIBRARIES)) and b"=" in i
    )
    own = PYOPENCL + bundled_drivers()
    kept = (item for item in wanted if item != own and not item.startswith(_NEUTRAL))
    return tuple(sorted(item for item in kept if not UNRELATED.match(item)))


@functools.lru_cache(maxsize=256)
def steering(platform: str, is_cpu: bool, environment: Environment) -> Environment:
    prefixes = next((each for word, each in STEERING.items() if word in platform), ALL_STEERING)
    if platform == pocl.PLATFORM and not is_cpu:
        prefixes += POCL_ON_A_GPU
    result = []
    for item in environment:
        if not item.startswith(prefixes) or item.startswith(SELECTING):
            continue
        name, _, value = item.partition(b"=")
        for why, variables in _FOR_THE_CALLER.items():
            if item.startswith(variables) and value.lower() not in (b"", b"0", b"false"):
                raise in_the_caller(name, why)
        if item.startswith(_EXTRA_OPTIONS):
            from compiled.compilers.scan import Scan, scan

            extra = options.parse(value)
            if extra.folders or extra.unsupported or scan(value) != Scan():
                raise in_the_caller(name, "holds options that can reach outside the snapshot")
            if extra.debug:
                raise in_the_caller(name, "asks for debugging, which needs the caller's own paths")
        if not item.startswith(b"POCL_LEAVE_KERNEL_COMPILER_TEMP_FILES="):  # It is off.
            result.append(item)
    return tuple(result)


@functools.lru_cache(maxsize=256)
def admitted(theirs: Environment, own: Environment) -> Environment:
    kept = (item for item in theirs if item.startswith(_HARMLESS) or item in own)
    return tuple(sorted({*kept, *(item for item in own if item.startswith(LOADING))}))


def icd_files(environment: Environment) -> list[bytes]:
    """The folder that tells the loader which drivers exist, and its files."""
    values = {name: value for name, _, value in (item.partition(b"=") for item in environment)}
    default = values.get(b"OPENCL_VENDOR_PATH") or b"/etc/OpenCL/vendors"
    folder = os.path.join(default, values.get(b"OCL_ICD_VENDORS", b""))
    folders = [folder]
    if home := values.get(PYOPENCL[:-1], pyopencl_folder()):
        folders.append(home + b"/.libs")
    found = (file for each in folders for file in glob.glob(glob.escape(each) + b"/*.icd"))
    return [*folders, *sorted(found)]


def names_a_driver(environment: Environment) -> bool:
    """Whether the loader would find one to try."""
    is_named = any(each.startswith(b"OCL_ICD_") for each in environment)
    return is_named or any(each.endswith(b".icd") for each in icd_files(environment))
