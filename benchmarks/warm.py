"""Every cache is warm."""

import functools
import os

from benchmarks.lab import Row, in_turns, settle


def _warmed(lab, repeats, *runs):
    """Each run is a command with its environment, and gets a home of its own."""
    measures = [functools.partial(lab.alone, command, env | lab.home()) for command, env in runs]
    in_turns(2, *measures)
    return in_turns(repeats, *measures)


def hit(lab):
    daemon, gemm = lab.daemon(), (lab.gemm, lab.gemm_options)
    for work, first in (
        ("Hit in Python", "later"),
        ("Hit in Python, a process's first", "first"),
    ):
        ways = "compiled", "driver", "pyopencl"
        runs = ((lab.script("build", way, *gemm, first), daemon.environment()) for way in ways)
        ours, driver, pyopencl = _warmed(lab, 3 * lab.repeats, *runs)
        yield Row(work, "the driver's cache", ours, driver)
        yield Row(work, "PyOpenCL's cache", ours, pyopencl)
    command = [lab.program(), "build", *gemm]
    layer = command, lab.layer(daemon)
    yield Row(
        "Hit in C",
        "the driver's cache",
        *_warmed(lab, 3 * lab.repeats, layer, (command, os.environ)),
    )
    boost = [lab.program("boost.cpp", ["boost_filesystem"]), *gemm], os.environ
    yield Row("Hit in C", "Boost.Compute's cache", *_warmed(lab, 3 * lab.repeats, layer, boost))


def kernels(lab):
    configs = {"": ""} | ({", native binaries": "native_binaries = true"} if lab.on_nvidia else {})
    for suffix, config in configs.items():
        daemon = lab.daemon(config)
        for work, mode in ("30 large SGEMMs", "speed"), ("20,000 empty launches", "launches"):
            command, layer = [lab.program(), mode], lab.layer(daemon)
            lab.alone(command, layer | lab.home())
            settle(daemon)
            samples = _warmed(lab, 2 * lab.repeats - 1, (command, layer), (command, os.environ))
            yield Row(work + suffix, "direct", *samples)
