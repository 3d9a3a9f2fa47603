"""Tells whether a program can read the name of the folder in which its source was generated."""

from __future__ import annotations

import re
from collections.abc import Iterable

from compiled_daemon.commands import probes
from compiled_daemon.commands.request import Request
from compiled_daemon.commands.trace import Trace

# As default arguments, these give the path of whichever file calls the function.
_BUILTINS = b"__builtin_FILE", b"__builtin_source_location"
# The `assert` of newer glibcs ends so. As a statement, it names the file that it stands in.
_ASSERT = re.compile(
    rb", __builtin_FILE \(\), __builtin_LINE \(\), __extension__ __PRETTY_FUNCTION__\)\)\s*;"
)
# CUB includes these. One defines `source_location`, and the other uses it only on the host.
_FOR_HOST_ERRORS = re.compile(rb'/cuda/std/(?:source_location|__exception/cuda_error\.h)"')
# What those two headers define. Any other file that uses one of these may get its own path.
_HOST_ERROR_NAMES = b"source_location", b"__format_cuda_error", b"__throw_cuda_error"


async def can_read_its_folder(request: Request, trace: Trace, files: list[bytes]) -> bool:
    """Whether an input names that folder, or the preprocessed text does or may ask for it."""
    texts = trace.written if request.options.has("-E") else trace.names(b"i")
    if request.options.is_nvcc and not (texts or request.source.endswith(b".ptx")):
        return True
    for folder in request.folders:
        if await probes.any_holds(request.caller, folder, [*texts, *files]):
            return True
    may_ask = trace.names(b"i") and request.is_named(request.folders[0])
    return bool(may_ask) and await _asks_for_its_path(request, texts)


async def _asks_for_its_path(request: Request, texts: list[bytes]) -> bool:
    places = await _places_of(_BUILTINS, request, texts)
    if places is None:
        return True
    if not places:
        return False
    if not request.options.has("-cubin", "-ptx", "-fatbin"):
        return True
    if not all(map(_FOR_HOST_ERRORS.search, places)):
        return True
    places = await _places_of(_HOST_ERROR_NAMES, request, texts)
    return places is None or not all(map(_FOR_HOST_ERRORS.search, places))


async def _places_of(
    words: Iterable[bytes], request: Request, texts: list[bytes]
) -> set[bytes] | None:
    """Returns the line markers of the headers that use these words, other than in an `assert`.

    It is None if a generated file has one of them, or if that cannot be told.
    """
    places = set()
    for word in words:
        if (lines := await probes.lines_with(request.caller, word, texts)) is None:
            return None
        if any(folder in marker for marker, _ in lines for folder in request.folders):
            return None
        places |= {marker for marker, line in lines if word in _ASSERT.sub(b"", line)}
    return places
