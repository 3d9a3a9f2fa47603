"""Unmodified Triton, in an environment that has nothing of ours."""

import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.release.releases import Release
from tests.support import ROOT, linked_environment, require, require_root, wait_until, write

VERSIONS = "3.6", "newest"
KERNELS = ROOT / "tests/programs/triton_kernels.py"
TUNING = {"program": ROOT / "tests/programs/triton_tuning.py", "TRITON_CACHE_AUTOTUNING": 1}


class Application:
    def __init__(self, daemon, folder, version):
        home = Path(os.environ.get("COMPILED_TEST_TRITON", "/nowhere"), version)
        require(home.exists(), f"COMPILED_TEST_TRITON names no folder with {version} in it")
        self.daemon, self.folder = daemon, folder
        self.python, self.site = linked_environment(folder / "environment", packages=False)
        write(self.site / "triton.pth", f"{home}\n")
        self.settle(1)

    def settle(self, value, more=""):
        shutil.rmtree(self.site / "__pycache__", ignore_errors=True)
        text = f"import triton.language as tl\nN = tl.constexpr({value})\n{more}"
        write(self.site / "settings.py", text)

    def _run(self, run, numbers, flags=("-I",), program=KERNELS, **variables):
        variables.setdefault("TRITON_CACHE_DIR", tempfile.mkdtemp(dir=self.folder))
        said = run(self.python, *flags, program, *numbers, PYTHONPATH=None, **variables).stdout
        results = [line for line in said.splitlines() if line.startswith("result")]
        assert len(results) >= len(numbers) or "STALL" in variables, said
        return results

    def served(self, *numbers, **variables):
        return self._run(self.daemon.serve, numbers, **variables)

    def direct(self, *numbers, **variables):
        return self._run(self.daemon.direct, numbers, **variables)


@pytest.fixture(params=VERSIONS)
def any_triton(request, daemon, tmp_path):
    return Application(daemon, tmp_path, request.param)


@pytest.fixture
def triton(daemon, tmp_path):
    return Application(daemon, tmp_path, "3.6")


@pytest.mark.slow_but_first
@pytest.mark.parametrize("target", ["cuda", "hip"])
def test_same_files_with_and_without_us(daemon, any_triton, target):
    expected = any_triton.direct(1, 2, TARGET=target)
    assert len(set(expected)) == 2 and expected[0].endswith(" 6")
    assert [any_triton.served(1, 2, TARGET=target) for _ in range(2)] == [expected] * 2
    assert daemon.counted("requests", "compiles", "hits") == (4, 2, 2)
    assert {(each.backend, each.kernels) for each in daemon.client.entries()} == {
        ("triton", ("fill",))
    }


@pytest.mark.slow
def test_eight_processes_compile_once(daemon, triton):
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: triton.served(1, 2), range(8)))
    assert results == [triton.direct(1, 2)] * 8
    assert daemon.counted("requests", "compiles") == (16, 2)


@pytest.mark.slow
def test_constant_in_another_module_gives_new_code(any_triton, tmp_path):
    """Even in one and the same cache of Triton's, which by itself may give the old code."""
    same = {"TRITON_CACHE_DIR": tmp_path / "same"}
    first = any_triton.served(1, **same)
    any_triton.settle(2)
    assert any_triton.served(1) == any_triton.served(1, **same) == any_triton.direct(1) != first


@pytest.mark.slow
def test_variables_and_ptxas_are_in_the_key(daemon, triton, tmp_path):
    (ptxas,) = Path((triton.site / "triton.pth").read_text().strip()).rglob("bin/ptxas")
    other = write(tmp_path / "ptxas", f'#!/bin/sh\nexec {ptxas} --opt-level 1 "$@"')
    other.chmod(0o755)
    triton.served(1)
    for variables in {"TRITON_DISABLE_LINE_INFO": 1}, {"TRITON_PTXAS_PATH": other}:
        assert triton.served(1, **variables) == triton.direct(1, **variables)
    assert daemon.counted("compiles", "hits") == (3, 0)


