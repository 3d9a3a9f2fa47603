"""Finds NVRTC and the toolkit's headers, without loading anything.

The order is that of NVIDIA's own Python packages: wheels, conda, the dynamic linker, CUDA_HOME.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from compiled.protocol.records import LoadedFile

NAMES = ("libnvrtc.so.13", "libnvrtc.so.12")
CURE = "install it with: pip install 'compiled-daemon[cuda]', or '[cuda12]' for CUDA 12"
_VARIABLES = ("CONDA_PREFIX", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH")


def library(packages: Sequence[str] | None = None) -> LoadedFile | None:
    """Returns the NVRTC that this process would load, or a Python with these `packages`."""
    folders = tuple(sys.path if packages is None else packages)
    path = _search(folders, *(os.environ.get(name, "") for name in _VARIABLES))
    if path and (file := LoadedFile.at(path)).size >= 0:
        return file
    if path:
        _search.cache_clear()
        return library(packages)
    return None


@functools.lru_cache(maxsize=4)
def _search(packages: Sequence[str], conda: str, linker_path: str, *homes: str) -> bytes:
    names = _names(packages)
    for folder in _library_folders(packages, conda, linker_path, homes):
        for name in names:
            if os.path.isfile(path := os.path.join(folder, name)):
                return os.fsencode(os.path.abspath(path))
    return b""


def _names(packages: Sequence[str]) -> Sequence[str]:
    """Wheels of both versions can be installed, and then that of cuda-bindings goes first."""
    for folder in packages:
        with contextlib.suppress(OSError):
            if any(name.startswith("cuda_bindings-12.") for name in os.listdir(folder)):
                return NAMES[::-1]
    return NAMES


def _library_folders(
    packages: Sequence[str], conda: str, linker_path: str, homes: Sequence[str]
) -> Iterator[str]:
    wheels = {NAMES[0]: "cu13", NAMES[1]: "cuda_nvrtc"}
    for name in _names(packages):
        yield from (os.path.join(each, "nvidia", wheels[name], "lib") for each in packages)
    if conda:
        yield f"{conda}/lib"
    yield from filter(None, linker_path.split(":"))
    with contextlib.suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
        yield from map(
            os.fsdecode, re.findall(rb"\0(/[^\0]*)/libnvrtc\.so\.\d+(?=\0)", cache.read())
        )
    for home in filter(None, (*homes, "/usr/local/cuda")):
        yield from (f"{home}/lib64", f"{home}/lib")


@functools.cache
def headers(library: bytes) -> tuple[Path, ...]:
    """Returns the include folders that go with this NVRTC: the runtime's, then those of CCCL."""
    runtime = next(
        (each for each in _include_folders(library) if _version(each) // 1000 == _major(library)),
        None,
    )
    if runtime is None:
        return ()
    places = runtime / "cccl", runtime.parent.parent / "cuda_cccl/include"
    return tuple(each.resolve() for each in (runtime, *places) if each.is_dir())


def runtime_parts(folders: Sequence[Path]) -> list[Path]:
    """Returns the folders that the runtime's headers need and its wheel lacks, if they can be had.

    They are taken from another wheel, or from an installed toolkit of the very same version.
    """
    if not folders:
        return []
    version, nvidia = _version(folders[0]), folders[0].parent.parent
    same = [each for each in toolkit_folders() if _version(each) == version]
    places = [nvidia / "cuda_nvcc/include", *same, *(each / "cccl" for each in same)]
    lacking = (
        name for name in ("crt", "cuda", "nv") if not any((f / name).is_dir() for f in folders)
    )
    found = (next((p / name for p in places if (p / name).is_dir()), None) for name in lacking)
    return list(filter(None, found))


def _include_folders(library: bytes) -> Iterator[Path]:
    given = Path(os.fsdecode(library))
    for prefix in given.parent.parent, given.resolve().parent.parent:
        yield from (
            prefix / "include",
            prefix.parent / "cuda_runtime/include",
            prefix.parent / "include",
        )
        yield from sorted(prefix.glob("targets/*/include"))
    yield from toolkit_folders()


def toolkit_folders() -> list[Path]:
    homes = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"
    return [Path(each, "include") for each in homes if each]


def _major(library: bytes) -> int:
    match = re.search(rb"\.so\.(\d+)[\d.]*$", os.path.realpath(library))
    return int(match[1]) if match else 0


def _version(folder: Path) -> int:
    """Returns the version of the runtime whose headers lie there, such as 12080, or else 0."""
    with contextlib.suppress(OSError):
        text = (folder / "cuda_runtime_api.h").read_bytes()
        if match := re.search(rb"#define +CUDART_VERSION +(\d+)", text):
            return int(match[1])
    return 0
