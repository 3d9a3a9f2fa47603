"""Spares the driver its second compile, by putting a worker's files into the driver's own cache.

When the process exits, the daemon is told which launches the driver still had to compile for.
"""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from compiled.client.base import BaseClient
from compiled.client.steps import Ask, Steps, work
from compiled.client.transport.blocking import ConnectionPool
from compiled.client.transport.endpoint import Endpoint
from compiled.compilers import driver_cache
from compiled.opencl.served import Served
from compiled.protocol.frames import Fields

_MOST_WATCHED = 4096


class _Watched:
    def __init__(self, socket: Path, root: str, built: Served) -> None:
        self.socket = socket
        self.root = root
        self.folder = built.launch_folder
        self.known = built.driver_files


_watched: dict[str, _Watched] = {}
os.register_at_fork(after_in_child=_watched.clear)


def fill_driver_cache(client: BaseClient, replies: Sequence[Served]) -> Steps[None]:
    """Call this before the binaries are loaded."""
    for built in replies:
        root = driver_cache.folder(built.driver_cache)
        if root and built.launch_folder:
            _watch(client.endpoint.path, root, built)
        if paths := driver_cache.missing(root, built.driver_files):
            (reply,) = yield Ask([_request(built.digest, paths, wait=True)], may_start=False)
            if reply["type"] == "driverfiles":
                files = zip(paths, reply["contents"], strict=False)
                yield from work(functools.partial(driver_cache.store, root, files))


def _request(digest: str, paths: Sequence[str], *, wait: bool) -> Fields:
    return {"type": "getdriverfiles", "digest": digest, "paths": paths, "wait": wait}


def _watch(socket: Path, root: str, built: Served) -> None:
    if len(_watched) < _MOST_WATCHED:
        _watched[built.digest] = _Watched(socket, root, built)


@atexit.register
def _report() -> None:
    import glob

    requests: dict[Path, list[Fields]] = {}
    for digest, each in list(_watched.items()):
        found = glob.glob(f"{each.folder}/*/[1-9]*/*.so", root_dir=each.root)
        if new := set(found).difference(each.known):
            requests.setdefault(each.socket, []).append(_request(digest, tuple(new), wait=False))
    for socket, its in requests.items():
        pool = ConnectionPool(Endpoint(socket, False, None))
        pool.ask(its, False, None)
        pool.close()
