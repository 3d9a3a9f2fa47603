"""`compiled run` gets a daemon and its workers ready, before the command has asked for a build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from compiled.base import sockets
from compiled.client.transport import autostart
from tests.daemon.worker.test_workers import idle
from tests.layer.test_rtc import CALLERS, PLAIN, nvrtc
from tests.support import kernel, require_of_kernel, wait_until

pytestmark = pytest.mark.slow

BUILD = *CALLERS, "ctypes", PLAIN, "k.cu", "-arch=sm_90"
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
    """Returns those of the standby, once they have all started."""
    path = autostart.standby_of(daemon.socket)
    wait_until(lambda: sockets.answers(path))
    with sockets.connect(path, 10) as link:
        tasks = Path(f"/proc/{sockets.peer(link).pid}/task")

    def children():
        return [pid for each in tasks.glob("*/children") for pid in each.read_text().split()]

    wait_until(lambda: len(children()) == count and all(map(idle, children())))
    return children()


def test_workers_load_no_driver_and_take_the_first_builds(absent):
    given = {"NVRTC": nvrtc(), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with begin(absent, *BUILD, **given) as process:
        mapped = "".join(Path(f"/proc/{each}/maps").read_text() for each in workers(absent, 2))
        assert str(nvrtc()) in mapped and "libcuda." not in mapped and "libpocl" not in mapped
        assert not Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        said = process.communicate()[0]  # It would hang if the daemon had the command's pipe.
    assert said == absent.direct(*BUILD, **given).stdout
    absent.client.compile(kernel(1), export=False)
    assert absent.counted("requests", "compiles", "workers_started") == (2, 2, 2)


def test_no_worker_starts_for_a_compiler_that_is_skipped(absent):
    with begin(absent, "true", COMPILED_SKIP="nvrtc"):
        (worker,) = workers(absent, 1)
        assert b"\0opencl\0" in Path(f"/proc/{worker}/cmdline").read_bytes()


@pytest.mark.parametrize("way", ["variable", "file"])
def test_settings_that_the_command_makes_are_in_force(absent, way):
    change = (
        'echo "workers = 7" > "$COMPILED_CONFIG"' if way == "file" else "export COMPILED_WORKERS=7"
    )
    with begin(absent, "sh", "-c", f'{change}; "$@"', "sh", *BUILD, NVRTC=nvrtc()) as process:
        wait_until(lambda: sockets.answers(autostart.standby_of(absent.socket)))
        process.communicate()
    assert "with 7 workers" in absent.log and absent.counted("compiles") == 1


def test_command_that_builds_nothing_leaves_nothing(absent):
    with begin(absent, COMPILED_SKIP="nvrtc"):
        workers(absent, 1)
        assert "no daemon" in absent.cli("stop").stdout
        shutil.rmtree(absent.cache)
    wait_until(lambda: not others_of(absent, 0))
    assert not absent.cache.exists() and not absent.socket.exists()


ADOPT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execv(sys.argv[1], sys.argv[1:])"
)
WRAPPERS = {
    "one CPU": ("taskset", "-c", min(os.sched_getaffinity(0))),
    "no autostart": ("env", "COMPILED_AUTOSTART=0"),
    "subreaper": (sys.executable, "-c", ADOPT),
}


@pytest.mark.parametrize("why", WRAPPERS)
def test_nothing_starts(absent, why):
    with begin(absent, "true", before=WRAPPERS[why]) as process:
        # A starter would exist by now, and it and its daemon would have this variable.
        assert not others_of(absent, process.pid)


def others_of(daemon, pid):
    others = (each for each in Path("/proc").glob("[0-9]*") if each.name != str(pid))
    return [each for each in others if has_variable(each, daemon.socket)]


def has_variable(process, value):
    try:
        return b"=%s\0" % bytes(value) in (process / "environ").read_bytes()
    except OSError:
        return False
