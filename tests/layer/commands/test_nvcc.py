"""Calls of nvcc, against direct calls."""

import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.daemon.store.nodes import node_settings
from tests.layer.commands.shell import BOTH, EXTENSION, KERNEL, PTX, SOURCE, Shell, installed
from tests.servers import Redis
from tests.support import wait_until, write


def slow_source():
    return "".join(
        f"__global__ void k{n}(double *x) {{ *x = lgamma(*x) + jn({n}, *x); }}\n" for n in range(12)
    )


def test_hit_restores_outputs_streams_and_status(shell):
    write("k.cu", SOURCE + "__global__ void unused() { int never; }")
    command = "-cubin", "-arch=sm_90", "-Xptxas=-v", "-MD", "-MF", "out.d", "k.cu", "-o", "out"
    first = shell.result(*command, outputs=("out", "out.d"))
    assert b"never" in first[2] and b"v.h" in first[4] and first[3].startswith(b"\x7fELF")
    assert shell.result(*command, outputs=("out", "out.d")) == first
    direct = shell.result(*command, outputs=("out", "out.d"), COMPILED_DISABLE=1)
    assert direct[3:] == first[3:]
    assert shell.counted() == "hits compiles"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "output"), [("-fatbin", "k.fatbin"), ("--cubin", "k.cubin"), ("--ptx", "k.ptx")]
)
def test_modes_with_their_own_output_names(shell, mode, output):
    outcomes = [shell.outcome(mode, "k.cu", outputs=[output]) for _ in range(2)]
    assert outcomes == ["compiles", "hits"]


def host_result(shell, *options, **changes):
    """An object differs from build to build, so this links it and runs it."""
    assert shell.result("-c", "k.cu", "-o", "k.o", *options, outputs=(), **changes)[0] == 0
    libraries = Path(shell.nvcc).resolve().parent.parent / "lib"
    subprocess.run([shell.nvcc, "k.o", f"-L{libraries}", "-o", "program"], check=True)
    return subprocess.run(["./program"]).returncode


@pytest.mark.slow
def test_header_that_only_the_host_pass_reads(shell):
    write("k.cu", '#ifndef __CUDA_ARCH__\n#include "v.h"\nint main() { return V; }\n#endif')
    results = []
    for value in 1, 2, 1:
        write("v.h", f"#define V {value}")
        results.append(host_result(shell))
    assert (results, shell.counted()) == ([1, 2, 1], "hits compiles compiles")


def edit(path, text):
    return lambda: write(path, text) and {}


ONE_ARCHITECTURE = '#if __CUDA_ARCH__ == 900\n#include "v.h"\n#else\n#define V 0\n#endif\n' + KERNEL


ANGLED = "#include <v.h>\n" + KERNEL


