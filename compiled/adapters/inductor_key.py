"""Makes the key of a graph, from PyTorch's own key and all that this lacks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from . import host, identity, inductor_graph, inductor_patches, triton_compiler

_FORMAT = 1
# The getters in `torch._C` of settings that choose between operators.
_SWITCH = re.compile(
    r"""_get_(\w+_sdp_enabled|math_sdp_allow_\w+|sdp_priority_order|(cublas|cpu)_allow_[bf]\w+
    |(cudnn|mkldnn|nnpack)_(enabled|deterministic|benchmark|depthwise_kernel)|miopen_immediate
    |onednn_allow_tf32|(blas|linalg)_preferred_backend)|is_(anomaly|inference_mode)_enabled""",
    re.VERBOSE,
)
# How the names of the variables begin that steer tracing and lowering.
_STEERING = re.compile(
    r"TORCHINDUCTOR_(?!CACHE_DIR|COMPILE_THREADS|WORKER_|REDIS_)|TORCH_(CUDNN|LINALG)_|ATEN_CPU_"
)
_TOOL_VARIABLES = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"
# With one of these, each rank's compile waits for those of the others. A hit would strand them.
_RANKS_COMPILE_TOGETHER = (
    "_functorch.config._sync_decision_cross_ranks",
    "_functorch.config._sync_cache_decision_cross_ranks",
    "_inductor.config.distributed_max_autotune_gemm",
    "_inductor.config.reorder_for_compute_comm_overlap",
    "_inductor.config.aten_distributed_optimizations.enable_overlap_scheduling",
    "_inductor.config_comms.runtime_estimations_align_across_all_distributed_ranks",
)
_UNSERVED = (
    "_inductor.config.freezing",  # An entry can hold the values of weights that no key has.
    "_dynamo.config.use_cpp_fake_tensor",  # The key reads devices and aliases from Python's fakes.
    "_inductor.config.triton.tlx_mode",  # It lets a fork of Triton patch Inductor.
    "_inductor.config.trace.enabled",
    "_inductor.config.unsafe_skip_cache_dynamic_shape_guards",
)
# With one of these, AOTAutograd's entry holds Inductor's output, perhaps from a stale local cache.
_BUNDLING = "_functorch.config.bundled_autograd_cache", "_dynamo.config.caching_precompile"
# PyTorch's key leaves these out, but each kernel in an entry keeps those of its maker.
_KERNELS_CACHES = "autotune_local_cache", "autotune_remote_cache", "bundled_autotune_remote_cache"
_GENERATORS = "cpu_backend", "cuda_backend", "max_autotune_gemm_backends"


@dataclasses.dataclass(frozen=True)
class Graph:
    """What PyTorch has hashed for a lookup in one of its two caches."""

    own_key: str
    module: Any
    inputs: list[Any]
    aot_config: Any  # None for Inductor's cache


@dataclasses.dataclass(frozen=True)
class Key:
    digest: str
    covers_cpu: bool


def _setting(path: str) -> Any:
    """Returns the attribute of `torch`, or None if this version lacks it or has not loaded it."""
    first, *rest = path.split(".")
    value = sys.modules.get(f"torch.{first}")
    for name in rest:
        value = getattr(value, name, None)
    return value


@functools.cache
def _installation() -> object:
    """PyTorch's own key has the modules of its packages, but no library and no template."""
    import sympy
    import torch

    home = torch.__path__[0]
    libraries = (f"{glob.escape(home)}/lib/{name}*" for name in ("libtorch", "libc10"))
    files = [path for each in libraries for path in glob.glob(each)]
    for folder, folders, names in os.walk(f"{home}/_inductor"):
        folders[:] = set(folders) - {"__pycache__"}
        is_package = "__init__.py" in names
        files += (f"{folder}/{each}" for each in names if not (is_package and each.endswith(".py")))
    python = sys.implementation.cache_tag, sys.version_info[:3], sys.flags.optimize
    return python, torch.__version__, sympy.__version__, identity.files(sorted(files))


