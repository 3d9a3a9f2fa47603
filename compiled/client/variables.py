"""The environment variables that a client sends along with its requests."""

from __future__ import annotations

import contextlib
import functools
import os

from compiled import compilers
from compiled.base import environ

_PATHS = (
    b"LD_LIBRARY_PATH=",
    b"OCL_ICD_VENDORS=",
    b"OCL_ICD_FILENAMES=",
    b"OPENCL_VENDOR_PATH=",
    b"CUDA_HOME=",
    b"CUDA_PATH=",
    b"ROCM_PATH=",
    b"HIP_PATH=",
)


def environment(backend: str | None = None) -> tuple[bytes, ...]:
    """Returns the variables that compilers read, and those that name this process's compilers.

    Only the compiler of `backend` counts, if that is given.
    """
    prefixes = compilers.get(backend).variables if backend else compilers.all_variables()
    items = beginning_with(prefixes)
    for name in [backend] if backend else compilers.names():
        items += compilers.get(name).caller_variables()
    return items


def beginning_with(prefixes: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """Returns NAME=value for each variable whose name begins so, as a worker needs it."""
    items = _selection(prefixes).now()
    if any(item.startswith(_PATHS) for item in items):
        items = tuple(map(_with_absolute_paths, items))
    return items


_selection = functools.cache(environ.Selection)


def _with_absolute_paths(item: bytes) -> bytes:
    """A worker has another working folder."""
    name, _, value = item.partition(b"=")
    if not (value and item.startswith(_PATHS)):
        return item
    paths = value.split(b":")
    # In the other variables, a name that is no file here is for the loader to look up.
    is_search_path = name == b"LD_LIBRARY_PATH"
    with contextlib.suppress(FileNotFoundError):  # The working folder has been removed.
        paths = [
            os.path.abspath(each)
            if not each.startswith((b"/", b"$"))
            and (is_search_path or (each and os.path.exists(each)))
            else each
            for each in paths
        ]
    return name + b"=" + b":".join(paths)
