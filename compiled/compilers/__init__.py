"""The back ends. Each folder here is one, and its `BACKEND` implements `interface.Backend`."""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING

from compiled.errors import RequestError, unknown

if TYPE_CHECKING:
    from compiled.compilers.interface import Backend


@functools.cache
def names() -> tuple[str, ...]:
    """Returns the names of all back ends, with the default first."""
    with os.scandir(os.path.dirname(__file__)) as found:
        folders = [each.name for each in found if each.is_dir() and each.name[0].isalpha()]
    return tuple(sorted(folders, key=lambda name: (name != "opencl", name)))


@functools.lru_cache(maxsize=32)
def get(name: str) -> Backend:
    if name.lower() not in names():
        raise RequestError(unknown("back end", name, names()))
    backend: Backend = importlib.import_module(f"{__name__}.{name.lower()}").BACKEND
    return backend


@functools.cache
def all_variables() -> tuple[bytes, ...]:
    """Returns how the names of the variables that any compiler reads begin."""
    return tuple(dict.fromkeys(prefix for name in names() for prefix in get(name).variables))
