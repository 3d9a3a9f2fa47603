"""Tells the daemon, when the process exits, which launches PoCL had to compile for."""

from __future__ import annotations

import atexit
import glob
import os
from pathlib import Path
from typing import NamedTuple

from compiled import messages as m
from compiled.transport.blocking import Pool
from compiled.transport.endpoint import Endpoint

_MOST = 4096


class _Watched(NamedTuple):
    socket: Path
    root: str
    folder: str
    known: tuple[str, ...]


_watched: dict[str, _Watched] = {}
os.register_at_fork(after_in_child=_watched.clear)


def watch(socket: Path, root: str, built: m.Built) -> None:
    if len(_watched) < _MOST:
        _watched[built.digest] = _Watched(socket, root, built.launch_folder, built.driver_files)


@atexit.register
def _report() -> None:
    requests: dict[Path, list[m.Request]] = {}
    for digest, each in list(_watched.items()):
        found = glob.glob(f"{each.folder}/*/[1-9]*/*.so", root_dir=each.root)
        if new := set(found).difference(each.known):
            requests.setdefault(each.socket, []).append(m.GetDriverFiles(digest, tuple(new)))
    for socket, its in requests.items():
        pool = Pool(Endpoint(socket, False, None))
        pool.ask(its, False, None)
        pool.close()
