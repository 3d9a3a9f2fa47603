"""Identifies the compiler behind JAX: jaxlib, and for a GPU its plug-in and NVIDIA's software."""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from . import host, identity

_CUDA_TOOLS = "bin/ptxas", "bin/nvlink", "nvvm/libdevice/libdevice.10.bc"
_CUDA_PLUGIN = re.compile(r"(xla_cuda|pjrt_c_api_gpu)_plugin\.so")
_CUDA_LIBRARIES = "libcuda", "libcudnn", "libcublas", "libcublasLt", "libnvJitLink", "libnvrtc"


def _libraries_of(module: Any) -> list[str]:
    """Returns the native libraries in the module's folder."""
    folder = glob.escape(os.path.dirname(module.__file__))
    return sorted(map(os.path.realpath, glob.glob(f"{folder}/*.so")))


def _cuda_tools(plugin: str, preferred: Iterable[str]) -> list[str]:
    """Returns each copy that XLA may take. It goes on to the next if one is of a bad version."""
    beside = [f"{up}/nvidia/{name}" for up in ("..", "../..") for name in ("cu13", "cuda_nvcc")]
    beside += "cuda", "../../../..", "../../../../.."
    roots = [*preferred, *(os.environ.get(f"CUDA_{each}") for each in ("HOME", "PATH", "ROOT"))]
    roots += "/usr/local/cuda", "/opt/cuda", *(f"{os.path.dirname(plugin)}/{e}" for e in beside)
    paths = [f"{root}/{tool}" for root in roots if root for tool in _CUDA_TOOLS]
    paths += (os.path.join(f, tool) for f in os.get_exec_path() for tool in ("ptxas", "nvlink"))
    paths.append("libdevice.10.bc")  # XLA's last resort is the working folder.
    return list(dict.fromkeys(os.path.realpath(each) for each in paths if os.path.isfile(each)))


def files(platform: str, cuda_folders: Iterable[str]) -> list[str]:
    """Returns the files whose contents are in the key."""
    from jax._src import lib

    paths = _libraries_of(sys.modules["jaxlib.version"])
    if platform == "cuda":
        plugins = [each for each in identity.mapped_files() if _CUDA_PLUGIN.search(each)]
        if len(plugins) != 1 or not lib.cuda_versions:
            raise host.UnservedError("jax-backend", "JAX's plug-in for CUDA was not recognised")
        paths += *plugins, *_libraries_of(lib.cuda_versions), *_cuda_tools(plugins[0], cuda_folders)
    return paths


def largest_files() -> list[str]:
    """Returns those that take the longest to hash, as far as they are known at JAX's import."""
    jaxlib = sys.modules["jaxlib.version"]
    packages = glob.escape(os.path.dirname(os.path.dirname(jaxlib.__file__ or "")))
    plugins = glob.glob(f"{packages}/jax_plugins/*/xla_cuda_plugin.so")
    return [*_libraries_of(jaxlib), *map(os.path.realpath, plugins)]


def _cuda_libraries() -> object:
    from jax._src.lib import cuda_versions

    # These calls also load the two libraries. cuDNN's version stands for the parts that it loads
    # later, since it refuses those of another version.
    versions = cuda_versions.cudnn_get_version(), cuda_versions.cublas_get_version()
    loaded = identity.loaded_libraries(*_CUDA_LIBRARIES)
    if "libcuda" not in dict(loaded):
        raise host.UnservedError("jax-backend", "the file of NVIDIA's driver was not found")
    return versions, loaded


@functools.cache
def digest(platform: str, cuda_folders: tuple[str, ...]) -> str:
    paths = files(platform, cuda_folders)
    parts = host.digests(paths), _cuda_libraries() if platform == "cuda" else None
    if replaced := {f"{each} (deleted)" for each in paths}.intersection(identity.mapped_files()):
        raise host.UnservedError("jax-backend", f"this process still runs {min(replaced)}")
    return hashlib.sha256(repr(parts).encode()).hexdigest()
