"""Real libraries that call nvcc or a host compiler, each in two new containers, without a GPU."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.layer.commands.shell import real_nvcc
from tests.support import packages_in, require, write

pytestmark = pytest.mark.slow


@pytest.fixture
def containers(daemon, tmp_path):
    def run(code, **variables):
        """Returns what the program printed, and the hits and compiles of each container."""
        home, results, counts = tmp_path / "home", set(), []
        script, summary = write(tmp_path / "app.py", code), tmp_path / "summary"
        variables |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), home)
        variables["PATH"] = f"{Path(real_nvcc()).parent}:{os.environ['PATH']}"
        for _ in range(2):
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            command = "run", "--summary-file", summary, sys.executable, script
            results.add(daemon.cli(*command, **variables).stdout)
            own = json.loads(summary.read_text())["by_compiler"]["nvcc"]
            assert not own["passed_through"], daemon.cli("why").stdout
            counts.append((own["hits"], own["compiles"]))
        (result,) = results
        return result.strip(), counts

    return run


LOAD_INLINE = """
import ctypes, os, torch
from torch.utils import cpp_extension
cpp_extension.CUDA_HOME = os.environ["CUDA_HOME"]
torch.version.cuda = "13.0"
host = 'int device_side(); extern "C" int answer() { return device_side() + 2; }'
device = "__global__ void k() {} int device_side() { return 40; }"
options = dict(is_python_module=False, no_implicit_headers=True, extra_ldflags=["-L" + os.getcwd()])
print(ctypes.CDLL(cpp_extension.load_inline("e", host, device, **options)).answer())
"""


def test_load_inline(containers):
    """PyTorch for the CPU lacks two libraries that it links an extension to."""
    root = Path(real_nvcc()).resolve().parent.parent
    for name in "c10_cuda", "torch_cuda":
        subprocess.run(["ar", "rc", f"lib{name}.a"], check=True)
    os.symlink(next(root.glob("lib*/libcudart_static.a")), "libcudart.a")
    given = {"PYTHONPATH": packages_in("COMPILED_TEST_TORCH"), "TORCH_CUDA_ARCH_LIST": "9.0"}
    given["TORCH_NO_COMPILER_WRAPPER"] = 1  # or else it puts ccache in front
    assert containers(LOAD_INLINE, CUDA_HOME=root, **given) == ("42", [(0, 2), (2, 0)])


def test_nvcc_back_end_of_cupy(containers):
    require(importlib.util.find_spec("cupy"), "CuPy is not installed")
    code = """
import cupy
from cupy.cuda import compiler
source = '#include <cub/block/block_radix_sort.cuh>\\n__global__ void k(int *out) { *out = 1; }'
options = "-std=c++17", *cupy._core.core.assemble_cupy_compiler_options(())
code = compiler.compile_using_nvcc(source, options, "90", code_type="cubin")
print(code[:4], b"_Z1kPi" in code)
"""
    result, counts = containers(code, NVCC=real_nvcc())
    assert (result, counts) == ("b'\\x7fELF' True", [(0, 1), (1, 0)])


@pytest.mark.parametrize("version", ["3.6", "newest"])
def test_host_code_of_triton(containers, version):
    code = """
import os, triton
from triton.runtime.build import compile_module_from_src
source = '''#include <Python.h>
static PyObject *f(PyObject *self, PyObject *n) { return PyUnicode_FromString(__FILE__); }
static PyMethodDef methods[] = {{"f", f, METH_O}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "m", 0, -1, methods};
PyMODINIT_FUNC PyInit_m(void) { return PyModule_Create(&module); }'''
folder = os.path.join(os.path.dirname(triton.__file__), "backends/nvidia/include")
print(os.path.basename(compile_module_from_src(source, "m", include_dirs=[folder]).f(1)))
"""
    path = f"{packages_in('COMPILED_TEST_TRITON')}/{version}"
    assert containers(code, PYTHONPATH=path) == ("m.c", [(0, 1), (1, 0)])


def test_inductor_for_the_cpu(containers):
    code = (
        "import torch; print(torch.compile(lambda x: (x * 2 + 1).sum())(torch.arange(8.0)).item())"
    )
    given = {"PYTHONPATH": packages_in("COMPILED_TEST_TORCH"), "COMPILED_SKIP": "inductor"}
    result, (first, second) = containers(code, **given)
    assert result == "64.0" and first[1] > 1 and second == (sum(first), 0)
