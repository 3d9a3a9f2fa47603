"""Prewarm the catalogue, then run a matrix product in fresh processes, cold and warm.

The daemon and every cache live in a temporary folder, and are gone at the end.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

import compiled
from compiled.catalogue import PROBLEMS

ROUTINE, PRECISION = "gemm", "single"
RUNS = 3
DRIVER_CACHES = ("POCL_CACHE_DIR", "CUDA_CACHE_PATH", "NEO_CACHE_DIR", "XDG_CACHE_HOME")


class Run(NamedTuple):
    device: str
    origin: str
    right: bool
    program_ms: float
    launch_ms: float


def application() -> Run:
    """What a user's program does: get a routine, and launch it."""
    warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's log is never empty
    device = next(each for platform in cl.get_platforms() for each in platform.get_devices())
    context = cl.Context([device])
    problem = PROBLEMS[ROUTINE](cl.CommandQueue(context), PRECISION)

    started = time.perf_counter()
    program = compiled.get_routine(context, ROUTINE, PRECISION)
    built = time.perf_counter()
    launch = problem.bind(program, program.parameters)
    cl.wait_for_events(launch())
    ended = time.perf_counter()

    right = problem.check(program, program.parameters)
    return Run(device.name, program.origin, right, 1e3 * (built - started), 1e3 * (ended - built))


def fresh_process(driver_cache: Path, *, daemon: bool) -> Run:
    driver_cache.mkdir(exist_ok=True)
    variables = dict.fromkeys(DRIVER_CACHES, str(driver_cache))
    variables["COMPILED_DISABLE"] = "0" if daemon else "1"
    command = [sys.executable, __file__, "--application"]
    run = Run(*json.loads(subprocess.check_output(command, env=os.environ | variables)))
    if not run.right:
        sys.exit(f"{ROUTINE} disagrees with NumPy on {run.device}")
    if daemon and run.origin not in ("memory", "disk"):
        sys.exit(f"{ROUTINE} was prewarmed, yet came from no cache: its origin is {run.origin!r}")
    return run


def compare(folder: Path) -> None:
    print(f"\nRunning {ROUTINE} in fresh processes; each time is the median of {RUNS}.\n")
    print(f"{'':10}{'driver cache':14}{'get program':>12}{'first launch':>14}{'total':>11}")
    medians = {}
    for daemon in False, True:
        # The second pass finds in each folder what the first one left.
        for state in "empty", "warm":
            runs = [fresh_process(folder / f"{daemon}-{n}", daemon=daemon) for n in range(RUNS)]
            program = statistics.median(run.program_ms for run in runs)
            launch = statistics.median(run.launch_ms for run in runs)
            medians[daemon, state] = statistics.median(r.program_ms + r.launch_ms for r in runs)
            print(
                f"{'prewarmed' if daemon else 'no daemon':10}{state:14}"
                f"{program:9.0f} ms{launch:11.0f} ms{program + launch:8.0f} ms"
            )
    print(f"\nEvery result on {runs[0].device} agrees with NumPy.")
    cold, warm = medians[False, "empty"], medians[True, "empty"]
    print(
        f"With an empty driver cache, the first result took {cold:.0f} ms cold "
        f"and {warm:.0f} ms served: {cold / warm:.0f} times sooner."
    )


def cli(*arguments: str) -> None:
    print(f"\n$ compiled {' '.join(arguments)}")
    subprocess.check_call([sys.executable, "-m", "compiled", *arguments])


def demo(folder: Path) -> None:
    for name in [name for name in os.environ if name.startswith("COMPILED_")]:
        del os.environ[name]
    (folder / "config.toml").touch()
    os.environ.update(
        COMPILED_SOCKET=str(folder / "socket"),
        COMPILED_CACHE_DIR=str(folder / "cache"),
        COMPILED_CONFIG=str(folder / "config.toml"),
        PYOPENCL_NO_CACHE="1",
    )
    try:
        cli("prewarm", "--catalogue")  # starts the daemon
        compare(folder)
    finally:
        cli("stop")


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="compiled-demo-") as folder:
            demo(Path(folder))
    except subprocess.CalledProcessError as error:
        sys.exit(f"The demo failed: {' '.join(error.cmd)} ended with status {error.returncode}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    if sys.argv[1:] == ["--application"]:
        print(json.dumps(application()))
    else:
        main()
