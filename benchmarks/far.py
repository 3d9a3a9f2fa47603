"""A pod whose store is 30 ms away, and an application that makes 100 short NVRTC builds."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.containers import Container
from benchmarks.lab import Row
from tests.servers import S3, Redis, from_afar
from tests.support import write

BUILDS, FAR = 100, 0.03
APPLICATION = f"""
import time
from cuda.bindings import nvrtc
nvrtc.nvrtcVersion()
began = time.perf_counter()
for number in range({BUILDS}):
    source = b'#include "fill.h"\\n__global__ void k(float *out) {{ fill<%d>(out); }}' % number
    _, program = nvrtc.nvrtcCreateProgram(source, b"k.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=sm_90", b"-I."])[0]
    nvrtc.nvrtcGetCUBIN(program, bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
print(time.perf_counter() - began)
"""
HEADER = """template <int N> __device__ void fill(float *out) {
#pragma unroll
  for (int i = 0; i < 24; i++) out[i] = sinf(out[i] + N);
}"""


def _on(lab, name, store):
    container = Container(lab.folder, CUDA_CACHE_DISABLE=1)
    command = sys.executable, "-c", APPLICATION

    def one_round(far):
        far = far | {"COMPILED_REMOTE_PREFIX": os.urandom(4).hex()}
        direct, counts = container.seconds_directly(*command), [store.operations()]
        pods = []
        for hits in 0, BUILDS:
            pods.append(
                container.seconds_as_pod(*command, hits=hits, compiles=BUILDS - hits, **far)
            )
            counts.append(store.operations())
        return direct, *pods, counts[1] - counts[0], counts[2] - counts[1]

    with from_afar(store, FAR) as far:
        rounds = [one_round(far) for _ in range(min(lab.repeats, 3))]
    direct, first, later, *operations = map(list, zip(*rounds, strict=True))
    yield Row(f"{name}, the first pod", "no cache", first, direct)
    yield Row(f"{name}, a later pod", "no cache", later, direct)
    yield Row(f"{name}, a later pod", "the first", *operations[::-1], "operations")


def far(lab):
    write(lab.folder / "fill.h", HEADER)
    for kind in Redis, S3:
        with contextlib.closing(kind(Path(tempfile.mkdtemp(dir=lab.folder)))) as store:
            yield from _on(lab, kind.__name__, store)
