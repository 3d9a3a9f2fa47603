"""`compiled run` gets a daemon and its workers ready, before the command has asked for a build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from compiled.base import sockets
from tests.daemon.worker.test_workers import idle
from tests.layer.test_rtc import CALLERS, PLAIN, nvrtc
from tests.support import kernel, require_of_kernel, wait_until

pytestmark = pytest.mark.slow

AFTER_INPUT = "sh", "-c", 'echo begun; read -r _; exec "$@"', "sh"


@pytest.fixture
def absent(new_daemon):
    require_of_kernel(len(os.sched_getaffinity(0)) > 1, "there is only one CPU")
    daemon = new_daemon(start=False, COMPILED_AUTOSTART=1)
    daemon.lend_layer()
    return daemon


def begin(daemon, *command, before=(), **variables):
    """The command waits for the end of its input."""
    run = *before, sys.executable, "-m", "compiled", "run", "--", *AFTER_INPUT, *command
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(list(map(str, run)), env=daemon.environment(**variables), **pipes)
    assert process.stdout.readline() == "begun\n"
    return process


def workers(daemon, count):
    wait_until(lambda: sockets.answers(daemon.socket) and len(daemon.workers()) == count)
    wait_until(lambda: all(map(idle, daemon.workers())))
    return daemon.workers()


def test_workers_load_no_driver_and_take_the_first_builds(absent):
    arguments = *CALLERS, "ctypes", PLAIN, "k.cu", "-arch=sm_90"
    given = {"NVRTC": nvrtc(), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with begin(absent, *arguments, **given) as process:
        mapped = "".join(Path(f"/proc/{each}/maps").read_text() for each in workers(absent, 2))
        assert str(nvrtc()) in mapped and "libcuda." not in mapped and "libpocl" not in mapped
        assert absent.counted("requests", "compiles") == (0, 0)
        assert not Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        said = process.communicate()[0]  # It would hang if the daemon had the command's pipe.
    assert said == absent.direct(*arguments, **given).stdout
    absent.client.compile(kernel(1), export=False)
    assert absent.counted("compiles", "workers_started") == (2, 2)


def test_no_worker_starts_for_a_compiler_that_is_skipped(absent):
    with begin(absent, "true", COMPILED_SKIP="nvrtc"):
        (worker,) = workers(absent, 1)
        assert b"\0opencl\0" in Path(f"/proc/{worker}/cmdline").read_bytes()


@pytest.mark.parametrize("why", ["one CPU", "no autostart"])
def test_nothing_starts(absent, why):
    before = ("taskset", "-c", min(os.sched_getaffinity(0))) if why == "one CPU" else ()
    with begin(absent, "true", before=before, COMPILED_AUTOSTART=int(why == "one CPU")) as process:
        # A starter would exist by now, and it and its daemon would have this variable.
        others = (each for each in Path("/proc").glob("[0-9]*") if each.name != str(process.pid))
        assert not [each for each in others if has_variable(each, absent.socket)]


def has_variable(process, value):
    try:
        return b"=%s\0" % bytes(value) in (process / "environ").read_bytes()
    except OSError:
        return False
