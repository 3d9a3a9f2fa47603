"""Unmodified callers of NVRTC and HIP RTC get from the layer what the library would give them."""

import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from compiled.layer import build
from tests import servers, trees
from tests.layer.test_layer import SANITIZED
from tests.support import ROOT, other_nvrtc, require_compiler, wait_until, write

PLAIN = 'extern "C" __global__ void k(int *out) { *out = 7; }'
TEMPLATE = (
    "#include <disk.h>\n#warning look\ntemplate <class T> __global__ void k(T *p) { *p = N; }"
)
CALLERS = sys.executable, "-I", ROOT / "tests/programs/rtc_callers.py"


def nvrtc(version="newest"):
    require_compiler("cuda")
    home = trees.package("nvidia.cu13") if version == "newest" else other_nvrtc(version)
    return next(home.rglob("libnvrtc.so.1?"))


def linking(compiler):
    if compiler == "hip":
        require_compiler("hip")
        return "-DHIP", "-l:libamdhip64.so.5"
    library = nvrtc(compiler)
    return str(library), f"-Wl,--disable-new-dtags,-rpath,{library.parent}"


def comparable(result):
    """HIP RTC names a temporary folder in its log."""
    return re.sub(r"comgr-\w+", "comgr", result.stdout).splitlines()


@pytest.fixture(autouse=True)
def header(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    write("inc/disk.h", "#define ON_DISK 300")


def same_both_ways(daemon, source, name, *options, way="ctypes", **variables):
    """Returns what became of the request, after comparing its result with a direct build's."""
    command = *CALLERS, way, source, name, "-arch=sm_90", *options
    variables.setdefault("NVRTC", nvrtc())
    daemon.mark()
    assert daemon.serve(*command, **variables).stdout == daemon.direct(*command, **variables).stdout
    assert daemon.counted("requests") == 1
    (outcome,) = filter(daemon.counted, ("compiles", "hits", "failures", "passed_through"))
    return outcome


@pytest.mark.slow_but_first
@pytest.mark.parametrize("compiler", ["newest", "12.8", "hip"])
def test_every_call_of_a_linked_program(new_daemon, c_program, compiler):
    daemon = new_daemon()
    program, builds = c_program("rtc_calls.c", *linking(compiler)), 2 if compiler == "hip" else 9
    expected = comparable(daemon.direct(program, "usual"))
    assert "  fill<int>: 0 _Z4fillIiEvPT_" in expected
    assert comparable(daemon.serve(program, "usual")) == expected
    assert daemon.counted("compiles", "passed_through") == (builds, 0)
    assert comparable(daemon.restart().serve(program, "usual")) == expected
    assert daemon.counted("hits", "compiles", "passed_through") == (builds, 0, 0)
    for part in "failures", "rare":
        assert comparable(daemon.serve(program, part)) == comparable(daemon.direct(program, part))
    # The direct builds take turns: HIP RTC 5.2 can give other code, crash or hang when threads
    # compile at once.
    expected = comparable(daemon.direct(program, "in-turn"))
    assert comparable(daemon.serve(program, "at-once")) == expected
    assert daemon.counted("failures", "compiles", "pass_reasons.rare-call") == (1, 1, 3)
    assert daemon.counted("pass_reasons.flow-callback") == (compiler != "hip")


@pytest.mark.slow
def test_outputs_outlive_a_rare_call_after_the_headers_have_gone(daemon, tmp_path):
    code = f"""
import os, pathlib
from cuda.bindings import nvrtc
pathlib.Path("{tmp_path}/v.h").write_text("#define V 1")
source = b'#include "v.h"\\n__global__ void k(int *o) {{ *o = V; }}'
_, program = nvrtc.nvrtcCreateProgram(source, b"k.cu", 0, [], [])
nvrtc.nvrtcCompileProgram(program, 2, [b"-I{tmp_path}", b"-arch=sm_80"])
os.remove("{tmp_path}/v.h")
assert nvrtc.nvrtcGetLoweredName(program, b"never added")[0]
print(nvrtc.nvrtcGetCUBINSize(program)[1])
"""
    command = sys.executable, "-c", code
    assert int(daemon.serve(*command).stdout) == int(daemon.direct(*command).stdout) > 0
    assert daemon.counted("compiles", "pass_reasons.rare-call") == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["newest", "hip"])