@pytest.mark.slow
def test_version_of_an_earlier_ptxas_is_not_in_the_key(daemon, triton, tmp_path):
    """PyTorch's main process asks for that version before it names the ptxas of its workers."""
    (other,) = Path(os.environ["COMPILED_TEST_TRITON"], "newest").rglob("bin/ptxas-blackwell")
    switch = f"import os\nos.environ['TRITON_PTXAS_PATH'] = '{other}'"
    ask = "from triton.backends.nvidia.compiler import get_ptxas_version\nget_ptxas_version(90)\n"
    triton.settle(1, switch)
    triton.served(1)
    triton.settle(1, ask + switch)
    assert triton.served(1) == triton.direct(1)
    assert daemon.counted("compiles", "hits") == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["804e69c", "14a8653"])
def test_earlier_entries_for_inductors_files_stay_hits(new_daemon, tmp_path, commit):
    """Both had the file's path in the key, and the first had unrelated variables too."""
    old = new_daemon(**(released := Release(commit, (), ()).unpack(tmp_path / "release")))
    triton = Application(old, tmp_path, "3.6")
    generated = write(tmp_path / f"ab/cab{'x' * 49}.py", KERNELS.read_text())

    def results(daemon, **variables):
        def run(*command, PYTHONPATH, **more):
            return daemon.serve(*command, **variables | more)

        unrelated = {1: None, 2: "10.0.0.1"}.items()
        return [
            triton._run(run, [n], program=generated, TRITON_SERVICE_HOST=x) for n, x in unrelated
        ]

    expected = results(old, **released)
    assert old.counted("compiles") == 2
    old.stop()
    new = new_daemon(folder=old.folder)
    assert results(new) == expected and new.counted("hits") == 2


@pytest.mark.slow
def test_timings_are_shared_where_triton_would_cache_them(daemon, any_triton):
    """The driver is a stand-in. Later processes would find another block faster."""
    assert any_triton.served("plain", "own_benchmark", FASTEST=32, **TUNING) == ["result 32 3"] * 2
    later = TUNING | {"FASTEST": 64}
    results = any_triton.served("plain", "model", "argument", "constant", "own_benchmark", **later)
    assert results == ["result 32 0"] + ["result 64 3"] * 4
    assert "its own benchmark or hooks" in daemon.last_cause()
    assert any_triton.served("configs", **later) == ["result 64 4"]
    assert any_triton.served("plain", **later | {"TRITON_CACHE_AUTOTUNING": 0}) == ["result 64 3"]
    any_triton.settle(2)
    assert any_triton.served("plain", **later) == ["result 64 3"]


@pytest.mark.slow
def test_timings_belong_to_a_driver_and_nobody_waits_for_them(daemon, triton, tmp_path):
    """An empty library with the name of NVIDIA's stands in for the driver."""
    drivers = [tmp_path / f"libcuda.so.{each}" for each in (580, 590)]
    for number, each in enumerate(drivers):
        daemon.run(["cc", "-shared", "-xc", "-o", each, "-"], stdin=f"int version = {number};")
    first, second = (TUNING | {"LD_PRELOAD": each} for each in drivers)
    pid = write(tmp_path / "pid", "")
    with ThreadPoolExecutor() as threads:
        stalled = threads.submit(triton.served, "plain", STALL=pid, status=-signal.SIGKILL, **first)
        wait_until(pid.read_text)
        try:
            assert triton.served("plain", FASTEST=16, **first) == ["result 16 3"]
            assert not stalled.done()
        finally:
            os.kill(int(pid.read_text()), signal.SIGKILL)
    assert triton.served("plain", FASTEST=32, **first) == ["result 16 0"]
    assert triton.served("plain", FASTEST=32, **second) == ["result 32 3"]


