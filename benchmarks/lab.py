"""What the benchmarks share: daemons, applications, clean caches, and rows of results."""

import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.daemons import Daemon
from tests.support import kernel, wait_until

HERE = Path(__file__).parent


class UnavailableError(Exception):
    pass


class Row(NamedTuple):
    work: str
    against: str
    ours: list[float]
    theirs: list[float]
    unit: str = "s"

    @property
    def gain(self):
        """The median over the rounds. A peer with fewer samples stands in with its median."""
        paired = len(self.theirs) == len(self.ours)
        theirs = self.theirs if paired else [statistics.median(self.theirs)] * len(self.ours)
        return statistics.median(peer / own for peer, own in zip(theirs, self.ours, strict=True))

    def __str__(self):
        ratio = self.gain
        verdict = f"{ratio:.3g}x less" if ratio >= 1 else f"{1 / ratio:.3g}x as much"
        ours, theirs = self._shown(self.ours), self._shown(self.theirs)
        return f"{self.work}: {ours}; {self.against}: {theirs}; {verdict}"

    def _shown(self, samples):
        middle = statistics.median(samples)
        scale, unit = (1000, "ms") if self.unit == "s" and middle < 1 else (1, self.unit)
        low, middle, high = (
            f"{float(f'{each * scale:.3g}'):g}" for each in (min(samples), middle, max(samples))
        )
        return f"{middle} {unit} ({low} to {high})"


def in_turns(repeats, *measures):
    """The samples of each. They alternate, so that a machine's moods hit all alike."""
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [list(each) for each in zip(*rounds, strict=True)]


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def cpu_seconds(daemon):
    """Of the daemon and its workers, living or not."""
    ticks = 0
    for pid in daemon.process.pid, *daemon.workers():
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def settle(daemon):
    wait_until(lambda: not daemon.stats()["building"])


def empty(daemon, *, workers):
    """No entries; and a worker that has built something else, a "spare" one, or none."""
    settle(daemon)
    daemon.client.clear()
    daemon.client.compile(kernel(1), export=False)
    if workers == "spare":
        first = set(daemon.workers())
        wait_until(lambda: daemon.workers() and not first & set(daemon.workers()))
        time.sleep(1.5)  # for its imports
    elif not workers:
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: not daemon.workers())


@functools.cache
def _about():
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.script", "about"]))


class Lab(contextlib.ExitStack):
    """Everything runs on the first OpenCL device; OCL_ICD_VENDORS picks another."""

    def __init__(self, folder, repeats):
        super().__init__()
        os.environ.update(OPENBLAS_NUM_THREADS="1", COMPILED_AUTOSTART="0")
        self.folder, self.repeats, self.cores = folder, repeats, len(os.sched_getaffinity(0))
        self.hardware = f"{self.cores} cores; {_about()['device']}"
        self.on_nvidia = "NVIDIA" in self.hardware
        self.gemm = folder / "gemm.cl"
        self.gemm.write_text(_about()["source"])
        self.gemm_options = _about()["options"]

    def daemon(self, config="", **variables):
        daemon = Daemon(tempfile.mkdtemp(dir=self.folder), config, **variables)
        self.callback(daemon.close)
        return daemon.start()

    def home(self):
        """Variables that give every driver and peer an empty cache."""
        home = tempfile.mkdtemp(dir=self.folder)
        names = "HOME", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"
        return {name: f"{home}/{name}".removesuffix("/HOME") for name in names}

    def program(self, name="probe.c", libraries=("clblast",)):
        target = self.folder / Path(name).stem
        command = ["c++" if name.endswith("pp") else "cc", "-O2", "-o", target, HERE / name]
        command += [f"-l{each}" for each in (*libraries, "OpenCL")]
        if not target.exists() and subprocess.run(command, capture_output=True).returncode:
            raise UnavailableError(f"{name} needs the development files of {', '.join(libraries)}")
        return target

    def script(self, *arguments):
        return sys.executable, "-m", "benchmarks.script", *arguments

    def layer(self, daemon):
        return daemon.environment(**daemon.json("env"))

    def together(self, count, command, environment):
        """Each process makes its context and waits; then all go, and print seconds and CPU time."""
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(subprocess.Popen(command, env=environment, **options))
                for _ in range(count)
            ]
            for process in processes:
                process.stdout.readline()
            for process in processes:
                process.stdin.close()
            results = [list(map(float, process.stdout.read().split())) for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError(f"{command} failed")
        return max(each[0] for each in results), sum(each[1] for each in results)

    def alone(self, command, environment):
        return self.together(1, command, environment)[0]