def test_clean_under_sanitizers(daemon, c_program, tmp_path, compiler):
    library = tmp_path / build.NAME
    build.build(library, [*SANITIZED, "-Wall", "-Wextra", "-Werror"])
    command = c_program("rtc_calls.c", *linking(compiler), *SANITIZED), "usual", "failures", "rare"
    checked = {"ASAN_OPTIONS": "exitcode=0:malloc_context_size=2"}
    expected = comparable(daemon.direct(*command, **checked))
    for _ in "miss", "hit":
        result = daemon.direct(*command, LD_PRELOAD=library, **checked)
        assert comparable(result) == expected
        # Leaks are the compilers' unless the layer's own code allocated them.
        assert "compiled/layer" not in result.stderr and "runtime error" not in result.stderr
        assert "AddressSanitizer: " not in result.stderr.partition("LeakSanitizer")[0]
    assert daemon.counted("hits") > daemon.counted("compiles") >= 2


@pytest.mark.slow_but_first
@pytest.mark.parametrize("way", ["ctypes", "bindings", "cupy"])
def test_python_callers(daemon, way):
    given = {"way": way, "EXPRESSIONS": "k<int>;k<float>"}
    outcomes = [
        same_both_ways(daemon, TEMPLATE, f"/tmp/gone-{n}/{n}.cubin.cu", "-Iinc", value, **given)
        for n, value in enumerate(["-DN=ON_DISK", "-DN=ON_DISK", "-DN=nothing"])
    ]
    assert outcomes == ["compiles", "hits", "failures"]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("version", ["newest", "12.8"])
def test_failure_for_a_missing_header_is_served_until_the_header_comes(daemon, version):
    def outcome(name):
        source = f"#include <disk.h>\n#include <later.h>\n{PLAIN}"
        return same_both_ways(daemon, source, name, "-Iinc", NVRTC=nvrtc(version), EXPRESSIONS="k")

    assert [outcome(f"/tmp/gone-{n}/{n}.cu") for n in range(2)] == ["compiles", "hits"]
    assert not daemon.counted("passed_through")
    write("inc/later.h", "#include <last.h>")
    assert [outcome("k.cu"), outcome("k.cu")] == ["compiles", "hits"]
    write("inc/last.h", "")
    assert [outcome("k.cu"), outcome("k.cu")] == ["compiles", "hits"]


@pytest.mark.slow
def test_symbols_are_found_as_without_the_layer(daemon, c_program):
    program, shared = c_program("symbols.c"), ("-shared", "-fPIC")
    new, old = (c_program("symbols.c", "-DPLUG_IN", *shared, *linking(v)) for v in ("13.0", "12.8"))
    libraries = {"LD_LIBRARY_PATH": f"{nvrtc('13.0').parent}:{nvrtc('12.8').parent}"}
    for plug_ins in (), (f"-{new}", f"-{old}"), (f"+{new}", f"-{old}"):
        expected = daemon.direct(program, *plug_ins, **libraries).stdout
        assert daemon.serve(program, *plug_ins, **libraries).stdout == expected
    assert "release 13.0" in expected and "release 12.8" in expected
    assert daemon.counted("compiles", "hits") == (2, 2)

    wrapper, ours = c_program("symbols.c", "-DWRAPPER", *shared), daemon.json("env")["LD_PRELOAD"]
    expected = daemon.direct(program, f"+{new}", LD_PRELOAD=wrapper, **libraries).stdout
    assert "wrapped compile" in expected and "wrapped getppid" in expected
    for order in f"{wrapper}:{ours}", f"{ours}:{wrapper}":
        assert daemon.direct(program, f"+{new}", LD_PRELOAD=order, **libraries).stdout == expected
    assert daemon.counted("hits") == 3