CHANGES = {
    "shadowing header": (ANGLED, ("-Inew", "-I.", *PTX), {}, edit("new/v.h", "#define V 2")),
    "header": (SOURCE, PTX, {}, edit("v.h", "#define V 2")),
    "one architecture's header": (ONE_ARCHITECTURE, BOTH, {}, edit("v.h", "#define V 2")),
    "system header": (ANGLED, ("-isystem", ".", *PTX), {}, edit("v.h", "#define V 2")),
    "has_include": (
        '#define V 1\n#if __has_include("x.h")\n#define V 2\n#endif\n' + KERNEL,
        PTX,
        {},
        edit("x.h", ""),
    ),
    "option file": (KERNEL, ("--options-file", "options", *PTX), {}, edit("options", "-DV=2")),
    "host's option file": (KERNEL, ("-Xcompiler", "@options", *PTX), {}, edit("options", "-DV=2")),
    "appended flags": (
        KERNEL,
        PTX,
        {"NVCC_APPEND_FLAGS": "-DV=1"},
        lambda: {"NVCC_APPEND_FLAGS": "-DV=2"},
    ),
    "CPATH": (
        ANGLED,
        PTX,
        {"CPATH": "."},
        lambda: write("b/v.h", "#define V 2") and {"CPATH": "b"},
    ),
    "variable of nvcc.profile": (SOURCE, PTX, {}, lambda: {"INCLUDES": "-Dk=other"}),
    "host compiler": (
        "#ifdef __clang__\n#define V 2\n#else\n#define V 1\n#endif\n" + KERNEL,
        PTX,
        {},
        lambda: {"NVCC_CCBIN": installed("clang++")},
    ),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kind", CHANGES)
def test_change_gives_what_a_direct_call_gives(shell, kind):
    source, command, variables, change = CHANGES[kind]
    write("k.cu", source), write("options", "-DV=1")
    before = shell.result(*command, **variables)
    assert before[0] == 0 and shell.result(*command, **variables) == before
    assert shell.counted() == "hits compiles"
    variables = variables | change()
    assert shell.outcome(*command, **variables) == "compiles"
    assert shell.result(*command, **variables) != before
    if kind == "shadowing header":
        assert re.fullmatch(
            "this command was built before, but .*new differs", shell.daemon.last_cause()
        )


@pytest.mark.slow
def test_link_to_a_header_or_a_host_compiler_that_moves(shell):
    write("a/v.h", "#define V 1"), write("b/v.h", "#define V 2"), write("k.cu", ANGLED)
    os.mkdir("bin")
    for folder, compiler, expected in (
        ("a", "g++", "compiles"),
        ("b", "g++", "compiles"),
        ("b", "clang++", "compiles"),
        ("a", "g++", "hits"),
    ):
        for link, target in ("inc", folder), ("bin/host", installed(compiler)):
            Path(link).unlink(missing_ok=True)
            os.symlink(target, link)
        assert shell.outcome("-Iinc", "-ccbin", "bin/host", *PTX) == expected


PASSED = {
    "unknown option": (SOURCE, ("--time", "times", *PTX), "option"),
    "native": (SOURCE, ("-arch=native", *PTX), "option"),
    "expansion": (KERNEL, ("-DV=$NUMBER", *PTX), "option"),
    "home folder": (SOURCE, ("-Xcompiler", "-I,~/include", *PTX), "option"),
    "preprocessing": (SOURCE, ("-E", "k.cu", "-o", "out"), "option"),
    "date": ("#define V __DATE__[0]\n" + KERNEL, PTX, "time-macro"),
    "script": (SOURCE, ("-ccbin", "./g++", *PTX), "unknown-tool"),
    "more outputs": (SOURCE, ("-Xcompiler=-MD,-MF,more", *PTX), "outputs"),
    "device as output": (SOURCE, ("-ptx", "k.cu", "-o", "/dev/null"), "outputs"),
    "failure": (KERNEL, PTX, "failures"),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kind", PASSED)
def test_call_runs_as_it_is_and_nothing_is_stored(shell, kind):
    source, command, reason = PASSED[kind]
    write("k.cu", source), write("g++", '#!/bin/sh\nexec g++ "$@"').chmod(0o755)
    assert shell.outcome(*command, NUMBER=1) == reason
    assert shell.daemon.client.entries() == []


def test_variable_that_a_shell_expands(shell):
    write("k.cu", KERNEL)
    assert shell.outcome(*PTX, INCLUDES="-DV=$NUMBER", NUMBER=1) == "unobservable"
    assert shell.daemon.client.entries() == []


@pytest.mark.slow
def test_static_tool_is_noticed(shell):
    code = '#include <unistd.h>\nint main(int n, char **w) { return execvp(*w = "g++", w); }'
    os.mkdir("bin")
    subprocess.run(["gcc", "-static", "-o", "bin/g++", write("static.c", code)], check=True)
    assert shell.outcome("-ccbin", "bin/g++", *PTX) == "unobservable"


def wait_for_ptx():
    """By then the preprocessor has finished."""
    wait_until(lambda: [*Path("temporary").glob("*/*.ptx")])


@pytest.fixture
def long_call(shell, tmp_path):
    """Starts a build that takes some seconds, and has its temporary files in a folder of its
    own."""
    write("k.cu", '#include "v.h"\n' + slow_source())
    os.mkdir("temporary")
    command = "-cubin", "k.cu", "-o"
    return lambda out="out": shell.start(*command, out, TMPDIR=tmp_path / "temporary")


@pytest.mark.slow
def test_input_that_changes_during_the_build(shell, long_call):
    process = long_call()
    wait_for_ptx()
    assert shell.daemon.stats()["builds"][0]["program"] == "k.cu"
    write("v.h", "#define V 2")
    process.communicate()
    assert (process.returncode, shell.counted()) == (0, "headers-changed")
    assert shell.daemon.client.entries() == [] and os.listdir("temporary") == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=str)
def test_signal_ends_the_holder_and_another_takes_over(shell, long_call, number):
    holder = long_call()
    wait_for_ptx()
    others = [long_call(f"out{n}") for n in range(3)]
    wait_until(lambda: shell.daemon.counted("requests") == 4)
    holder.send_signal(number)
    for each in holder, *others:
        each.communicate()
    assert holder.returncode and [each.returncode for each in others] == [0, 0, 0]
    assert len({Path(f"out{n}").read_bytes() for n in range(3)}) == 1
    assert shell.daemon.counted("compiles", "joined") == (1, 2)


@pytest.mark.slow
def test_misses_wait_for_memory(new_daemon, daemon):
    shell = Shell(new_daemon('[limits]\ncommand_memory = "100 TiB"'))
    calls = [shell.start("-cubin", f"-DN={n}", write(f"{n}.cu", slow_source())) for n in range(2)]
    most = 0
    while any(each.poll() is None for each in calls):
        most = max(most, len(shell.daemon.stats()["builds"]))
    assert [each.communicate() for each in calls] == [(b"", b"")] * 2
    assert (most, shell.counted()) == (1, "compiles compiles")


def test_terminal_gets_its_colours(shell):
    command = "gcc", EXTENSION, "-Wall", "-c", write("h.c", "void f() { int unused; }"), "-o", "out"

    def on_a_terminal(**changes):
        ours, theirs = pty.openpty()
        environment = shell.environment(TERM="xterm", **changes)
        subprocess.run(command, env=environment, stdout=theirs, stderr=theirs, check=True)
        os.close(theirs)
        with open(ours, "rb", 0) as terminal:
            return terminal.read(1 << 16)

    expected = on_a_terminal(COMPILED_DISABLE=1)
    assert b"\x1b[" in expected and [on_a_terminal(), on_a_terminal()] == [expected] * 2
    assert shell.counted() == "hits compiles"
    assert shell.outcome(*command, TERM="xterm") == "compiles"


def test_output_that_cannot_be_replaced_is_left_to_the_compiler(shell):
    command = "gcc", EXTENSION, "-c", write("h.c", "int n;"), "-o", "new/out"
    os.mkdir("new")
    assert shell.outcome(*command, outputs=["new/out"]) == "compiles"
    os.rmdir("new")
    status, _, said = shell.result(*command, outputs=())
    assert status and b"new/out" in said


@pytest.mark.slow
def test_ninja_and_make_are_content(shell):
    rule = f"{shell.nvcc} -MD -MF $out.d -ptx $in -o $out"
    write(
        "build.ninja",
        f"rule n\n command = {rule}\n depfile = $out.d\n deps = gcc\nbuild out: n k.cu\n",
    )
    for _ in "miss", "hit":
        assert b"[1/1]" in shell.result(installed("ninja"), outputs=())[1]
        assert b"no work to do" in shell.result("ninja")[1]
    write("Makefile", f"out:\n\t+{shell.nvcc} -t2 {' '.join(BOTH)}\n")
    assert shell.result("make", "-j3") == shell.result("make", "-j3", COMPILED_DISABLE=1)
    assert shell.counted() == "hits compiles compiles"


@pytest.mark.slow
def test_ccache_in_front(shell, tmp_path):
    command = installed("ccache"), "gcc", EXTENSION, "-c", write("h.c", "int n;"), "-o", "out"
    results = [shell.result(*command, CCACHE_DIR=tmp_path / name) for name in "aab"]
    assert results == [shell.result(*command[1:], COMPILED_DISABLE=1)] * 3
    assert shell.daemon.counted("hits", "compiles") == (1, 1)


@pytest.mark.slow
def test_another_node_and_a_bundle_hit(shell, new_daemon, keep, tmp_path):
    config, variables = node_settings(keep(Redis(tmp_path)))
    first, second = (Shell(new_daemon(config, **variables)) for _ in range(2))
    expected = first.result(*PTX)
    first.daemon.stop()
    assert (second.result(*PTX), second.counted()) == (expected, "hits")
    second.daemon.client.export_bundle("bundle")
    shell.daemon.client.import_bundle("bundle")
    assert (shell.result(*PTX), shell.counted()) == (expected, "hits")


def test_summary_names_the_longest_compiles(shell):
    said = shell.daemon.serve("gcc", EXTENSION, "-c", write("h.c", "int n;"), status=0)
    assert said.stderr == ""
    command = "run", "--summary", "gcc", EXTENSION, "-c", write("i.c", "int n;")
    assert re.search(r"longest +i\.c \d+\.\d s", shell.daemon.cli(*command).stderr)


@pytest.mark.slow
def test_hit_starts_no_python(shell):
    shell.result(*PTX)
    tracer = installed("strace"), "-f", "-e", "trace=execve", "-o", "started"
    shell.result(*tracer, shell.nvcc, *PTX)
    assert shell.counted() == "hits compiles"
    assert {
        os.path.basename(each)
        for each in re.findall(r'execve\("(.*?)"', Path("started").read_text())
    } == {"nvcc"}
