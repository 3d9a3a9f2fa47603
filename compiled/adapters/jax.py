"""Shares the executables that XLA compiles for JAX between processes.

JAX traces and lowers as ever, and asks its own cache if that is on. Below that, a compile becomes
the loading of a stored executable. The key is the lowered module with its options, and everything
about the compiler and the device that JAX's own key leaves out.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
import io
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import host, identity, jax_compiler

TITLE = "JAX"
WAITS_FOR = "jax._src.compiler"
VERSIONS = (0, 6, 2), (0, 12)
_FORMAT = 1
# How the names of the variables begin that XLA, and the compilers and libraries within it, read.
_STEERING = re.compile(
    r"""NVIDIA_TF32_|CUDNN_|CUBLAS|MOSAIC_GPU_|PJRT_GPU_SE_|(PJRT_)?NPROC$|ONEDNN_|DNNL_|USE_IR_LOC
    |TF_(CUDNN|USE|ENABLE|FP16|DETERMINISTIC_OPS|CPP_VMODULE|CPP_MAX_VLOG)|MLIR_(ENABLE|CRASH)_
    |LLVM_(IR|ENABLE|EXTRACT|OVERRIDE|PASS)_|NVPTX_|DISABLE_(LLVM|MMA|PTXAS|FAST|DNNL)_
    |TRITON_(DEFAULT|DISABLE|ENABLE|F32|OVERRIDE_ARCH|PLUGIN|LLVM|REPRODUCER|PARTITION|CONSAN)""",
    re.VERBOSE,
)
# With one of these in its name, a flag or variable makes a compile print, write files, or read
# files that change under it.
_ACTING = re.compile(
    r"""dump|_print_|vmodule|vlog|_log_?(file|info|level|dest)|timing$|diagnostics|llvm_debug
    |reproducer|plugin_path|(pgle|hlo)_profile|cache_(dir|file)|backend_extra_options
    |detect_unstable""",
    re.VERBOSE | re.IGNORECASE,
)
_CUDA_FOLDER = "xla_gpu_cuda_data_dir"
# A module for a GPU that has one of these words may hold code for the CPU too.
_HOST_WORK = b"_xla_compute_type", b"pinned_host"


@functools.lru_cache(64)
def _device_identity(devices: tuple[Any, ...]) -> object:
    from jax._src.lib import xla_client

    try:
        topology = xla_client.get_topology_for_devices(list(devices))
        shape = topology.fingerprint() if hasattr(topology, "fingerprint") else topology.serialize()
    except RuntimeError:  # JAX's own key also does without it then.
        shape = None
    traits = "id", "device_kind", "compute_capability", "core_count"
    models = [[str(getattr(each, name, "")) for name in traits] for each in devices]
    return devices[0].client.platform_version, models, hashlib.sha256(b"%a" % shape).hexdigest()


def _xla_flags() -> list[tuple[str, str]]:
    text = os.environ.get("XLA_FLAGS", "")
    if text.strip() and not text.lstrip().startswith("-"):  # It names a file of flags.
        with open(text) as file:
            text = file.read()
    flags = re.findall(r"""--?([^\s=]+)(=(?:'[^']*'|"(?:\\.|[^"\\])*"|\S*))?""", text)
    return [(name, value[1:].strip("'\"") if value else "true") for name, value in flags]


def _named_files(name: str, value: str) -> list[str]:
    """Returns the files that a flag or variable names, unless it is one that we cannot serve."""
    if _ACTING.search(name) and value.lower() not in ("", "0", "false", "off"):
        text = f"{name} makes XLA print, write files, or read a profile or cache of its own"
        raise host.UnservedError("environment", text)
    if name.endswith(("_path", "_dir")) and os.path.isdir(value):
        raise host.UnservedError("environment", f"{name} names a folder, which no key covers")
    words = dict.fromkeys((value, *re.split(r"[\s,=]+", value)))
    return [each for each in words if os.path.isfile(each)]


def _portable(options: Any) -> bytes:
    """Returns the options without the folders of CUDA and of JAX's own cache."""
    options = copy.deepcopy(options)
    debug = options.executable_build_options.debug_options
    debug.xla_gpu_cuda_data_dir = debug.xla_gpu_kernel_cache_file = ""
    debug.xla_gpu_per_fusion_autotune_cache_dir = ""
    debug.xla_gpu_experimental_autotune_cache_mode = 0
    return bytes(options.SerializeAsString())


def _is_distributed() -> bool:
    from jax._src.distributed import global_state

    return bool(global_state.client) and global_state.num_processes != 1


def _is_called_by_jax() -> bool:
    """Whether the nearest caller, beyond us and JAX's public functions for FFI, is JAX itself."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__") in (__name__, host.__name__, "jax._src.ffi"):
        frame = frame.f_back
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("jax", "jaxlib", "jax_plugins")


class _Keys:
    """Makes keys, and remembers what the application has done that a module does not show."""

    def __init__(self) -> None:
        # XLA runs the code behind these custom calls while it compiles, and may keep what it says.
        self.foreign_calls = {"CustomSPMDPartitioning", "InspectSharding"}
        self.has_foreign_passes = False
        self._first_flags: list[tuple[str, str]] = []
        self._cores = len(os.sched_getaffinity(0))
        self._hashing: list[Any] = []

    def hash_ahead(self, files: Callable[[], list[str]]) -> None:
        """Has the daemon hash these files, while the application goes on."""

        def work() -> None:
            with contextlib.suppress(Exception):  # The first compile reports it.
                host.digests(files())

        self._hashing.append(host.start_thread(work, may_be_cut_off=True))

    def note_start(self, platform: str) -> None:
        """XLA reads its flags once, as a back end starts. Its files are hashed meanwhile."""
        from jax._src import lib

        self._first_flags = self._first_flags or _xla_flags()
        self._cores = len(os.sched_getaffinity(0))
        if platform in ("cpu", "cuda") and not _is_distributed():
            self.hash_ahead(lambda: jax_compiler.files(platform, [lib.cuda_path]))

    def of(self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Any) -> object:
        from jax._src import cache_key

        platform = self._platform(backend)
        self._check(options, callbacks)
        # JAX's own key drops the names and source lines, but profiles and `as_text` show them.
        module.operation.write_bytecode(file=(written := io.BytesIO()))
        code = written.getvalue()
        for name in tuple(self.foreign_calls):
            if b"\0%b\0" % name.encode() in code:
                text = f"the custom call {name} runs code from outside JAX, which no key covers"
                raise host.UnservedError("jax-custom-call", text)
        settings, cuda_folders = self._settings(options)
        for thread in filter(None, self._hashing):
            thread.join()
        uses_cpu = platform == "cpu" or any(word in code for word in _HOST_WORK)
        cores = self._cores, len(os.sched_getaffinity(0))  # XLA splits loops by their number.
        return (
            (_FORMAT, sys.modules["jax"].__version__, cache_key.custom_hook()),
            jax_compiler.digest(platform, cuda_folders),
            _device_identity(tuple(devices)),
            (identity.cpu("jax-backend"), *cores) if uses_cpu else None,
            [hashlib.sha256(each).hexdigest() for each in (code, _portable(options))],
            settings,
        )

    @staticmethod
    def _platform(backend: Any) -> str:
        from jax._src import xla_bridge

        # On GPUs the ranks split the autotuning, and each waits for all others. A rank with a hit
        # would never do its part, and one that waits for a lease would hold up its holder.
        if _is_distributed() or backend.device_count() > backend.local_device_count():
            text = "a job of several processes is left to JAX, since its ranks compile together"
            raise host.UnservedError("jax-distributed", text)
        for name in "cpu", "cuda":
            if xla_bridge._backends.get(name) is backend:
                return name
        text = f"this back end for {backend.platform} is not JAX's own for the CPU or for CUDA"
        raise host.UnservedError("jax-backend", text)

    def _check(self, options: Any, callbacks: Any) -> None:
        from jax._src import config

        if callbacks:
            raise host.UnservedError("jax-callback", "the program calls back into Python")
        if self.has_foreign_passes:
            raise host.UnservedError("jax-hook", "the application has added a pass to XLA")
        is_profiled = config.enable_pgle.value or config.compilation_cache_expect_pgle.value
        if is_profiled or options.executable_build_options.fdo_profile:
            raise host.UnservedError("jax-profile", "the compile is guided by a profile")

    def _settings(self, options: Any) -> tuple[object, tuple[str, ...]]:
        """Returns the flags and variables with their files, and the folders that CUDA may be in."""
        debug = options.executable_build_options.debug_options
        given = [
            *self._first_flags,
            *_xla_flags(),
            *((name, str(value)) for name, value in options.env_option_overrides),
            *sorted((name, os.environ[name]) for name in filter(_STEERING.match, os.environ)),
            ("xla_dump_to", debug.xla_dump_to),
        ]
        folders = debug.xla_gpu_cuda_data_dir, *(v for name, v in given if name == _CUDA_FOLDER)
        given = [each for each in given if each[0] != _CUDA_FOLDER]
        files = [path for each in given for path in _named_files(*each)]
        return (given, host.digests(files)), folders


@dataclasses.dataclass
class _Origin:
    """The bytes that an executable was loaded from.

    For the CPU, XLA serializes a loaded executable without its machine code. JAX's own cache, or an
    application that saves it, would get one that loads and then fails to run.
    """

    stored: bytes
    fingerprint: object


_origins = weakref.WeakValueDictionary[int, _Origin]()  # by the identity of their executables


def _load(backend: Any, devices: Any, options: Any, stored: bytes) -> Any:
    executable = backend.deserialize_executable(stored, devices, options)
    _origins[id(executable)] = origin = _Origin(stored, executable.fingerprint)
    executable.keep_alive(origin)
    return executable


def _serialize_from_origins(kind: type, name: str) -> None:
    """Replaces a method whose last argument is an executable, if this version has it."""
    if real := getattr(kind, name, None):

        def serialize(*arguments: Any, **named: Any) -> Any:
            origin = None if named else _origins.get(id(arguments[-1]))
            if origin and origin.fingerprint == arguments[-1].fingerprint:
                return origin.stored
            return real(*arguments, **named)

        setattr(kind, name, serialize)


def _obtain(
    daemon: host.Compiler,
    key: object,
    labels: tuple[str, str],
    build: Callable[[], Any],
    load: Callable[[bytes], Any],
) -> Any:
    """Returns the stored executable, or else the very one that `build` returns."""
    built: list[Any] = []

    def make() -> bytes | None:
        built.append(executable := build())
        stored: bytes | None = daemon.attempt(
            lambda: executable.client.serialize_executable(executable)
        )
        return stored

    found = daemon.get_or_make(key, make, *labels, in_background=True)
    if not built:
        try:
            return load(found or b"")
        except Exception as error:
            daemon.report("jax-unloadable", f"{labels[0]} is compiled again: {error}")
        if mended := make():
            daemon.write(key, mended, *labels)
    return built[0]


def _before(holder: Any, name: str, note: Callable[..., None], daemon: host.Compiler) -> None:
    """Has `note` called before the function, if this version has that."""
    if real := getattr(holder, name, None):

        @functools.wraps(real)
        def noting(*arguments: Any, **named: Any) -> Any:
            daemon.attempt(lambda: note(*arguments, **named))
            return real(*arguments, **named)

        setattr(holder, name, noting)


def adapt(compiler: Any, daemon: host.Compiler) -> None:
    from jax._src import lib, xla_bridge

    keys, compile_and_load = _Keys(), compiler.backend_compile_and_load

    @functools.wraps(compile_and_load)
    def shared(
        backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
    ) -> Any:
        arguments = backend, module, executable_devices, options, host_callbacks

        def describe() -> object:
            key, name = keys.of(*arguments), module.operation.attributes["sym_name"].value
            return key, (name, executable_devices[0].device_kind)

        load = functools.partial(_load, backend, executable_devices, options)
        build = functools.partial(compile_and_load, *arguments)
        described = daemon.attempt(describe)
        return _obtain(daemon, described[0], described[1], build, load) if described else build()

    def note_call(name: str, *_: Any, **__: Any) -> None:
        if not _is_called_by_jax():
            keys.foreign_calls.add(name)

    def note_pass(*_: Any, **__: Any) -> None:
        keys.has_foreign_passes = True

    _serialize_from_origins(lib.xla_client.LoadedExecutable, "serialize")
    _serialize_from_origins(lib.xla_client.Client, "serialize_executable")
    _before(xla_bridge, "_init_backend", keys.note_start, daemon)
    for name in "register_custom_call_target", "register_custom_call_partitioner":
        _before(lib.xla_client, name, note_call, daemon)
    for name in "register_xla_transform", "register_xla_transform_c_api":
        _before(getattr(lib, "_xla", None), name, note_pass, daemon)
    compiler.backend_compile_and_load = shared
    keys.hash_ahead(jax_compiler.largest_files)