@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
@pytest.mark.parametrize(("first", "linked"), [("13.0", "12.8"), ("12.8", "13.0")])
def test_tail_calls_reach_the_version_that_was_linked(daemon, c_program, first, linked, scope):
    plug_in = c_program("tail_calls.c", "-O2", "-shared", "-fPIC", *linking(linked))
    code = f"""
import ctypes as c
c.CDLL("{nvrtc(first)}", c.{scope})
plug_in, program, text = c.CDLL("{plug_in}"), c.c_void_p(), c.create_string_buffer(1 << 16)
plug_in.create(c.byref(program)), plug_in.compile(program), plug_in.get_ptx(program, text)
print(text.value.decode())
"""
    command = sys.executable, "-c", code
    libraries = {"LD_LIBRARY_PATH": f"{nvrtc('13.0').parent}:{nvrtc('12.8').parent}"}
    expected = daemon.direct(*command, **libraries).stdout
    assert f"release {linked}" in expected
    assert daemon.serve(*command, **libraries).stdout == expected
    assert daemon.counted("compiles") == 1


@pytest.mark.parametrize("flags", [("-O2",), ("-O0", "-DBY_HANDLE")])
def test_builds_are_served_beside_another_wrapper_of_dlsym(daemon, c_program, flags):
    wrapper = c_program("dlsym_wrapper.c", "-shared", "-fPIC", *flags)
    ours, command = daemon.json("env")["LD_PRELOAD"], (*CALLERS, "ctypes", PLAIN, "k.cu")
    expected = daemon.direct(*command, NVRTC=nvrtc(), LD_PRELOAD=wrapper)
    assert "the wrapper was asked" in expected.stderr
    for order in f"{wrapper}:{ours}", f"{ours}:{wrapper}":
        result = daemon.direct(*command, NVRTC=nvrtc(), LD_PRELOAD=order)
        assert (result.stdout, result.stderr) == (expected.stdout, expected.stderr)
    assert daemon.counted("compiles", "hits") == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address", "thread", "undefined"])
def test_sanitized_program_that_never_compiles(daemon, c_program, sanitizer):
    command = "setarch", "-R", c_program("symbols.c", f"-fsanitize={sanitizer}")
    assert daemon.serve(*command).stdout == daemon.direct(*command).stdout


@pytest.mark.slow
def test_ranks_with_a_gpu_and_a_name_each_compile_once(daemon):
    def rank(number):
        command = *CALLERS, "ctypes", PLAIN, f"/tmp/rank-{number}/k.cu", "-arch=sm_90"
        return daemon.serve(*command, NVRTC=nvrtc(), CUDA_VISIBLE_DEVICES=number).stdout

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(rank, range(8)))) == 1
    assert daemon.counted("requests", "compiles") == (8, 1)


