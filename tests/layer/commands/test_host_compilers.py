"""Calls of GCC, Clang and hipcc, against direct calls."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from tests.layer.commands.shell import EXTENSION, SOURCE, installed
from tests.support import write


@pytest.mark.parametrize("name", ["g++", pytest.param("clang++", marks=pytest.mark.slow)])
def test_host_compiler_is_served_only_for_a_known_builder(shell, name):
    write("h.cpp", '#include "v.h"\nint f() { int unused; return V; }')
    command = installed(name), "-Wall", "-march=native", "-shared", "-fPIC", "h.cpp", "-o", "out"
    assert shell.outcome(*command) == ""
    assert [shell.outcome(*command, EXTENSION) for _ in range(2)] == ["compiles", "hits"]
    shell.result(*command, EXTENSION, outputs=())
    assert os.stat("out").st_mode & stat.S_IXUSR and os.stat("out").st_nlink == 1
    write("v.h", "#define V 2")
    assert shell.outcome(*command, EXTENSION) == "compiles"
    write("v.h", "#define V __TIMESTAMP__[0]")
    assert shell.outcome(*command, EXTENSION) == "time-macro"


@pytest.mark.parametrize("name", ["c++", "x86_64-linux-gnu-clang++"])
def test_time_macro_is_noticed_under_any_name_of_clang(shell, name):
    os.symlink(installed("clang++"), name)
    write("h.cpp", "const char *day = __DATE__;")
    assert shell.outcome(f"./{name}", EXTENSION, "-c", "h.cpp", "-o", "out") == "time-macro"


@pytest.mark.parametrize(
    ("name", "option", "expected"),
    [
        ("clang++", "-gmlt", "compiles"),
        ("clang++", "-glldb", "compiles"),
        ("g++", "-Wa,-g", "compiles"),
        ("g++", "-Wp,-g", "compiles"),
        ("g++", "-g0", "hits"),
    ],
)
def test_debug_information_names_the_working_folder(shell, name, option, expected):
    source = write("h.cpp", "int f() { return 1; }").absolute()
    command = installed(name), EXTENSION, option, "-pipe", "-c", source, "-o", "out"
    os.mkdir("a"), os.mkdir("b")
    assert [shell.outcome(*command, cwd=each) for each in "ab"] == ["compiles", expected]


@pytest.mark.slow
def test_hipcc_is_served_through_its_clang(shell, tmp_path):
    hipcc, target = installed("hipcc"), "--offload-arch=gfx90a"
    write("k.hip", "#include <hip/hip_runtime.h>\n" + SOURCE)
    for mode in "-c", "--genco":
        call = hipcc, target, mode, "k.hip", "-o", "out"
        assert [shell.outcome(*call) for _ in range(2)] == ["compiles", "hits"]
    write("v.h", "#define V 2")
    assert shell.outcome(*call) == "compiles"
    remarks = "-Rpass-analysis=kernel-resource-usage"
    assert [shell.outcome(*call, remarks) for _ in range(2)] == ["compiles", "hits"]
    assert shell.outcome(*call, "-mllvm", "-inline-threshold=1") == "option"
    for name in "k.hip", "v.h":
        write(tmp_path / "other" / name, Path(name).read_text())
    assert shell.outcome(*call, cwd=tmp_path / "other") == "compiles"


def test_library_and_precompiled_header_of_a_host_call(shell):
    write("h.c", "int g(); int f() { return g() + V; }")
    command = (
        "gcc",
        EXTENSION,
        "-include",
        "v.h",
        "-shared",
        "-fPIC",
        "h.c",
        "-L.",
        "-lg",
        "-o",
        "out",
    )
    for value in 1, 2:
        source = write("g.c", f"int g() {{ return {value}; }}")
        subprocess.run(f"gcc -c -fPIC {source} && ar rcD libg.a g.o", shell=True, check=True)
        assert [shell.outcome(*command) for _ in range(2)] == ["compiles", "hits"]
    other = write("other.h", "#define V 7")
    subprocess.run(["gcc", EXTENSION, "-fPIC", "-xc-header", other, "-o", "v.h.gch"], check=True)
    assert shell.outcome(*command) == "compiles"
