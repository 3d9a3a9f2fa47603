"""Makes the manifest of a finished build, and decides whether its paths belong in the key."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence

from compiled import compilers
from compiled.compilers import verbatim
from compiled.compilers.job import Job
from compiled.protocol.records import File
from compiled_daemon.headers.file_macro import path_use
from compiled_daemon.headers.path_uses import can_be_searched, climbs_out, holds_text, may_spell
from compiled_daemon.headers.program_names import name_ties, places_by_name
from compiled_daemon.model.entry import Entry
from compiled_daemon.model.manifest import (
    AS_SPELLED,
    Manifest,
    ManifestPath,
    NamePartsInKey,
    findings_of,
    is_within,
    outermost,
    plain_form,
)


def manifest_of(job: Job, looked: Mapping[bytes, File | None], entry: Entry) -> Manifest:
    assert job.observed
    folders, name = job.observed.folders, job.observed.name
    headers = {path: file.content for path, file in looked.items() if file and not file.folder}
    own = _own_texts(job)
    texts = [*own, *headers.values()]
    searchable = can_be_searched(entry.binary) and verbatim.can_search(entry.meta.outputs)
    searchable |= not entry.binary.strip(b"\0")  # as after a compile that failed
    if name in headers:  # The source can include the file of its own name.
        own.append(headers[name])
    use = path_use(job, own, list(headers.values()))
    all_tied = job.observed.debug or use.computed or (use.shown and not searchable)

    ties, beside = NamePartsInKey(), {}
    if job.verbatim:
        is_free = searchable and not job.observed.debug and not use.name_computed
        ties = (
            name_ties(job, texts, looked, entry)
            if is_free
            else NamePartsInKey(*os.path.split(name))
        )
        beside = places_by_name(job, texts, ties, looked)
    others = {path: file for path, file in looked.items() if path not in beside}
    bases = [] if all_tied else _bases(job, others, texts, entry.binary)
    paths = sorted(path for path in others if not _only_leads_to(bases, path, looked[path]))
    placed = {_place(path, bases): path for path in paths}
    places = sorted((placed | {place: path for path, place in beside.items() if place}).items())
    movable = (_place(plain_form(each), bases) for each in folders)
    return Manifest(
        folders=tuple(
            ManifestPath(AS_SPELLED, folder) if place.base == AS_SPELLED else place
            for folder, place in zip(folders, movable, strict=True)
        ),
        lookups=tuple(place for place, _ in places),
        findings=findings_of(
            [place.path(bases, name) for place, _ in places],
            [looked[path] for _, path in places],
            job.observed.debug,
        ),
        bases=tuple(bases),
        ties=ties,
        name=name,
    )


def _own_texts(job: Job) -> list[bytes]:
    """Returns the texts that came with the request."""
    assert job.observed
    # As macros, so that -DNAME=__FILE__ counts where NAME is used.
    flags = (
        b"#define " + each[2:].replace(b"=", b" ", 1) if each.startswith(b"-D") else each
        for each in job.flags
    )
    given = *job.observed.given.values(), *(text for _, text in job.embedded)
    return [job.source, *flags, *given]


def _bases(
    job: Job, looked: Mapping[bytes, File | None], texts: Sequence[bytes], binary: bytes
) -> list[bytes]:
    """Returns the folders that can move without any effect on the output."""
    assert job.observed
    backend, folders = compilers.get(job.backend), job.observed.folders
    headers = {path: file.content for path, file in looked.items() if file and not file.folder}
    own = _own_texts(job)
    bases = outermost(map(plain_form, folders))
    # A compiler spells a path as the folder is spelled, and such a lookup must be recognised.
    odd = [
        each for each in folders if _place(each.rstrip(b"/"), bases).path(bases) != plain_form(each)
    ]
    if any(os.path.basename(os.path.normpath(each)) not in (b".", b"..") for each in odd):
        return []
    if backend.normalises_paths:
        found = {path for path in headers if _place(path, bases).base != AS_SPELLED}
        placed = (*((text, b"") for text in own), *((text, path) for path, text in headers.items()))
        if any(climbs_out(text, path, found) for text, path in placed):
            bases = _one_base(
                bases, [path for path in looked if not _only_leads_to(bases, path, looked[path])]
            )
    if any(holds_text(binary, each + b"/") or may_spell(texts, each) for each in bases):
        return []
    return bases


def _one_base(bases: Sequence[bytes], paths: Sequence[bytes]) -> list[bytes]:
    """A lookup that climbed out of its folder does not show which, so all must move together."""
    if not bases or not all(each.startswith(b"/") for each in bases):
        return []
    common = os.path.commonpath([*bases, *(each for each in paths if each.startswith(b"/"))])
    return [] if common == b"/" else [common]


def _place(path: bytes, bases: Sequence[bytes]) -> ManifestPath:
    return _place_among(path, *bases)


@functools.lru_cache(maxsize=8192)  # The programs of one application share their headers.
def _place_among(path: bytes, *bases: bytes) -> ManifestPath:
    for number, base in enumerate(bases):
        for spelling in base, b"./" + base:
            if is_within(path, spelling):
                return ManifestPath(number, path.removeprefix(spelling))
    return ManifestPath(AS_SPELLED, path)


def _only_leads_to(bases: Sequence[bytes], path: bytes, file: File | None) -> bool:
    """NVRTC looks at the folders above an include folder, which are others after a move."""
    return bool(file and file.folder and any(each.startswith(path + b"/") for each in bases))
