"""Sources that a library has generated in a folder with a random name."""

from pathlib import Path

import pytest

from tests.layer.commands.shell import KERNEL, SOURCE
from tests.support import write


def in_folders(shell, tmp_path, source, *options, relative=False, output="k.out", exact=True):
    outcomes = []
    for name in "first", "second":
        folder = write(
            tmp_path / name / "k.cu", source.replace("FIRST", f"{tmp_path}/first")
        ).parent
        write(folder / "v.h", "#define V 1")
        place = Path() if relative else folder
        command = *options, place / "k.cu", "-o", place / output
        given = {"outputs": (folder / output, folder / "k.d"), "cwd": folder if relative else None}
        given["TMPDIR"] = tmp_path
        if exact:
            outcomes.append(shell.outcome(*command, **given))
        else:
            shell.daemon.mark()
            assert shell.result(*command, **given)[0] == 0
            outcomes.append(shell.counted())
    return outcomes[1]


def test_generated_source_hits_in_another_folder(shell, tmp_path):
    """The warning and the depfile name the caller's folder."""
    source = SOURCE + '#warning "look"\n'
    assert in_folders(shell, tmp_path, source, "-ptx", "-MMD", output="k.ptx") == "hits"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (SOURCE, ("-cubin", "-lineinfo"), "hits"),
        (SOURCE, ("-c",), "hits"),
        (SOURCE, ("-c", "-rdc=true"), "compiles"),
        (SOURCE, ("-cubin", "-G"), "compiles"),
        (SOURCE, ("-c", "-Xcompiler=-fPIC,-fsanitize=undefined"), "compiles"),
        (SOURCE, ("-c", "-Xcompiler", "-flto"), "compiles"),
    ],
)
def test_what_may_name_the_first_folder(shell, tmp_path, source, options, expected):
    assert in_folders(shell, tmp_path, source, *options, exact=False) == expected


LOCATION = "#include <cuda/std/source_location>\n"


# Ubuntu 24.04 has such an `assert`, and Debian 12 an older one.
NEW_ASSERT = """#pragma GCC system_header
#define check(x) (static_cast <bool> (x) ? void (0) : __assert_fail (#x, __builtin_FILE (), \\
    __builtin_LINE (), __extension__ __PRETTY_FUNCTION__))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "own", "expected"),
    [
        ("__device__ int f(int x) { check(x); return x; }", "f(*out)", "hits"),
        ("", "(check(*out), 1)", "compiles"),
        ("struct S { int n, m = (check(n), 1); };", "S{*out}.m", "compiles"),
        (
            "__device__ int f(const char *p = __builtin_FILE ()) { return p[30]; }",
            "f()",
            "compiles",
        ),
    ],
)
def test_builtin_counts_unless_it_is_the_assert_of_a_header(shell, tmp_path, header, own, expected):
    write("include/check.h", NEW_ASSERT), write("include/f.h", f'#include "check.h"\n{header}')
    source = f"#include <f.h>\n#define V {own}\n{KERNEL}"
    options = "-ptx", f"-I{Path.cwd()}/include"
    assert in_folders(shell, tmp_path, source, *options) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "relative", "expected"),
    [
        ("#define V sizeof(__FILE__)", False, "compiles"),
        ("#define V sizeof(__FILE__)", True, "hits"),
        ("#define V __builtin_FILE()[30]", False, "compiles"),
        ('#include "FIRST/v.h"', False, "compiles"),
        (f"{LOCATION}#define V 1", False, "hits"),
        (
            f"{LOCATION}#define V cuda::std::source_location::current().file_name()[30]",
            False,
            "compiles",
        ),
        (f"{LOCATION}#define V _CCCL_BUILTIN_FILE()[30]", False, "compiles"),
    ],
)
def test_path_that_the_program_can_read_stays_in_the_key(shell, tmp_path, head, relative, expected):
    source = f"{head}\n{KERNEL}"
    assert in_folders(shell, tmp_path, source, "-ptx", relative=relative) == expected
    assert in_folders(shell, tmp_path, source, "-ptx", relative=relative) == "hits"


def test_launcher_of_triton_names_the_callers_folder(shell, tmp_path):
    outcomes = []
    for name in "aaaa", "bbbb", "longer":
        source = write(tmp_path / name / "l.c", "#include <assert.h>\nvoid f(int n) { assert(n); }")
        command = "gcc", source, "-shared", "-fPIC", "-I/x/triton/backends/n", "-Wl,--build-id=none"
        outcomes.append(shell.outcome(*command, "-o", "out", TMPDIR=tmp_path))
    assert outcomes == ["compiles", "hits", "compiles"]
