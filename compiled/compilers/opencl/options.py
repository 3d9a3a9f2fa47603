"""OpenCL build options, which a driver takes as one string."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from compiled.compilers.options import HIDDEN_OPTION
from compiled.errors import UnservableError

if TYPE_CHECKING:
    from compiled.compilers.interface import Options

# These are compiled at first use, which a client's hit never comes to.
_WORD = rb'(?:"[^"]*"|\S)+'
_NEXT_OPTION = rb"\s+(?=-[A-Za-z-])"
_ODD_FOLDER = rb"^[=-]|['\\]"
# Options that are known to touch no file. Any other goes to the caller's own driver.
_SUPPORTED = (
    rb"(?s)-[DU].*|-I|-create-library|-enable-link-options|-(?:cl|nv)-[\w.=+,-]+|-w|-W[\w=+-]+|-g\d?|-O[\dsz]?"
    rb"|-f(?:no-)?(?:bin-\w+|fast-math|unroll-loops|fp-contract=\w+|denormal-fp-math=[\w-]+)"
)


@functools.lru_cache(maxsize=256)
def parse(given: bytes | tuple[bytes, ...]) -> Options:
    from compiled.compilers.interface import Options

    words = iter(re.findall(_WORD, given)) if isinstance(given, bytes) else _words(given)
    flags, folders = [], []
    for word in words:
        if word in (b"-I", b"-D", b"-U"):
            word += next(words, b"")
        if word.startswith(b"-I") and word != b"-I":
            folders.append(word[2:].replace(b'"', b""))
        else:
            flags.append(word)
    unsupported = [f for f in flags if not re.fullmatch(_SUPPORTED, f) or HIDDEN_OPTION.search(f)]
    debug = any(flag.startswith(b"-g") for flag in flags)
    return Options(tuple(flags), tuple(folders), tuple(unsupported), debug)


def _words(items: Sequence[bytes]) -> Iterator[bytes]:
    """PyOpenCL joins items with spaces, so one item may hold several options. Other spaces are
    meant as part of a folder or a value, and need quotes to reach the driver as such."""
    previous = b""
    for item in items:
        if previous == b"-I":
            yield item
        elif b'"' in item:
            yield from re.findall(_WORD, item)
        else:
            for word in filter(None, re.split(_NEXT_OPTION, item.strip())):
                word = re.sub(rb"^(-[DUI])\s+", rb"\1", word)
                name, equals, value = word.partition(b"=")
                if word.startswith(b"-I"):
                    yield word
                elif equals and (previous == b"-D" or name.startswith(b"-D")):
                    yield name + equals + _quoted(value)
                else:
                    yield from word.split()
        previous = item


def _quoted(text: bytes) -> bytes:
    return b'"%s"' % text if re.search(rb"\s", text) else text


def join(flags: Sequence[bytes], folders: Sequence[bytes] = ()) -> bytes:
    # Folders go first, so that a flag that lacks its value cannot take one for it.
    return b" ".join([*(b"-I " + _quoted(folder) for folder in folders), *flags])


def separated(given: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """PyOpenCL joins a list with spaces, so the item after a "-I" may hold further options."""
    if not any(b" -" in item for item in given):
        return given
    result: list[bytes] = []
    for item in given:
        is_several = result[-1:] == [b"-I"] and not os.path.isdir(item.replace(b'"', b""))
        result += re.split(_NEXT_OPTION, item, maxsplit=1) if is_several else [item]
    return tuple(result)


def check_raw(given: bytes, *, spaces_only: bool, strips_quotes: bool) -> None:
    """Raises UnservableError if a driver with these habits reads `given` unlike `parse`."""
    unquoted = re.sub(rb'"[^"]*"', b"", given)
    if spaces_only and re.search(rb"[\t-\r]", unquoted):
        problem = "a tab or a line break, at which this driver does not split them"
    elif not strips_quotes and re.search(rb'(?:^|\s)(?:-I\s*[^\s"]*|-[DU]\s+)"', given):
        problem = "a quoted folder or macro, whose quotes this driver does not remove"
    elif b'"' in unquoted.replace(b'\\"', b"") or any(
        re.search(_ODD_FOLDER, each) for each in parse(given).folders
    ):
        problem = "a folder or a quote that drivers read in different ways"
    else:
        return
    raise UnservableError(f"the options hold {problem}", reason="option")