def _cpu() -> object:
    """The C++ text has the number of threads, and the vector width that the compiler can build."""
    import torch

    names = _setting("_inductor.config.cpp.cxx")
    compilers = [shutil.which(x) for x in ([names] if isinstance(names, str) else names) if x]
    threads = torch.get_num_threads()
    found = identity.files(filter(None, compilers))
    return identity.cpu("inductor-device"), threads, threads == os.cpu_count(), found


def _gpu_tools() -> object:
    """Identifies each ptxas and libdevice that Triton may take."""
    import torch

    # PyTorch names its own ptxas in a variable at its first compile, which a hit never comes to.
    own = f"{torch.__path__[0]}/bin/ptxas"
    named = {name: path for name in _TOOL_VARIABLES if (path := os.environ.get(name, own)) != own}
    home = glob.escape(sys.modules["triton"].__path__[0]) + "/backends/nvidia"
    shipped = sorted(glob.glob(f"{home}/bin/ptxas*") + glob.glob(f"{home}/lib/*.bc"))
    chosen = [identity.files([shutil.which(path) or path]) for path in named.values()]
    return identity.files([own, *shipped]), list(named), chosen


def _gpu(index: int) -> object:
    """An entry holds Triton's kernels, but PyTorch's key has only Triton's own code."""
    import torch

    model = identity.gpu_model(torch.cuda, index)
    cudnn = torch.backends.cudnn.is_available() and torch._C._cudnn.getVersionInt()
    # Inductor gives some products to CuTe's kernels, unasked, wherever that package is installed.
    libraries = cudnn, importlib.util.find_spec("cutlass") is not None
    if "triton" not in sys.modules:
        return model, libraries
    host.known_adapter("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    # Triton's driver knows the target too, but builds a library when it starts.
    properties = torch.cuda.get_device_properties(index)
    backend = make_backend(GPUTarget("cuda", properties.major * 10 + properties.minor, 32))
    if found := triton_compiler.obstacle(backend, None):
        raise host.UnservedError(*found)
    settings = triton_compiler.variables(), triton_compiler.chosen_knobs()
    return model, libraries, _gpu_tools(), settings


def _hardware(devices: set[Any]) -> dict[str, object]:
    import torch

    found = {}
    for device in devices or {torch.device("cpu")}:
        if device.type == "cpu":
            found["cpu"] = _cpu()
        elif device.type == "cuda" and not torch.version.hip:
            found[str(device)] = _gpu(device.index)
        elif device.type != "meta":
            text = f"{device} is neither a CPU nor one of NVIDIA's GPUs"
            raise host.UnservedError("inductor-device", text)
    return found


def _switches() -> object:
    """Returns the global settings that steer tracing and lowering."""
    import torch

    found = [
        getattr(torch._C, name)() for name in sorted(filter(_SWITCH.fullmatch, vars(torch._C)))
    ]
    found += torch.get_default_dtype(), torch.get_default_device()
    for device, library in ("cpu", "mkldnn"), ("cuda", "cuda"):
        found += torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        found += (
            torch._C._get_fp32_precision_getter(library, x) for x in ("matmul", "conv", "rnn")
        )
    einsum = torch.backends.opt_einsum
    found += einsum.is_available(), einsum.enabled, einsum.strategy
    found += torch.backends.mha.get_fastpath_enabled(), torch.is_autocast_cache_enabled()
    found += (_setting(f"_inductor.config.{each}") for each in _KERNELS_CACHES)
    # A wrapper for partitions is applied after a hit too, but its presence decides on the cuts.
    found.append(_setting("_inductor.utils._unstable_customized_partition_wrapper.wrapper") is None)
    for config in "_dynamo.config", "fx.experimental._config", "_functorch.config":
        found += _flags(_setting(config))
    return repr(found), {n: v for n, v in dict(os.environ).items() if _STEERING.match(n)}


def _flags(config: Any) -> Iterator[tuple[str, object]]:
    for name, entry in config._config.items():
        is_quiet = not getattr(entry, "deprecated", False)  # A read of the others warns.
        is_plain = is_quiet and isinstance(entry.default, int | float | None)
        if is_plain and isinstance(value := getattr(config, name), int | float):
            yield name, value


def _tracing(graph: Graph) -> object:
    """Returns what AOTAutograd's trace depends on, and its key leaves out."""
    import torch

    config, owners, aliases = graph.aot_config, dict[object, int](), []
    fields = {n: v for n, v in vars(config).items() if isinstance(v, bool)}
    decomposed = [str(x) for x in config.decompositions or () if not inductor_patches.is_custom(x)]
    # A graph that writes to an input is traced in another way if others share its memory.
    for number, each in enumerate(graph.inputs):
        if isinstance(each, torch.Tensor) and each.layout == torch.strided:
            owner = owners.setdefault(each.untyped_storage()._cdata, number)
            if owner != number:
                aliases.append((number, owner))
    return fields, config.static_input_indices, sorted(decomposed), aliases


def _offsets(graph: Graph) -> list[str]:
    """PyTorch's keys leave these out, though `as_strided` goes by them."""
    import torch

    tensors = (x for x in graph.inputs if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return [str(each.storage_offset()) for each in tensors]


def _check_caller() -> None:
    """Another back end can hand AOTAutograd its own compiler, partitioner and decompositions."""
    import torch
    from torch._dynamo.backends.inductor import inductor

    usual = torch._TorchCompileInductorWrapper.__call__.__code__, inductor.__code__
    frame: Any = sys._getframe()
    while frame.f_code not in usual:
        module = frame.f_globals.get("__name__")
        if not (inductor_patches.is_own(module) and (frame := frame.f_back)):
            inductor_patches.refuse(f"{module} compiles with a back end of its own")


def _check_settings(graph: Graph, world_size: int) -> None:
    is_traced = graph.aot_config is not None
    remotes = ["_inductor.config.fx_graph_remote_cache"]
    remotes += ["_functorch.config.enable_remote_autograd_cache"] if is_traced else []
    if any(_setting(each) is not None for each in remotes):
        text = "the application has set up PyTorch's remote cache, or switched it off"
        raise host.UnservedError("inductor-setting", text)
    if world_size > 1 and (name := next(filter(_setting, _RANKS_COMPILE_TOGETHER), None)):
        text = f"with torch.{name}, each rank's compile waits for the others"
        raise host.UnservedError("inductor-ranks", text)
    if name := next(filter(_setting, _UNSERVED + (_BUNDLING if is_traced else ())), None):
        raise host.UnservedError("inductor-setting", f"torch.{name} is set")
    generators = ",".join(_setting(f"_inductor.config.{each}") for each in _GENERATORS)
    if others := set(re.findall(r"\w+", generators.upper())) - {"ATEN", "TRITON", "CPP"}:
        inductor_patches.refuse(f"Inductor may generate code with {min(others)}")


@functools.cache
def start_hashing() -> Any:
    """Has the daemon hash the tools while PyTorch hashes its own files. Returns the thread."""
    import torch

    def hash_tools() -> None:
        with contextlib.suppress(Exception):  # The first key reports it.
            _installation()
            if torch.cuda.is_initialized():
                _gpu_tools()

    return host.start_thread(hash_tools, may_be_cut_off=True)


def of(graph: Graph) -> Key:
    """Raises UnservedError if no key could cover all that the graph's compile depends on."""
    from torch import distributed

    is_in_job = distributed.is_available() and distributed.is_initialized()
    world_size, is_traced = distributed.get_world_size() if is_in_job else 1, bool(graph.aot_config)
    _check_settings(graph, world_size)
    if is_traced:
        _check_caller()
    inductor_patches.check()
    survey = inductor_graph.Survey(graph.module, graph.inputs, is_traced=is_traced)
    if hashing := start_hashing():
        hashing.join()
    hardware = _hardware(survey.devices)
    parts = (
        (_FORMAT, graph.own_key, _installation(), hardware, _switches(), survey.annotations),
        _offsets(graph),
        _tracing(graph) if is_traced else None,
        (distributed.get_rank(), world_size) if is_in_job and survey.has_collective else None,
    )
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    return Key(digest, "cpu" in hardware)
