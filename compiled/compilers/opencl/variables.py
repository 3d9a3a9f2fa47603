"""The names of the environment variables that OpenCL drivers read."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os

from compiled.compilers.nvvm import NVVM_VARIABLES

# These choose the driver or its devices. The key holds what they chose, not the variables.
LOADING = (b"OCL_ICD_VENDORS", b"OCL_ICD_FILENAMES", b"OPENCL_VENDOR_PATH", b"LD_LIBRARY_PATH")
SELECTING = (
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
STEERING = {
    "Portable Computing Language": (b"POCL_", *_LLVM),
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
ALL_STEERING = tuple(dict.fromkeys(prefix for each in STEERING.values() for prefix in each))
POCL_ON_A_GPU = (b"CUDA_HOME=",)  # It links that toolkit's library of functions.
PREFIXES = LOADING + SELECTING + ALL_STEERING + POCL_ON_A_GPU
# Those that a client sends. The last two steer CLBlast, and NVIDIA's own cache.
SENT = (*PREFIXES, b"CLBLAST_BUILD_OPTIONS", b"CUDA_CACHE_DISABLE")
# Clients and the daemon add these. The first names the PyOpenCL whose own drivers a caller has.
PYOPENCL, LIBRARIES = b"COMPILED_PYOPENCL=", b"COMPILED_OPENCL_LIBRARIES="


def of_this_process() -> tuple[bytes, ...]:
    """Returns what a client adds to its variables to say which drivers it has."""
    return (PYOPENCL + bundled_drivers(),)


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
