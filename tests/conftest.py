import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import warnings

import pytest
from hypothesis import HealthCheck, settings

from tests.daemons import Daemon
from tests.support import ROOT, first_context, require, wait_until

settings.register_profile(
    "quick",
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# No test may reach the user's own daemon, config or caches.
_home = tempfile.mkdtemp(prefix="compiled-tests-")
for _name in [name for name in os.environ if name.startswith(("COMPILED_", "AWS_"))]:
    if not _name.startswith("COMPILED_TEST_"):
        del os.environ[_name]
# Without bytecode files, each of the many processes would compile our modules anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(
    COMPILED_AUTOSTART="0",
    COMPILED_SOCKET=f"{_home}/none.sock",
    XDG_CACHE_HOME=f"{_home}/cache",
    XDG_CONFIG_HOME=f"{_home}/config",
    XDG_STATE_HOME=f"{_home}/state",
    # The processes of `pytest -n` inherit this folder, and so share the layer that is built in it.
    XDG_RUNTIME_DIR=os.environ["XDG_RUNTIME_DIR"] if "PYTEST_XDIST_WORKER" in os.environ else _home,
    AWS_EC2_METADATA_DISABLED="true",
    PYOPENCL_NO_CACHE="1",
    OPENBLAS_NUM_THREADS="1",
)


def pytest_itemcollected(item):
    if item.get_closest_marker("slow_but_first") and any(item.callspec.indices.values()):
        item.add_marker("slow")


def pytest_unconfigure():
    shutil.rmtree(_home, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _usual_driver():
    """The loader reads its variables once, which must not be while a test has changed them."""
    return first_context().devices[0].platform.name


@pytest.fixture(autouse=True)
def _chatty_driver(_usual_driver):
    """Intel's runtime has a log for every build, of which PyOpenCL warns with or without us."""
    if "Intel" in _usual_driver:
        warnings.filterwarnings("ignore", "Non-empty compiler output")


@pytest.fixture
def new_daemon(tmp_path_factory):
    """Makes daemons that belong to one test."""
    made = []

    def make(config="", *, start=True, folder=None, **environment):
        made.append(Daemon(folder or tmp_path_factory.mktemp("d"), config, **environment))
        return made[-1].start() if start else made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("shared"), "workers = 2").start()
    yield daemon
    daemon.close()


@pytest.fixture
def daemon(_shared, monkeypatch, tmp_path):
    """A daemon with warm workers and empty caches, which the package's functions use too."""
    monkeypatch.setenv("COMPILED_SOCKET", str(_shared.socket))
    monkeypatch.chdir(tmp_path)
    # A build goes on when its caller has left, so one may remain from the test before.
    wait_until(lambda: all(each["priority"] == "background" for each in _shared.stats()["builds"]))
    _shared.client.clear()
    _shared.mark()
    return _shared


@pytest.fixture
def context():
    import pyopencl as cl

    return cl.Context(cl.get_platforms()[0].get_devices()[:1])


@pytest.fixture(scope="session")
def c_program(tmp_path_factory):
    """Compiles a file of tests/layer, once."""
    folder = tmp_path_factory.mktemp("c")
    # The driver of the `pocl` extra is known only to the loader that PyOpenCL brings.
    code = "import ctypes as c; loader = c.CDLL('libOpenCL.so.1'); "
    code += "exit(loader.clGetPlatformIDs(0, None, c.byref(c.c_uint())))"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
    require(found, "the system's OpenCL loader finds no driver")

    @functools.cache
    def compile_(name, *flags, needs="CL/cl.h"):
        compiler = "g++" if name.endswith(".cpp") else "gcc"
        require(shutil.which(compiler), f"{compiler} is not installed")
        require(os.path.exists(f"/usr/include/{needs}"), f"the header {needs} is not installed")
        target = tempfile.mkdtemp(dir=folder) + "/program"
        include = f"-I{ROOT}/compiled/layer"
        command = [compiler, include, "-o", target, ROOT / "tests/layer" / name, *flags]
        subprocess.run([*command, "-pthread", "-lOpenCL"], check=True)
        return target

    return compile_


@pytest.fixture
def keep():
    """Closes a server when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(server))
