"""An application's first builds, where no daemon was running."""

import contextlib
import importlib.util
import os
import sys

from benchmarks.containers import Container
from benchmarks.lab import Row, UnavailableError, in_turns
from tests.servers import Redis
from tests.support import ROOT

OPENCL = """
import sys, time
began = time.perf_counter()
import pyopencl as cl
context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
time.sleep(max(0, began + 1 - time.perf_counter()))
program, began = cl.Program(context, open(sys.argv[1]).read()), time.perf_counter()
program.build(sys.argv[2])
print(time.perf_counter() - began)
"""


def first_cupy(lab):
    if not (importlib.util.find_spec("cupy") and os.path.exists("/dev/nvidiactl")):
        raise UnavailableError("it needs CuPy and an NVIDIA GPU")
    container = Container(lab.folder)
    command = sys.executable, ROOT / "tests/programs/workloads.py", "cupy_short"
    with contextlib.closing(Redis(lab.folder)) as redis:
        store = {"COMPILED_REMOTE_URL": redis.url, "COMPILED_REMOTE_SECRET": "shared"}
        builds = container.serve(*command, **store)[1]["compiles"]
        container.stop()
        direct, missing, hitting = in_turns(
            lab.repeats,
            lambda: container.seconds_directly(*command),
            lambda: container.seconds_as_pod(*command, hits=0, compiles=builds),
            lambda: container.seconds_as_pod(*command, hits=builds, compiles=0, **store),
        )
    yield Row("Two CuPy kernels, no daemon", "direct", missing, direct)
    yield Row("Two CuPy kernels, a pod that only hits", "direct", hitting, direct)


def first_opencl(lab):
    container = Container(lab.folder, PYOPENCL_NO_CACHE=1)
    command = sys.executable, "-Wignore", "-c", OPENCL, lab.gemm, lab.gemm_options
    samples = in_turns(
        lab.repeats,
        lambda: container.seconds_as_pod(*command, hits=0, compiles=1),
        lambda: container.seconds_directly(*command),
    )
    yield Row("The GEMM's build after a second, no daemon", "direct", *samples)
