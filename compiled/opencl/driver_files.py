"""Spares the driver its second compile, by putting a worker's files into the driver's own cache.

When the process exits, the daemon is told which launches the driver still had to compile for.
"""

from __future__ import annotations

import atexit
import functools
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from compiled.client import calls
from compiled.client.base import BaseClient
from compiled.client.calls import Ask, Steps
from compiled.client.transport.blocking import ConnectionPool
from compiled.client.transport.endpoint import Endpoint
from compiled.compilers import driver_cache
from compiled.protocol import messages as m

_MOST_WATCHED = 4096


class _Watched(NamedTuple):
    socket: Path
    root: str
    folder: str
    known: tuple[str, ...]


_watched: dict[str, _Watched] = {}
os.register_at_fork(after_in_child=_watched.clear)


def fill_driver_cache(client: BaseClient, replies: Sequence[m.Built]) -> Steps[None]:
    """Call this before the binaries are loaded."""
    for built in replies:
        root = driver_cache.folder(built.driver_cache)
        if root and built.launch_folder:
            _watch(client.endpoint.path, root, built)
        if paths := driver_cache.missing(root, built.driver_files):
            (reply,) = yield Ask([m.GetDriverFiles(built.digest, paths, wait=True)], False)
            if isinstance(reply, m.DriverFiles):
                files = zip(paths, reply.contents, strict=False)
                yield from calls.work(functools.partial(driver_cache.store, root, files))


def _watch(socket: Path, root: str, built: m.Built) -> None:
    if len(_watched) < _MOST_WATCHED:
        _watched[built.digest] = _Watched(socket, root, built.launch_folder, built.driver_files)


@atexit.register
def _report() -> None:
    requests: dict[Path, list[m.Request]] = {}
    for digest, each in list(_watched.items()):
        found = glob.glob(f"{each.folder}/*/[1-9]*/*.so", root_dir=each.root)
        if new := set(found).difference(each.known):
            requests.setdefault(each.socket, []).append(m.GetDriverFiles(digest, tuple(new)))
    for socket, its in requests.items():
        pool = ConnectionPool(Endpoint(socket, False, None))
        pool.ask(its, False, None)
        pool.close()