def test_unrelated_variables_are_not_in_the_key(daemon, triton):
    first = triton.served(1, PTXAS_OPTIONS="-O2 --maxrregcount 64")
    unrelated = {"TRITON_SERVICE_HOST": "10.0.0.1", "LLVM_HOME": "/llvm", "TRITON_DUMPSTER": "1"}
    assert triton.served(1, PTXAS_OPTIONS="-O2 --maxrregcount 64", **unrelated) == first
    assert daemon.counted("compiles", "hits") == (1, 1)


OWN_KEYS = """
import math, helpers, settings, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
N = tl.constexpr(7)
@triton.jit
def plain(out, VALUE: tl.constexpr = 5):
    tl.store(out, helpers.literal(VALUE) + N + math.pi)
@triton.jit
def inherited(out, VALUE: tl.constexpr):
    tl.store(out, helpers.Derived.N)
@triton.jit
def by_default(out, VALUE: tl.constexpr):
    tl.store(out, helpers.by_default(VALUE))
for each in plain, inherited, by_default:
    source = triton.compiler.ASTSource(each, {"out": "*fp32", "VALUE": "constexpr"}, {"VALUE": 5})
    print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).hash)
"""
HELPERS = """
import settings, triton, triton.language as tl
N = settings.N
class Base:
    N = settings.N
class Derived(Base):
    pass
@triton.jit
def literal(x, y=-2, kind: tl.constexpr = tl.int32):
    return x + y
@triton.jit
def by_default(x, y=N):
    return x + y
"""


def test_tritons_key_grows_only_by_what_it_lacks(daemon, any_triton, tmp_path):
    write(any_triton.site / "helpers.py", HELPERS)
    command = any_triton.python, "-B", write(tmp_path / "own_keys.py", OWN_KEYS)
    cache = {"TRITON_CACHE_DIR": tmp_path / "shipped"}
    direct = daemon.direct(*command, **cache).stdout.split()
    served = daemon.serve(*command, **cache).stdout.split()
    assert [a == b for a, b in zip(direct, served, strict=True)] == [True, False, False]


def test_read_only_cache_is_used_as_without_us(daemon, triton, tmp_path):
    require_root()
    folder = tmp_path / "shipped"
    expected = triton.direct(1, TRITON_CACHE_DIR=folder)

    def read_only(*command, **variables):
        script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
        return daemon.serve("unshare", "--mount", "sh", "-c", script, folder, *command, **variables)

    assert triton._run(read_only, [1], TRITON_CACHE_DIR=folder) == expected
    assert daemon.counted("requests") == 0


def test_waiter_ends_on_ctrl_c(daemon, triton, tmp_path):
    stall = f"""
import os, signal, sys, time
signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
open("{tmp_path}/pids", "a").write(f"{{os.getpid()}} ")
sys.setprofile(lambda frame, *_: frame.f_code.co_name == "make_ttir" and time.sleep(100))
"""
    triton.settle(1, stall)
    with ThreadPoolExecutor() as threads:
        runs = []
        for count in 1, 2:
            runs.append(threads.submit(triton.served, 1, STALL=1, status=7))
            wait_until(lambda: daemon.counted("requests") == count)  # noqa: B023
        holder, waiter = map(int, (tmp_path / "pids").read_text().split())
        os.kill(waiter, signal.SIGINT)
        assert runs[1].result(20) == [] and not runs[0].done()
        os.kill(holder, signal.SIGINT)


@pytest.mark.slow
def test_failing_kernel_strands_nobody(daemon, triton):
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: triton.served(13, 1), range(3)))
    assert results == [triton.direct(13, 1)] * 3 and results[0][0] == "result PTXASError"
    assert daemon.counted("failures", "compiles") == (3, 1)


