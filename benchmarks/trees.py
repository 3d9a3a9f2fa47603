"""Sources on real trees of headers, and an application that compiles and links separately."""

import hashlib
import itertools
import shutil
import sys

from benchmarks.lab import Row, UnavailableError, cpu_seconds, in_turns, settle, timed
from tests import trees

FIRST_REQUEST = """
import time, compiled.api.client, compiled.compilers.cuda, compiled.compilers.hip
import compiled.compilers.opencl.backend
from tests import trees
tree = trees.cupy()
options, started = tree.options(), time.perf_counter()
assert compiled.Client(fallback=False).compile(tree.source, options, "cuda", arch="sm_90").binary
print(time.perf_counter() - started)
"""
HEADER_SEARCH = """
import time
from cuda.bindings import nvrtc
source = b"".join(b'#include "%d.h"\\n' % n for n in range(24)) + b"__global__ void k() {}"
line = b"template <class T> __device__ T f%d_%d(T x) { return x + 1; }\\n"
nvrtc.nvrtcVersion()
names, texts, began = [], [], time.process_time()
while True:
    _, program = nvrtc.nvrtcCreateProgram(source, b"k.cu", len(names), texts, names)
    if not nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"])[0]:
        break
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    names.append(bytes(log).split(b'"')[1])
    texts.append(b"".join(line % (len(names), n) for n in range(300)))
print(time.process_time() - began)
"""


def headers(lab):
    tree, daemon, numbers = trees.cupy(), lab.daemon(), itertools.count()
    options = tree.options()

    def served(source, client=daemon.client):
        return timed(lambda: client.compile(source, options, "cuda", arch="sm_90"))

    def new_source():
        return f"{tree.source}\n// {next(numbers)}"

    def direct():
        return timed(trees.direct, new_source(), [*options, "--no-cache"])

    def new_daemons_miss():
        other = lab.daemon()
        other.client.compile("#include <cuda/std/version>", "", "cuda", arch="sm_90")
        seconds = served(tree.source, other.client)
        other.stop()
        return seconds

    direct(), served(tree.source)
    compiles, first, later, miss, unknown = in_turns(
        lab.repeats,
        direct,
        lambda: float(daemon.run([sys.executable, "-c", FIRST_REQUEST]).stdout),
        lambda: served(tree.source),
        lambda: served(new_source()),
        new_daemons_miss,
    )
    yield Row("Hit on CuPy's headers, a process's first request", "its compile", first, compiles)
    yield Row("The same, a later request", "its compile", later, compiles)
    yield Row("Miss on CuPy's headers", "a direct build", miss, compiles)
    yield Row("The same, in a tree that is new to the daemon", "a direct build", unknown, compiles)


def header_search(lab):
    """As Jitify does, it learns the name of each header from the log of a compile that fails."""
    daemon, command = lab.daemon(CUDA_CACHE_DISABLE=1), (sys.executable, "-c", HEADER_SEARCH)

    def served(is_cold):
        if is_cold:
            daemon.client.clear()
        before = cpu_seconds(daemon)
        return float(daemon.serve(*command).stdout) + cpu_seconds(daemon) - before

    served(True)
    direct, cold, warm = in_turns(
        lab.repeats,
        lambda: float(daemon.direct(*command).stdout),
        lambda: served(True),
        lambda: served(False),
    )
    yield Row("24 headers found by failing compiles, all CPU time, cold", "direct", cold, direct)
    yield Row("The same, warm", "direct", warm, direct)


def hashcat(lab):
    if not shutil.which("hashcat"):
        raise UnavailableError("hashcat is not installed")
    daemon, command = lab.daemon(), trees.hashcat(hashlib.md5(b"kit").hexdigest())
    layer = daemon.json("env")

    def crack(variables):
        return timed(lambda: daemon.run(command, XDG_DATA_HOME=variables["HOME"], **variables))

    def cold_then_warm():
        home = lab.home()
        return crack(home), crack(home)

    for _ in range(2):
        crack(lab.home() | layer)
        settle(daemon)
    ours, theirs = in_turns(min(lab.repeats, 3), lambda: crack(lab.home() | layer), cold_then_warm)
    cold, warm = map(list, zip(*theirs, strict=True))
    yield Row("hashcat with an empty home, warm daemon", "cold", ours, cold)
    yield Row("hashcat with its own cache warm, without the daemon", "cold", warm, cold)
