"""Sends a client's own routines along with the requests that name them."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from compiled.client.transport.session import AnyRequest
from compiled.protocol import messages as m
from compiled.protocol.records import OwnRoutine

if TYPE_CHECKING:
    from compiled.config import Config


def config_at(path: Path) -> Config:
    try:
        return _loaded(path, path.stat().st_ctime_ns)
    except OSError:
        return _loaded(path, 0)  # This raises the error in words.


@functools.lru_cache(maxsize=32)
def _loaded(path: Path, changed: int) -> Config:
    from compiled.config import load

    return load(path)


def find(path: Path | None, name: str) -> OwnRoutine | None:
    """Returns the routine that the config at `path` has under this name, short or whole."""
    if path and name:
        config = config_at(path)
        for wanted in f"{config.library}/{name}", name:
            for routine in config.routines:
                if routine.name == wanted:
                    return OwnRoutine(routine, config.tuning_entries)
    return None


def attached(path: Path, request: AnyRequest) -> Any:
    """Returns the request with the routine that it names, and with that routine's whole name."""
    if isinstance(request, dict):
        own = find(path, request.get("routine", ""))
        return request | {"own_routine": own, "routine": own.routine.name} if own else request
    if isinstance(request, m.Pin):
        return replace(request, build=attached(path, request.build))
    if (query := getattr(request, "query", None)) and (own := find(path, query.routine)):
        return replace(request, query=replace(query, routine=own.routine.name))
    for field in "routine", "kernel":
        if own := find(path, getattr(request, field, None) or ""):
            return replace(request, own_routine=own, **{field: own.routine.name})
    return request
