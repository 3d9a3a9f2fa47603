"""Which environment variables OpenCL drivers read, and what for."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import os

from compiled.compilers.interface import Environment, in_the_caller
from compiled.compilers.nvvm import NVVM_VARIABLES
from compiled.compilers.opencl import options, pocl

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
_LLVM = (b"LLVM_OVERRIDE_PRODUCER",)
_STEERING = {
    pocl.PLATFORM: (b"POCL_", *_LLVM),
    "NVIDIA": (b"CUDA_FORCE_PTX_JIT", b"CUDA_DISABLE_PTX_JIT", b"CUDA_FORCE_JIT", *NVVM_VARIABLES),
    "Oclgrind": (b"OCLGRIND_", *_LLVM),
    "AMD": (
        *(b"AMD_OCL_", b"AMD_COMGR_", b"AMD_GPU_", b"HSA_OVERRIDE_", b"HSA_XNACK", b"GPU_"),
        *(b"CL_KHR_FP64", b"OPENCL_VERSION", *_LLVM),
    ),
    "Intel": (
        *(
            b"IGC_",
            b"CL_CONFIG_",
            b"NEO_",
            b"NEOReadDebugKeys",
            b"Override",
            b"OCL_TBB",
            b"ONEAPI_PVC_",
            b"ICX_S2O",
        ),
        *(b"OPENCL_PROGRAM_COMPILE_OPTIONS", b"DISABLE_INFER_AS", b"OCLBACKEND_PLUGINS"),
        *(b"NO_OVERRIDE_CLANG_VERSION", *_LLVM),
    ),
    "rusticl": (b"RUSTICL_", *_LLVM),
    "Clover": (b"CLOVER_", *_LLVM),
}
_ALL_STEERING = tuple(dict.fromkeys(prefix for each in _STEERING.values() for prefix in each))
_POCL_ON_A_GPU = (b"CUDA_HOME=",)  # It links that toolkit's library of functions.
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
PREFIXES = _LOADING + _SELECTING + _ALL_STEERING + _POCL_ON_A_GPU
# Clients and the daemon add these. The first names the PyOpenCL whose own drivers a caller has.
PYOPENCL, LIBRARIES = b"COMPILED_PYOPENCL=", b"COMPILED_OPENCL_LIBRARIES="


@functools.lru_cache(maxsize=256)
def relevant(environment: Environment) -> Environment:
    """Where the caller has the same PyOpenCL drivers as this process, that is left unsaid."""
    wanted = (
        i for i in environment if i.startswith((*PREFIXES, PYOPENCL, LIBRARIES)) and b"=" in i
    )
    own = PYOPENCL + bundled_drivers()
    return tuple(sorted(item for item in wanted if item != own and not item.startswith(_NEUTRAL)))


@functools.cache
def pyopencl_folder() -> bytes:
    spec = importlib.util.find_spec("pyopencl")
    return os.fsencode(os.path.dirname(spec.origin)) if spec and spec.origin else b""


@functools.cache
def bundled_drivers() -> bytes:
    """Returns PyOpenCL's folder if drivers are installed in it, as the `pocl` extra does."""
    folder = pyopencl_folder()
    with contextlib.suppress(OSError):
        if folder and any(name.endswith(b".icd") for name in os.listdir(folder + b"/.libs")):
            return folder
    return b""


@functools.lru_cache(maxsize=256)
def steering(platform: str, is_cpu: bool, environment: Environment) -> Environment:
    prefixes = next((each for word, each in _STEERING.items() if word in platform), _ALL_STEERING)
    if platform == pocl.PLATFORM and not is_cpu:
        prefixes += _POCL_ON_A_GPU
    result = []
    for item in environment:
        if not item.startswith(prefixes) or item.startswith(_SELECTING):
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
    return tuple(sorted({*kept, *(item for item in own if item.startswith(_LOADING))}))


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
