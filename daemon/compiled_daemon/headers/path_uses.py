"""Tells from the texts of a build how its result can depend on where they lie.

Nothing here evaluates conditions, so it errs on the side of finding a use.
"""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Iterator, Sequence

from compiled.compilers.scan import code_of

_DIRECTIVE = re.compile(rb"[ \t]*#[ \t]*(\w+)[ \t]*(\w*)")
_NOT_CODE = (b"if", b"ifdef", b"ifndef", b"elif", b"undef", b"error", b"warning")
_LITERAL = re.compile(rb'"(?:[^"\\\n]|\\.)*"')
_OWN_PATH = (b"__FILE__", b"__builtin_FILE", b"__builtin_source_location")
# These only show a string, so it is either in the output whole or has no effect.
_SHOWING = re.compile(rb"\b(?:__assert_?fail|__assert_rtn|_wassert|v?f?printf|message)\s*$")
_CLIMBING_INCLUDE = re.compile(rb'#\s*include\s*"([^"\n]*\.\./[^"\n]*)"')


class Use(enum.IntEnum):
    NONE = 0
    SHOWN = 1  # A search of the output tells whether a path reached it.
    COMPUTED = 2  # The output can depend on a path that it does not hold, as with its length.


_code_of = functools.lru_cache(maxsize=256)(code_of)


def own_path_use(texts: Sequence[bytes], macros: Sequence[bytes]) -> Use:
    """`macros` are the compiler's own that show __FILE__, such as `assert`."""
    result, seen = Use.NONE, set(_OWN_PATH)
    pending = list(_OWN_PATH)
    # A macro that holds such a name counts as one too, wherever it is used.
    while pending:
        for code, start, end in _occurrences(texts, pending.pop()):
            line = _DIRECTIVE.match(code, code.rfind(b"\n", 0, start) + 1)
            if line and (line[1] in _NOT_CODE or line.end() == end):
                continue
            if _is_shown(code, start, end):
                result = Use.SHOWN
            elif not line or line[1] != b"define":
                return Use.COMPUTED
            elif line[2] not in seen:
                seen.add(line[2])
                pending.append(line[2])
    shows = any(word in text for text in texts for word in (*macros, b"__PRETTY_FUNCTION__"))
    return Use.SHOWN if shows else result


def _occurrences(texts: Sequence[bytes], name: bytes) -> Iterator[tuple[bytes, int, int]]:
    word = re.compile(rb"%s\b(?<!\w%s)" % (name, name))
    for code in (_code_of(text) for text in texts if name in text):
        yield from ((code, *match.span()) for match in word.finditer(code))


def _is_shown(code: bytes, start: int, end: int) -> bool:
    """Whether this is a whole argument, literals beside it aside, of a function that shows it."""
    before = _LITERAL.sub(b" ", code[code.rfind(b"\n", 0, max(0, start - 400)) + 1 : start])
    after = _LITERAL.sub(b" ", code[end : end + 400]).lstrip()
    depth = 0
    for place in reversed(range(len(before))):
        depth += {b")": 1, b"(": -1}.get(before[place : place + 1], 0)
        if depth < 0:
            callee = _SHOWING.search(before, max(0, place - 40), place)
            is_whole = before.rstrip().endswith((b"(", b",")) and after.startswith((b",", b")"))
            return bool(callee and (is_whole or callee[0].startswith(b"message")))
    return False


def may_spell(texts: Sequence[bytes], folder: bytes) -> bool:
    """Whether an include's name, written out or made by macros, may begin as `folder` does.

    A lookup in that folder may then have come from such a name, and stay there if the folder moves.
    """
    head = folder.partition(b"/")[0]
    start = re.escape(head) + rb"\b" if head else rb"/[\w.]"
    return any(_begins_a_name(text, start) for text in texts)


@functools.lru_cache(maxsize=4096)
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
    if b"../" not in text:
        return False
    code = _code_of(text)
    beside = (
        os.path.join(os.path.dirname(place), each) for each in _CLIMBING_INCLUDE.findall(code)
    )
    stays = found.issuperset(map(os.path.normpath, beside))
    return not stays or b"../" in _CLIMBING_INCLUDE.sub(b"", code)