@pytest.mark.slow
def test_killed_holder_strands_nobody(daemon, triton, tmp_path):
    """The holder stands still in its first stage, and has a fork that keeps its socket open."""
    stall = f"""
import os, sys, time
def stall(frame, event, _):
    if frame.f_code.co_name == "make_ttir" and "STALL" in os.environ:
        if child := os.fork():
            open("{tmp_path}/pids", "w").write(f"{{os.getpid()}} {{child}}")
        os.close(1), os.close(2), time.sleep(100), os._exit(0)
sys.setprofile(stall)
"""
    triton.settle(1, stall)
    pids = write(tmp_path / "pids", "")
    with ThreadPoolExecutor() as threads:
        threads.submit(triton.served, 1, STALL=1, status=-signal.SIGKILL)
        holder, child = map(int, wait_until(pids.read_text).split())
        heir = threads.submit(triton.served, 1)
        wait_until(lambda: daemon.counted("requests") == 2)
        os.kill(holder, signal.SIGKILL)
        assert heir.result() == triton.direct(1)
        os.kill(child, signal.SIGKILL)
    assert daemon.last_cause() == f"process {holder} has left"


@pytest.mark.slow
def test_own_cache_manager_and_sitecustomize_keep_working(daemon, triton, tmp_path):
    manager = """
from triton.runtime.cache import FileCacheManager
class Own(FileCacheManager):
    def put(self, data, filename, binary=True):
        print("result put", filename)
        return super().put(data, filename, binary)
"""
    write(triton.site / "own.py", manager)
    # Its folder goes first on the path, since Debian's Python has a sitecustomize of its own.
    hook = write(tmp_path / "hook/sitecustomize.py", "print('result customized')")
    write(triton.site / "hook.pth", f"import sys; sys.path.insert(0, {str(hook.parent)!r})\n")
    own = {"TRITON_CACHE_MANAGER": "own:Own", "flags": ["-E", "-P"]}
    expected = triton.direct(1, **own)
    assert expected[0] == "result customized" and "result put fill.cubin" in expected
    assert [triton.served(1, **own) for _ in range(2)] == [expected] * 2
    assert daemon.counted("hits") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("import os; os.environ['MLIR_ENABLE_DUMP'] = '1'", "MLIR_ENABLE_DUMP"),
        (
            "from triton.backends.nvidia.compiler import CUDABackend as B\nreal = B.make_ptx\n"
            "B.make_ptx = lambda *arguments: real(*arguments) + '// mine'",
            "has changed",
        ),
        (
            "from triton._C.libtriton import llvm\nllvm.optimize_module = lambda *_, **__: None",
            "has changed",
        ),
        (
            "from triton.backends.nvidia.compiler import CUDABackend as B\nimport functools\n"
            "real = B.make_ptx\n"
            "B.make_ptx = functools.partialmethod(lambda *arguments: real(*arguments) + '// mine')",
            "has changed",
        ),
        ("import os; os.environ['PTXAS_OPTIONS'] = '--options-file /dev/null'", "from a file"),
        ("import os; os.environ['PTXAS_OPTIONS'] = '--apply-controls=x'", "from a file"),
    ],
    ids=["dump", "patched", "library", "partial", "options-file", "controls"],
)
def test_what_no_key_covers_is_left_to_triton(daemon, triton, change, cause):
    triton.settle(1, change)
    assert triton.served(1) == triton.direct(1)
    assert daemon.counted("requests") == 0 and cause in daemon.last_cause()


@pytest.mark.slow
def test_unknown_triton_is_left_alone(daemon, triton):
    home = Path((triton.site / "triton.pth").read_text().strip())
    copy = triton.site / "triton"
    shutil.copytree(
        home / "triton", copy, copy_function=os.symlink, ignore=lambda *_: ["__pycache__"]
    )
    text = (copy / "__init__.py").read_text().replace("'3.6.0'", "'4.0.0'")
    (copy / "__init__.py").unlink()
    write(copy / "__init__.py", text)
    assert triton.served(1) == triton.direct(1)
    assert daemon.counted("requests") == 0
    assert "Triton 4.0.0 is left alone" in daemon.cli("why").stdout


@pytest.mark.slow
def test_without_a_daemon_triton_compiles(new_daemon, tmp_path):
    triton = Application(new_daemon(start=False), tmp_path, "3.6")
    assert triton.served(1) == triton.direct(1) != []
