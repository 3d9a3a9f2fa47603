"""Real trees of CUDA headers, taken from packages, and a direct build to compare with."""

import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

from tests.support import other_nvrtc, require

ENTRY = 'extern "C" __global__ void k'


class Tree(NamedTuple):
    source: str
    home: Path
    folders: tuple[str, ...]  # below `home`
    toolkit: Path | None = None

    def options(self, home=None):
        own = [f"-I{Path(home or self.home, each)}" for each in self.folders]
        toolkit = self.toolkit or package("nvidia.cu13") / "include"
        return ["-std=c++17", "-default-device", *own, f"-I{toolkit}", f"-I{toolkit}/cccl"]


def package(name):
    spec = importlib.util.find_spec(name)
    require(spec, f"{name} is not installed")
    return Path(spec.submodule_search_locations[0])


def _cupys(source):
    cccl = (f"cupy/_cccl/{each}" for each in ("cub", "thrust", "libcudacxx"))
    return Tree(source, package("cupy") / "_core/include", (*cccl, "."))


def cupy():
    """The headers that each of CuPy's elementwise kernels begins with."""
    heads = "".join(
        f"#include <cupy/{n}.cuh>\n" for n in ("complex", "carray", "atomics", "float16")
    )
    body = "(CArray<float16, 1, 1, 1> x, CIndexer<1> at) { CUPY_FOR(i, at.size()) x[i] = 1.5f; }"
    return _cupys(heads + ENTRY + body)


def cub():
    heads = "".join(f"#include <cub/block/block_{n}.cuh>\n" for n in ("load", "reduce"))
    body = """(int *p) {
        int own[4];
        cub::BlockLoad<int, 32, 4>().Load(p, own);
        *p = cub::BlockReduce<int, 32>().Sum(own);
    }"""
    return _cupys(heads + ENTRY + body)


def thrust():
    body = "(int *p) { *p = thrust::counting_iterator<int>(3)[*p]; }"
    return _cupys(f"#include <thrust/iterator/counting_iterator.h>\n{ENTRY}{body}")


def cutlass():
    home = Path(os.environ.get("COMPILED_TEST_CUTLASS", "/nowhere"))
    require(home.exists(), "COMPILED_TEST_CUTLASS names no folder with CUTLASS's headers")
    body = "(int *p) { auto t = cute::make_tensor(p, cute::make_shape(4, 8)); t(1, 2) = t(3, 3); }"
    toolkit = other_nvrtc("13.0") / "nvidia/cu13/include"  # Later ones clash with its tuples.
    return Tree(f"#include <cute/tensor.hpp>\n{ENTRY}{body}", home, (".",), toolkit)


def direct(source, options, arch="sm_90"):
    """Returns NVRTC's cubin, which is empty after an error, and its log."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"<source>", 0, [], [])
    words = [os.fsencode(each) for each in (f"-arch={arch}", *options)]
    nvrtc.nvrtcCompileProgram(program, len(words), words)
    outputs = []
    for kind in "CUBIN", "ProgramLog":
        outputs.append(bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1] or 0))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, outputs[-1])
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(outputs[0]), outputs[1].rstrip(b"\0").decode()


def hashcat(md5):
    """The command that finds the three letters with this hash."""
    return "hashcat", "--force", "--quiet", "--potfile-disable", "-O", "-m0", "-a3", md5, "?l?l?l"
