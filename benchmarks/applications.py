"""Unmodified CuPy and PyTorch programs, on a GPU."""

import importlib.util
import os
import sys

from benchmarks.lab import Row, UnavailableError, cpu_seconds, in_turns, settle, timed
from tests.support import ROOT

HERD = 8


def _command(package, name):
    if not (os.path.exists("/dev/nvidiactl") and importlib.util.find_spec(package)):
        raise UnavailableError(f"it needs an NVIDIA GPU, and {package}")
    return sys.executable, ROOT / "tests/programs/workloads.py", name


def _application(lab, title, command):
    """Each round begins with a new daemon, which has no worker and has never seen the compiler."""

    def one_round():
        home, daemon = lab.home(), lab.daemon()
        layer = lab.layer(daemon)
        cold, cold_cpu = lab.together(1, command, os.environ | home)
        first = lab.alone(command, layer | lab.home())
        in_turn = daemon.counted("seconds_compiling")
        settle(daemon)
        container = lab.alone(command, layer | lab.home())
        warm, warm_served = (lab.alone(command, each | home) for each in (os.environ, layer))
        daemon.client.clear()
        daemon.restart()
        prewarm = timed(daemon.cli, "prewarm", "--recorded")
        daemon.stop()

        daemon = lab.daemon()
        before = cpu_seconds(daemon)
        herd, herd_cpu = lab.together(HERD, command, lab.layer(daemon) | lab.home())
        herd_cpu += cpu_seconds(daemon) - before
        workers_cpu = cpu_seconds(daemon, workers_alone=True)
        daemon.stop()
        direct_herd, _ = lab.together(HERD, command, os.environ | lab.home())
        return {
            ("new container, warm daemon", "cold"): (container, cold),
            ("one cold process", "direct"): (first, cold),
            ("its own cache warm", "direct"): (warm_served, warm),
            (f"{HERD} cold processes", "direct"): (herd, direct_herd),
            (f"{HERD} cold processes, compilers' CPU", "one process"): (workers_cpu, cold_cpu),
            (f"{HERD} cold processes, all CPU time", "one process"): (herd_cpu, cold_cpu),
            ("prewarm --recorded", "its builds in turn"): (prewarm, in_turn),
        }

    (rounds,) = in_turns(lab.repeats, one_round)
    for work, against in rounds[0]:
        ours, theirs = zip(*(each[work, against] for each in rounds), strict=True)
        yield Row(f"{title}, {work}", against, list(ours), list(theirs))


def cupy(lab):
    yield from _application(lab, "CuPy", _command("cupy", "cupy"))


def pytorch(lab):
    yield from _application(lab, "PyTorch", _command("torch", "torch_special"))
