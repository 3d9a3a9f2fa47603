"""Tells from the texts of a build how its result can depend on where they lie.

Nothing here evaluates conditions, so it errs on the side of finding a use.
"""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from compiled.compilers.interface import Backend
from compiled.compilers.scan import code_of
from compiled_daemon.headers.text_facts import remembered

_DIRECTIVE = re.compile(rb"[ \t]*#[ \t]*(\w+)[ \t]*(\w*)")
_NOT_CODE = (b"if", b"ifdef", b"ifndef", b"elif", b"undef", b"error", b"warning")
_LITERAL = re.compile(rb'"(?:[^"\\\n]|\\.)*"')
_OWN_PATH = (
    b"__FILE__",
    b"__builtin_FILE",
    b"__builtin_source_location",
    b"__BASE_FILE__",
    b"__FILE_NAME__",
    b"__builtin_FILE_NAME",
)
# These only show a string, so it is either in the output whole or has no effect.
_SHOWING = re.compile(
    rb"((?<![\w.>])(?<!\w::)(?:__assert_?fail|__assert_rtn|_wassert|v?f?printf)"
    rb"|(?i:pragma)[\s(]+message)\s*$"
)
_CLIMBING_INCLUDE = re.compile(rb'#\s*include\s*"([^"\n]*\.\./[^"\n]*)"')


class Use(enum.IntEnum):
    NONE = 0
    SHOWN = 1  # A search of the output tells whether a path reached it.
    COMPUTED = 2  # The output can depend on a path that it does not hold, as with its length.


_code_of = functools.lru_cache(maxsize=64)(code_of)


class _Mentions(NamedTuple):
    """How one text uses a name that stands for a path."""

    shown_by: frozenset[bytes]  # functions
    held_by: frozenset[bytes]  # macros
    computed: bool


def own_path_use(texts: Sequence[bytes], backend: Backend) -> Use:
    pending = [*_OWN_PATH, *([b"__PRETTY_FUNCTION__"] if backend.types_hold_paths else ())]
    seen, functions = set(pending), set[bytes]()
    # A macro that holds such a name counts as one too, wherever it is used.
    while pending:
        name = pending.pop()
        for found in filter(None, (_mentions(text, name) for text in texts)):
            if found.computed:
                return Use.COMPUTED
            functions |= found.shown_by
            pending += found.held_by - seen
            seen |= found.held_by
    shows = any(_mentions(text, word) for word in backend.path_macros for text in texts)
    called = (*functions, b"__assertfail") if shows else functions
    if any(_defines(text, each) for each in called for text in texts):
        return Use.COMPUTED
    return Use.SHOWN if functions or shows else Use.NONE


@remembered
def _mentions(text: bytes, name: bytes) -> _Mentions | None:
    code = _code_of(text) if name in text else b""
    places = [each.span() for each in re.finditer(rb"%s\b(?<!\w%s)" % (name, name), code)]
    functions, macros, computed = set(), set(), False
    for start, end in places:
        line = _DIRECTIVE.match(code, code.rfind(b"\n", 0, start) + 1)
        if line and (line[1] in _NOT_CODE or line.end() == end):
            continue
        if function := _showing(code, start, end):
            functions.add(function)
        elif line and line[1] == b"define":
            macros.add(line[2])
        else:
            computed = True
    return _Mentions(frozenset(functions), frozenset(macros), computed) if places else None


@remembered
def _defines(text: bytes, macro: bytes) -> bool:
    return bool(re.search(rb"define[ \t]+%s\b" % re.escape(macro), text))


def _showing(code: bytes, start: int, end: int) -> bytes:
    """Returns the function that shows this, if it is a whole argument, literals beside it aside."""
    before = _LITERAL.sub(b" ", code[code.rfind(b"\n", 0, max(0, start - 400)) + 1 : start])
    after = _LITERAL.sub(b" ", code[end : end + 400]).lstrip()
    depth = 0
    for place in reversed(range(len(before))):
        depth += {b")": 1, b"(": -1}.get(before[place : place + 1], 0)
        if depth < 0:
            callee = _SHOWING.search(before, max(0, place - 40), place)
            is_whole = before.rstrip().endswith((b"(", b",")) and after.startswith((b",", b")"))
            return callee[1] if callee and (is_whole or callee[1].endswith(b"message")) else b""
    return b""


def may_spell(texts: Sequence[bytes], folder: bytes) -> bool:
    """Whether an include's name, written out or made by macros, may begin as `folder` does.

    A lookup in that folder may then have come from such a name, and stay there if the folder moves.
    """
    head = folder.partition(b"/")[0]
    start = re.escape(head) + rb"\b" if head else rb"/[\w.]"
    return any(_begins_a_name(text, start) for text in texts)


@remembered
def _begins_a_name(text: bytes, start: bytes) -> bool:
    for match in re.finditer(start, text):
        before = text[text.rfind(b"\n", 0, match.start()) + 1 : match.start()]
        in_comment = before.lstrip().startswith((b"//", b"* ", b"/*")) and b"*/" not in before
        if not in_comment and re.search(_NAME_START + b"$", before):
            return bool(re.search(_NAME_START + start, code_of(text), re.MULTILINE))
    return False


_NAME_START = rb'(?:["<(,=]|^|define\s+\w+(?:\([^)]*\))?\s)[ \t]*(?:\./)?'


def climbs_out(text: bytes, place: bytes, found: set[bytes]) -> bool:
    """Whether the text at `place` has a ".." other than in includes that stay among `found`."""
    names, has_others = _climbs(text, b"../")
    beside = (os.path.normpath(os.path.join(os.path.dirname(place), each)) for each in names)
    return has_others or not found.issuperset(beside)


@remembered
def _climbs(text: bytes, step: bytes) -> tuple[list[bytes], bool]:
    """Returns the quoted includes that hold the step, and whether anything else does."""
    code = _code_of(text) if step in text else b""
    return _CLIMBING_INCLUDE.findall(code), step in _CLIMBING_INCLUDE.sub(b"", code)


def can_be_searched(binary: bytes) -> bool:
    """Machine code and PTX hold their strings as bytes. Bitcode packs them."""
    return binary.startswith((b"\x7fELF", b"//")) and b"BC\xc0\xde" not in binary


def holds_text(binary: bytes, text: bytes) -> bool:
    as_in_ptx = b", ".join(b"%d" % each for each in text)
    return text in binary or as_in_ptx in binary
