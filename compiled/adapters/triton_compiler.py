"""Identifies Triton's tools and settings, and finds those that no key could cover."""

from __future__ import annotations

import functools
import os
import re
import sys
import types
from typing import Any

from . import host

_BACKENDS = ("triton.backends.nvidia.compiler", "triton.backends.amd.compiler")
# How the names of the variables that can steer the stages begin, and of those that do not.
_STEERING = (
    *("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "PTXAS_", "AMDGCN_", "USE_IR_", "STORE_TMEM_"),
    *("DISABLE_LLVM_", "DISABLE_MMA_", "DISABLE_PTXAS_", "DISABLE_FAST_", "ALLOW_LHS_"),
)
_NEUTRAL = (
    *("TRITON_CACHE_", "TRITON_HOME", "TRITON_REMOTE_CACHE_", "TRITON_REDIS_", "TRITON_PRINT_"),
    *("TRITON_PTXAS_", "TRITON_CUOBJDUMP_", "TRITON_NVDISASM_", "TRITON_CUPTI_", "TRITON_CUDA"),
    *(
        "TRITON_LIBCUDA_",
        "TRITON_LIBHIP_",
        "TRITON_LIBDEVICE_",
        "TRITON_DUMP_DIR",
        "TRITON_OVERRIDE_DIR",
    ),
)
# Triton lists the variables that it reads, except for these.
_UNLISTED = (
    *("TRITON_PLUGIN_", "TRITON_REPRODUCER_", "TRITON_PARTITION_", "TRITON_CONSAN_", "PTXAS_"),
    *("TRITON_DUMP_", "TRITON_ENABLE_", "LLVM_OVERRIDE_", "MLIR_ENABLE_", "MLIR_DISABLE_"),
)
# The options of ptxas that neither read nor write a file, and the values that they take.
_PTXAS_WORD = re.compile(
    r"""--?(O\d?|opt-level|Ofc|Ofast-compile|fmad|g|device-debug|lineinfo|generate-line-info
    |v|verbose|w|disable-warnings|Werror|warning-as-error|warn-[a-z-]+|suppress-[a-z-]+
    |(func-|device-function-)?maxrregcount|maxntid|minnctapersm|regUsageLevel|register-usage-level
    |regAllocOptLevel|allow-expensive-optimizations|[df][ls]cm|(def|force)-(load|store)-cache
    |no-bb-merge|dont-merge-basicblocks|ret-end|return-at-end|split-compile|sp-bounds-check
    |opt-fp-atomics|optimize-float-atomics|disable-optimizer-const(ant)?s|pic
    |position-independent-code|override-directive-values)(=[\w,]+)?
    |[\d,]+|true|false|(arch)?m(in|id|ax)|c[agsv]|w[bt]""",
    re.VERBOSE,
)
# A variable with one of these in its name makes the stages print, or use files that no key covers.
_ACTING = (
    *("DUMP", "DIAGNOSTICS", "TIMING", "LLVM_DEBUG", "REPRODUCER", "PLUGIN_PATH", "SWAP_MIR"),
    *("KERNEL_OVERRIDE", "USE_IR_LOC", "ALWAYS_COMPILE", "ENABLE_ASAN"),
)
_versions_of_ptxas: dict[object, str] = {}


def variables() -> dict[str, str]:
    """A knob that is set in Python sets its variable too."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    listed = {*_knob_variables(), *get_cache_invalidating_env_vars()}
    return {n: v for n, v in namesakes().items() if n in listed or n.startswith(_UNLISTED)}


def namesakes() -> dict[str, str]:
    """Returns the variables that begin as Triton's do, all of which once were in the key."""
    found = ((n, v) for n, v in dict(os.environ).items() if n.startswith(_STEERING))
    return {name: value for name, value in found if not name.startswith(_NEUTRAL)}


@functools.cache
def _knob_variables() -> list[str]:
    from triton import knobs

    with open(knobs.__file__, encoding="utf-8") as source:
        return re.findall(r'"([A-Z][A-Z0-9_]+)"', source.read())


def obstacle(backend: Any, options: Any) -> tuple[str, str] | None:
    """Returns the reason and the words for leaving a compile to Triton, if there is one."""
    from triton import knobs

    kind = type(backend)
    if kind.__module__ not in _BACKENDS:
        return "triton-backend", f"Triton's back end {kind.__module__} is not known"
    for name, value in variables().items():
        if any(word in name for word in _ACTING) and value.lower() not in ("", "0", "false", "off"):
            return "environment", f"{name} makes Triton print, read files or always compile"
    if (
        knobs.compilation.override
        or knobs.compilation.always_compile
        or knobs.compilation.use_ir_loc
    ):
        return "environment", "one of Triton's knobs makes it read files or always compile"
    for given in getattr(options, "ptx_options", None), os.environ.get("PTXAS_OPTIONS"):
        for word in (given or "").split():
            if not _PTXAS_WORD.fullmatch(word):
                return "option", f"with {word!r}, ptxas may read from a file or write to one"
    hooks = (
        knobs.runtime.add_stages_inspection_hook,
        getattr(options, "ir_override", None),
        getattr(options, "instrumentation_mode", None),
        getattr(kind, "instrumentation", None),
        getattr(sys.modules.get("triton._instrumentation"), "_callbacks", None),
    )
    if any(hooks) or _is_patched(kind, backend):
        return (
            "triton-hook",
            "the application has changed, replaced or instrumented Triton's stages",
        )
    return None


def _is_patched(kind: type, backend: Any) -> bool:
    """Whether the back end, or the compiled library below it, holds another's function."""
    holders = [kind, backend, sys.modules[kind.__module__]]
    holders += (each for name, each in dict(sys.modules).items() if name.startswith("triton._C."))
    return any(_is_foreign(part) for each in holders for part in list(vars(each).values()))


def _is_foreign(part: Any) -> bool:
    if isinstance(part, staticmethod | classmethod | types.MethodType):
        part = part.__func__
    if isinstance(part, types.FunctionType):
        file = part.__code__.co_filename
        is_standard = file.startswith(os.path.dirname(os.__file__)) and "-packages" not in file
        is_tritons = file.startswith(sys.modules["triton"].__path__[0] + "/")
        is_ours = part.__globals__.get("__package__") == __package__
        return not (is_standard or is_tritons or is_ours)
    if isinstance(part, functools.partial | functools.partialmethod):
        return _is_foreign(part.func)
    if isinstance(part, type) or not callable(part):
        return False
    home = type(part).__module__.partition(".")[0]
    if home == "functools":  # a function with a cache
        return _is_foreign(getattr(part, "__wrapped__", None))
    return home not in ("builtins", "nanobind", "types", "typing", "triton")


def tools(backend: Any) -> tuple[str, list[str]]:
    """Returns what `backend.hash()` would say in a new process, and the digests of the tools.

    Triton notes the version of ptxas once, and PyTorch may switch to its own ptxas after that.
    """
    import shutil

    from triton import knobs

    module = sys.modules[type(backend).__module__]
    if not hasattr(module, "get_ptxas"):
        has_tool = hasattr(module, "get_amd_codegen_path")
        return backend.hash(), host.digests([module.get_amd_codegen_path()] if has_tool else [])
    arch = backend.target.arch
    ptxas = module.get_ptxas(arch).path
    digests = host.digests([shutil.which(ptxas) or ptxas])
    if (which := (ptxas, *digests, knobs.nvidia.mock_ptx_version)) not in _versions_of_ptxas:
        _versions_of_ptxas[which] = module.get_ptxas_version.__wrapped__(arch)
    return f"{_versions_of_ptxas[which]}-{arch}", digests


def chosen_knobs() -> list[dict[str, object]]:
    """These have no variable if Triton was told not to pass knobs on to the environment."""
    from triton import knobs

    chosen = [vars(getattr(knobs, each)) for each in ("language", "nvidia", "amd", "compilation")]
    return [{n: v for n, v in each.items() if isinstance(v, str | int)} for each in chosen]