def test_what_cannot_be_served_is_counted(daemon):
    for source, option, reason in [
        (f"#include <disk.h>\n{PLAIN}", "--create-pch=made.pch", "precompiled-header"),
        (PLAIN, "--time=times.csv", "option"),
        (f"{PLAIN} __device__ char today[] = __DATE__;", "-w", "time-macro"),
    ]:
        command = *CALLERS, "ctypes", source, "k.cu", "-Iinc", option
        assert daemon.serve(*command, NVRTC=nvrtc()).stdout.startswith("0\n")
        assert daemon.counted(f"pass_reasons.{reason}") == 1
    assert Path("made.pch").exists() and Path("times.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["absent", "frozen", "killed"])
def test_daemon_in_trouble_means_the_librarys_own_build(new_daemon, fate):
    daemon = new_daemon(start=fate != "absent")
    command = *CALLERS, "ctypes", PLAIN, "k.cu"
    if fate == "frozen":
        daemon.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        served = threads.submit(daemon.serve, *command, NVRTC=nvrtc())
        if fate == "killed":
            wait_until(lambda: daemon.stats()["requests"])
            daemon.kill()
        assert served.result().stdout == daemon.direct(*command, NVRTC=nvrtc()).stdout


@pytest.mark.slow
def test_only_a_real_program_starts_the_daemon(new_daemon):
    daemon = new_daemon(start=False, COMPILED_AUTOSTART="1", NVRTC=nvrtc())
    daemon.serve(*CALLERS, "ctypes", "", "k.cu")
    assert not daemon.socket.exists()
    daemon.serve(*CALLERS, "ctypes", PLAIN, "k.cu")
    assert daemon.stats()["compiles"] == 1


@pytest.mark.slow
def test_recipes_are_built_by_the_applications_compiler_for_another_architecture(new_daemon):
    daemon = new_daemon(NVRTC=nvrtc("12.8"), LD_LIBRARY_PATH=nvrtc("12.8").parent)
    source = f"#include <disk.h>\n{PLAIN}"
    commands = [
        (*CALLERS, "ctypes", source, "/tmp/gone/k.cu", "-Iinc", f"-arch={form}_")
        for form in ("sm", "compute")
    ]
    for *command, last in commands:
        daemon.serve(*command, f"{last}90")
    daemon.client.clear()
    assert daemon.json("prewarm", "--recorded", "--arch=sm_70,sm_90")["compiled"] == 4
    daemon.cli("export", "warm.bundle")
    other = new_daemon(**{name: daemon.variables[name] for name in ("NVRTC", "LD_LIBRARY_PATH")})
    other.cli("import", "warm.bundle")
    for *command, last in commands:
        assert (
            other.serve(*command, f"{last}70").stdout == other.direct(*command, f"{last}70").stdout
        )
    assert other.counted("hits", "compiles") == (2, 0)
    assert "no architecture" in daemon.cli("prewarm", "--recorded", "--arch=90x", status=1).stderr


@pytest.mark.slow
def test_fleet_carries_these_builds(new_daemon, keep, tmp_path):
    config = f'[remote]\nurl = "{keep(servers.Redis(tmp_path)).url}"\ntimeout = "10 s"'
    nodes = [new_daemon(config, COMPILED_REMOTE_SECRET="the-shared-secret") for _ in range(2)]
    outcomes = [same_both_ways(each, PLAIN, f"/tmp/{n}/k.cu") for n, each in enumerate(nodes)]
    assert outcomes == ["compiles", "hits"]


@pytest.mark.slow_but_first
@pytest.mark.parametrize(
    "options",
    [
        "--pch --pch-verbose=false --pch-messages=false --pch-dir=inc",
        "-cuda-api-version=13.0 -uumn -Xnvvm=-opt=3",
        "-G --numba-debug",
        "--frandom-seed=a/b.cu",
        "--tile-only",
    ],
)
def test_options_of_real_callers_are_served(daemon, options):
    source = f"#include <disk.h>\n{PLAIN}"
    outcomes = [same_both_ways(daemon, source, "k.cu", "-Iinc", *options.split()) for _ in "12"]
    assert outcomes == ["compiles", "hits"]


@pytest.mark.slow
def test_options_that_need_a_folder_are_served_once_it_is_there(daemon):
    assert same_both_ways(daemon, PLAIN, "k.cu", "--pch", "--pch-dir=absent") == "passed_through"
    write("inc/cuda_fp16.h", "#warning the caller's own")
    call = f"#include <cuda_fp16.h>\n#include <cuda/std/cstdint>\n{PLAIN}", "k.cu"
    options = "--use-bundled-headers=bundled", "-Iinc"
    outcomes = [same_both_ways(daemon, *call, *options) for _ in "123"]
    assert outcomes == ["passed_through", "compiles", "hits"]
    assert same_both_ways(daemon, *call, *options[::-1]) == "compiles"


@pytest.mark.slow
def test_worker_takes_the_built_in_functions_that_the_caller_loaded(daemon, tmp_path):
    (builtins,) = nvrtc().parent.glob("libnvrtc-builtins.so.*")
    moved = shutil.copy(nvrtc(), tmp_path)
    outcomes = [same_both_ways(daemon, PLAIN, "k", NVRTC=moved, LD_PRELOAD=builtins) for _ in "12"]
    assert outcomes == ["compiles", "hits"]


def test_variable_that_merely_shares_a_prefix_is_not_in_the_key(daemon):
    assert same_both_ways(daemon, PLAIN, "k.cu") == "compiles"
    unrelated = {"NVRTC_ROOT": "/opt/a", "NVVM_HOME": "/opt/b", "NVRTC_API_SERVICE_HOST": "::1"}
    assert same_both_ways(daemon, PLAIN, "k.cu", **unrelated) == "hits"
    assert same_both_ways(daemon, PLAIN, "k.cu", NVRTC_DISABLE_PCH=1) == "compiles"
