"""The include scanner may name too much, but never too little."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compiled.compilers.scan import scan

GAPS = st.lists(
    st.sampled_from([b" ", b"\t", b"/**/", b"/* \n */", b"\\\n", b"\\\r\n"]), max_size=3
)
NOISE = st.lists(
    st.sampled_from(
        [
            b"int a;",
            b"// it's",
            b'"/*"',
            b"'\"'",
            b"/* // */",
            b'"\\""',
            b"// \xe9",
            b"#if 0\n#endif",
        ]
    ),
    max_size=4,
)


@given(NOISE, GAPS, GAPS, GAPS, st.sampled_from([b"#", b"%:"]), st.integers(0, 7), st.booleans())
def test_include_is_found_however_it_is_written(noise, a, b, c, sign, cut, quoted):
    word = b"include"[:cut] + b"\\\n" + b"include"[cut:]
    name = b'"d/x.h"' if quoted else b"<d/x.h>"
    text = b"\n".join([*noise, b"".join([*a, sign, *b, word, *c, name]), *noise])
    assert [(each.name, each.quoted) for each in scan(text).includes] == [(b"d/x.h", quoted)]


@given(st.binary(max_size=200))
def test_include_on_the_first_line_is_found_whatever_follows(rest):
    found = scan(b'#include "x.h"\n' + rest)
    assert found.obstacle or found.includes[0].name == b"x.h"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"#include NAME", "computed-include"),
        (b"#if __has_include(NAME)\n#endif", "computed-include"),
        (b'#define HAS __has_include("x")', "computed-include"),
        (b"#include_next <x.h>", "unsupported-include"),
        (b'#embed "x"', "unsupported-include"),
        (b'asm(".incbin \\"x\\"");', "unsupported-include"),
        (b'??=include "x"', "trigraph"),
        (b"char t[] = __TI\\\nME__;", "time-macro"),
    ],
)
def test_obstacles(text, reason):
    assert scan(text).obstacle.reason == reason


def test_words_in_comments_are_no_obstacle():
    assert scan(b"// built at __TIME__, we include nothing\n/* #include X */").self_contained
