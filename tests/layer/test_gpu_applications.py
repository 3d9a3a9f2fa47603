"""On a GPU, real programs give the same results, and a new container compiles nothing."""

import importlib.util
import os
import sys

import pytest

from tests.support import ROOT, require_of_kernel


def results(daemon, run, name, home):
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TMPDIR"), home)
    home.mkdir()
    said = run(sys.executable, ROOT / "tests/programs/workloads.py", name, stdin="", **homes).stdout
    return said.split()[3:]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("package", "name"), [("cupy", "cupy"), ("torch", "torch_special")])
def test_results_are_the_same(new_daemon, tmp_path, package, name):
    require_of_kernel(os.path.exists("/dev/nvidiactl"), "there is no NVIDIA GPU")
    require_of_kernel(importlib.util.find_spec(package), f"{package} is not installed")
    daemon = new_daemon()
    expected = results(daemon, daemon.direct, name, tmp_path / "direct")
    assert len(expected) >= 24
    assert results(daemon, daemon.serve, name, tmp_path / "first") == expected
    requests, passed = daemon.counted("requests", "passed_through")
    assert requests >= 24 and passed <= requests / 100, daemon.client.why()
    daemon.mark()
    assert results(daemon, daemon.serve, name, tmp_path / "second") == expected
    assert daemon.counted("hits") >= 0.99 * requests, daemon.client.why()
