"""python -m benchmarks.pod [NAME...]: how much of the cold-start penalty a pod no longer pays.

A pod has an empty home, no running daemon and no config file, and gets its builds from Redis. The
share is (cold - pod) / (cold - warm), where warm is the program with its own caches filled.
"""

import argparse
import compileall
import contextlib
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

import compiled
import compiled_daemon
from benchmarks.containers import COMPILED, Container
from tests.servers import Redis, from_afar
from tests.support import ROOT

HERD, FAR = 8, 0.03
# The workloads of tests/programs/workloads.py, the longest first.
PROGRAMS = {
    "torch_flex": "`torch.compile`: FlexAttention with `max-autotune`",
    "jax_flax": "JAX: a Flax and Optax training step",
    "cupy": "CuPy: arrays, images and signals",
    "torch_special": "PyTorch's special functions",
    "extension": "A PyTorch extension, by `load_inline`",
    "torch_compile": "`torch.compile`: two transformer layers",
    "torch_convnet": "`torch.compile`: a small ConvNeXt",
    "jax_numpyro": "JAX: NumPyro",
    "triton_configs": "Triton: 24 configs",
    "linker": "cuda.core, linking LTO IR",
    "cupy_nvcc": "CuPy's nvcc back end, on CUB",
    "cudnn_cufft": "cuDNN's attention, and cuFFT",
    "thrust": "Thrust, shipped as PTX",
}
# Autotuning picks among kernels by timing them, which changes the order of sums.
AUTOTUNED = "torch_compile", "torch_convnet", "torch_flex", "jax_flax", "jax_numpyro"


class Run(NamedTuple):
    seconds: float  # from after the imports
    whole: float  # of the whole command
    cpu: float
    results: list[float]
    summary: dict | None


class Workload:
    def __init__(self, folder, name):
        self.command = sys.executable, ROOT / "tests/programs/workloads.py", name
        # Several runs share the GPU, so JAX must not take all its memory.
        variables = {
            "BUILT": os.environ.get("BUILT", folder),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "PYTHONHASHSEED": 0,  # NumPyro takes the order of some operations from a set.
            "OMP_NUM_THREADS": 1,  # Idle threads would spin, and count as CPU time.
        }
        self.container = Container(folder, **variables)

    def run(self, store=None):
        """With the variables of a store, it runs under `compiled run`."""
        container, began = self.container, time.perf_counter()
        if store:
            said, summary = container.serve(*self.command, **store)
        else:
            # JAX's own cache is off unless it is given a folder, and then skips short compiles.
            own_cache = {
                "JAX_COMPILATION_CACHE_DIR": container.home / "cache/jax",
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
            }
            said, summary = container.call(*self.command, **own_cache), None
        seconds, cpu, *results = map(float, said.splitlines()[-1].split())
        return Run(seconds, time.perf_counter() - began, cpu, results, summary)

    def pod(self, store, count=1):
        """Returns the runs, and the daemon's latest misses."""
        container = self.container.empty()
        try:
            runs = side_by_side(*[lambda: self.run(store)] * count)
            return runs, json.loads(container.call(*COMPILED, "why", "--json", **store))
        finally:
            container.stop()


def side_by_side(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(lambda function: function(), functions))


def measure(folder, name, with_herd):
    direct, served = Workload(folder, name), Workload(folder, name)
    with contextlib.closing(Redis(folder)) as redis, from_afar(redis, FAR) as far:
        near = far | {"COMPILED_REMOTE_URL": redis.url}
        cold, ((first,), _) = side_by_side(direct.run, lambda: served.pod(near))
        warm, ((pod,), why) = side_by_side(direct.run, lambda: served.pod(near))
        (distant,), _ = served.pod(far)
        runs = {"cold": cold, "warm": warm, "first pod": first, "pod": pod, "far pod": distant}
        row = {what: each._asdict() for what, each in runs.items()} | {"why": why}
        if with_herd:
            # Their CPU time, beyond that of as many that hit. A worker's is not counted.
            herds = [served.pod(near | {"COMPILED_REMOTE_PREFIX": "herd"}, HERD)[0] for _ in "ab"]
            missing, hitting = (sum(each.cpu for each in herd) for herd in herds)
            row["herd"] = (missing - hitting) / (cold.cpu - warm.cpu)
            row["herd runs"] = [each._asdict() for herd in herds for each in herd]
    expected = pytest.approx(cold.results, rel=1e-3 if name in AUTOTUNED else 0)
    return row | {"same results": all(each.results == expected for each in runs.values())}


def line(name, row):
    cold, warm, first = (row[what]["seconds"] for what in ("cold", "warm", "first pod"))
    cells = [PROGRAMS[name], f"{cold:.3g} s", f"{warm:.2g} s"]
    for seconds in (row[what]["seconds"] for what in ("pod", "far pod")):
        cells.append(f"{seconds:.2g} s: {(cold - seconds) / (cold - warm):.0%}")
    cells += [f"{first / cold:.2f}x", f"{row['herd']:.2f}x" if "herd" in row else ""]
    return f"| {' | '.join(cells)} |" + ("" if row["same results"] else " THE RESULTS DIFFER")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pod", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(PROGRAMS)}")
    parser.add_argument("--herd", default="", help=f"names to run in {HERD} cold processes too")
    parser.add_argument("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) // 4))
    parser.add_argument("--json", type=Path, help="write every run here")
    given, rows = parser.parse_args(), {}
    for package in compiled, compiled_daemon:  # as an installation has it
        compileall.compile_dir(package.__path__[0], quiet=1)
    heads = "Program", "Cold", "Own cache warm", "Pod", f"Pod, store {FAR * 1000:g} ms away"
    print(
        "|", " | ".join((*heads, "First pod", f"Compile time of {HERD}")), "|\n" + "|---" * 7 + "|"
    )

    def report(name):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                rows[name] = measure(Path(folder), name, name in given.herd.split(","))
            except RuntimeError as error:
                print(f"{name} cannot run: {error}", file=sys.stderr)
                return
        print(line(name, rows[name]), flush=True)
        if given.json:
            given.json.write_text(json.dumps(dict(rows)))

    with ThreadPoolExecutor(given.jobs) as pool:
        list(pool.map(report, given.names or PROGRAMS))


if __name__ == "__main__":
    main()
