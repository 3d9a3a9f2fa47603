"""Unmodified programs on CuPy, PyTorch, Triton, tinygrad and OpenCV."""

import collections
import importlib.util
import os
import shutil
import sys

from benchmarks.lab import Row, UnavailableError, cpu_seconds, in_turns, settle, timed
from tests.support import ROOT

HERD = 8


class Application:
    def __init__(self, lab, package, name, needs_gpu=True):
        if not importlib.util.find_spec(package):
            raise UnavailableError(f"{package} is not installed")
        if needs_gpu and not os.path.exists("/dev/nvidiactl"):
            raise UnavailableError("there is no NVIDIA GPU")
        self.lab, self.command = lab, (sys.executable, ROOT / "tests/programs/workloads.py", name)
        self.home = lab.home()
        self.home["TMPDIR"] = self.home["HOME"]

    def run(self, daemon=None, count=1, *, cold=True):
        """Returns the seconds and the CPU time. A new container has the same paths, but empty."""
        if cold:
            shutil.rmtree(self.home["HOME"])
            os.makedirs(self.home["XDG_CACHE_HOME"])  # Without it, PyTorch turns its cache off.
        environment = self.lab.layer(daemon) if daemon else os.environ
        return self.lab.together(count, self.command, environment | self.home)

    def alone(self, figures, *, warm_runs=0, prewarm=False):
        """It begins with a new daemon, which has no worker and has never seen the compiler."""
        daemon = self.lab.daemon()
        (cold, cold_cpu), (first, _) = self.run(), self.run(daemon)
        in_turn = daemon.counted("seconds_compiling")
        settle(daemon)
        figures["one cold process", "direct"] += [(first, cold)]
        figures["new container, warm daemon", "cold"] += [(self.run(daemon)[0], cold)]
        figures["its own cache warm", "direct"] += [
            (self.run(daemon, cold=False)[0], self.run(cold=False)[0]) for _ in range(warm_runs)
        ]
        if prewarm:
            daemon.client.clear()
            seconds = timed(daemon.restart().cli, "prewarm", "--recorded")
            figures["prewarm --recorded", "its builds in turn"] += [(seconds, in_turn)]
        daemon.stop()
        return cold_cpu, in_turn

    def herd(self, figures, cold_cpu, in_turn):
        daemon, work = self.lab.daemon(), f"{HERD} cold processes"
        before = cpu_seconds(daemon)
        seconds, cpu = self.run(daemon, HERD)
        cpu += cpu_seconds(daemon) - before
        compiling = daemon.counted("seconds_compiling")
        daemon.stop()
        figures[work, "direct"] += [(seconds, self.run(count=HERD)[0])]
        figures[f"{work}, time in compilers", "one process"] += [(compiling, in_turn)]
        figures[f"{work}, all CPU time", "one process"] += [(cpu, cold_cpu)]

    def rows(self, title, *, herd=True, **how):
        alone, together = collections.defaultdict(list), collections.defaultdict(list)
        times = [self.alone(alone, **how) for _ in range(self.lab.repeats)]
        yield from _rows(title, alone)
        for each in times if herd else ():
            self.herd(together, *each)
        yield from _rows(title, together)


def _rows(title, figures):
    for (work, against), pairs in figures.items():
        if pairs:
            yield Row(f"{title}, {work}", against, *map(list, zip(*pairs, strict=True)))


def cupy(lab):
    yield from Application(lab, "cupy", "cupy").rows("CuPy", warm_runs=5, prewarm=True)


def pytorch(lab):
    yield from Application(lab, "torch", "torch_special").rows("PyTorch", warm_runs=2)


def triton(lab):
    application = Application(lab, "triton", "triton_configs", needs_gpu=False)
    yield from application.rows("Triton", warm_runs=3)


def torch_compile(lab):
    application = Application(lab, "torch", "torch_compile")
    application.run()  # A machine's first run also pays for reading thousands of modules.
    yield from application.rows("torch.compile", herd=False)


def _on_opencl(lab, package, name, title):
    application = Application(lab, package, name, needs_gpu=False)

    def one_round():
        daemon = lab.daemon()
        cold, first = application.run()[0], application.run(daemon)[0]
        settle(daemon)
        daemon.mark()
        served = application.run(daemon)[0]
        compiles = sum(daemon.counted("compiles", "passed_through", "launches_compiled_by_callers"))
        daemon.stop()
        return cold, first, served, compiles

    cold, first, served, compiles = map(
        list, zip(*in_turns(lab.repeats, one_round)[0], strict=True)
    )
    yield Row(f"{title}, one cold process", "direct", first, cold)
    yield Row(f"{title}, new container with {max(compiles)} compiles", "cold direct", served, cold)


def tinygrad(lab):
    yield from _on_opencl(lab, "tinygrad", "tinygrad", "tinygrad")


def opencv(lab):
    yield from _on_opencl(lab, "cv2", "opencv", "OpenCV")
