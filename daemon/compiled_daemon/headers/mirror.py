"""Arranges a caller's headers as a job that does not say where they came from.

    work/          the caller's working folder
    include-0/ ... those include folders, in order, that hold something

Each lies as many folders deep as the includes climb with "..".
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from compiled.compilers.interface import Options
from compiled.compilers.job import Job
from compiled.compilers.scan import BOM, scan
from compiled.errors import UnservableError
from compiled_daemon.headers.search import ABSOLUTE, ROOT_ALIAS, WORKING, Headers, Place, Search

_MAX_CLIMB = 8
_ABSOLUTE_NAME = re.compile(rb'(\b(?:include|__has_include)[ \t(]*["<])/')


class Mirror(NamedTuple):
    job: Job
    renames: dict[bytes, bytes]  # how paths in the worker's log begin, and how the caller's do


def arrange(
    backend: str, source: bytes, options: Options, search: Search, headers: Headers
) -> Mirror:
    climb = max((_climb(place.path) for place in headers.looked), default=0)
    if climb > _MAX_CLIMB:
        raise _unsupported(f'an include climbs over {_MAX_CLIMB} folders with ".."')
    padding = b"/.up" * climb
    used = sorted({place.root for place, file in headers.looked.items() if file} - {WORKING})
    roots = {root: b"include-%d%s" % (n, padding) for n, root in enumerate(used)}
    folders = {root: b"../" * (climb + 1) + folder for root, folder in roots.items()}
    roots[WORKING] = b"work" + padding
    absolute = any(place.root == ABSOLUTE for place in headers.looked)

    files: dict[bytes, bytes] = {}
    links: dict[bytes, bytes] = {}
    once: dict[tuple[int, int], bytes] = {}
    places: dict[bytes, Place] = {}
    directories = set(roots.values())
    for place, file in headers.looked.items():
        if file is None:
            continue
        path = os.path.normpath(os.path.join(roots[place.root], place.path))
        directories.update(_passed(roots[place.root], place.path))
        if headers.looked[places.setdefault(path, place)] != file:
            raise _ambiguous(search, place)
        if places[path] != place:
            continue
        # "#pragma once" goes by the file, whatever path leads to it.
        if file.inode and b"once" in file.content:
            first = once.setdefault((file.device, file.inode), path)
            if first != path:
                links[path] = first
                continue
        content = _aliased(file.content) if absolute else file.content
        if headers.names_itself or options.debug:
            name = re.sub(rb'[\\"\n]', lambda c: b"\\%03o" % c[0][0], search.spelling(place))
            content = b'#line 1 "%s"\n%s' % (name, content.removeprefix(BOM))
        files[path] = content

    for place, file in headers.looked.items():
        if file is None and place.root in roots:
            path = os.path.normpath(os.path.join(roots[place.root], place.path))
            if path in places and directories.issuperset(_passed(roots[place.root], place.path)):
                raise _ambiguous(search, place)

    job = Job(
        backend=backend,
        source=_aliased(source) if absolute else source,
        flags=options.flags,
        folders=tuple(folders.values()),
        cwd=roots[WORKING],
        files=tuple(sorted(files.items())),
        links=tuple(sorted(links.items())),
        directories=tuple(sorted(directories)) if files else (),
        absent=tuple(sorted(name for name in headers.absent if not name.startswith(b"/"))),
    )
    renames = {folder + b"/": search.spelling(Place(root, b"")) for root, folder in folders.items()}
    if absolute:
        renames[ROOT_ALIAS + b"/"] = b"/"
    return Mirror(job, renames)


def _climb(path: bytes) -> int:
    return os.path.normpath(path).split(b"/").count(b"..")


def _passed(root: bytes, path: bytes) -> list[bytes]:
    """The folders that opening `path` goes through."""
    parts = path.split(b"/")
    return [os.path.normpath(b"/".join((root, *parts[:n]))) for n in range(1, len(parts))]


def _aliased(text: bytes) -> bytes:
    """Point absolute includes into the snapshot."""
    if not any(each.name.startswith(b"/") for each in scan(text).includes):
        return text
    text = _ABSOLUTE_NAME.sub(rb"\1" + ROOT_ALIAS + b"/", text)
    if any(each.name.startswith(b"/") for each in scan(text).includes):
        raise _unsupported("an include with an absolute path is written in an unusual way")
    return text


def _ambiguous(search: Search, place: Place) -> UnservableError:
    path = os.fsdecode(search.spelling(place))
    return _unsupported(f'{path} goes through a symbolic link and back with ".."')


def _unsupported(text: str) -> UnservableError:
    return UnservableError(text, reason="unsupported-include")
