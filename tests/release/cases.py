"""The programs that every release must give the same keys, and that its fixtures hold."""

from typing import NamedTuple

from tests.support import kernel, write

SECRET = "the-secret-of-the-fixtures"
SHAPES = ["float32[4]"]
PARAMETERS = {"GROUP_SIZE": 32, "WORK": 2}
TEMPLATE = "template <class T> __global__ void fill(T *out) { *out = V; }"


class Case(NamedTuple):
    source: str
    arguments: dict
    variables: dict = {}


HEADERS = {
    "inc/v.h": '#include "../shared/w.h"\n#define V (W + 1)\n',
    "shared/w.h": "#pragma once\n#define W 2\n",
    "beside.h": "#define V 4\n",
    "inc/named.h": "constant char here[] = __FILE__;\n",
    "rtc/v.h": "#define V 9\n",
}
CUDA = {"backend": "cuda", "arch": "compute_80", "name_expressions": ["fill<int>"]}
HIP = {"backend": "hip", "arch": "gfx90a", "name_expressions": ["fill<int>"]}
CASES = {
    "plain": Case(kernel(1), {}),
    "options": Case(kernel("N"), {"options": "-D N=2 -cl-fast-relaxed-math"}),
    "headers": Case(kernel("V", "#include <v.h>"), {"options": "-I absent -I inc"}),
    "working folder": Case(kernel("V", '#include "beside.h"'), {}),
    "given header": Case(
        kernel("V", '#include "given.h"'), {"headers": {"given.h": "#define V 5"}}
    ),
    "dead include": Case(kernel(6, "#ifdef NEVER\n#include <stdexcept>\n#endif"), {}),
    "file macro": Case(kernel("sizeof(here)", "#include <named.h>"), {"options": "-I inc"}),
    "variable": Case(kernel("V"), {}, {"POCL_EXTRA_BUILD_FLAGS": "-DV=8"}),
    "cuda": Case(f"#include <v.h>\n{TEMPLATE}", CUDA | {"options": "-Irtc --std=c++17"}),
    "cuda toolkit": Case(f"#include <cuda_fp16.h>\n{TEMPLATE}", CUDA | {"options": "-DV=3"}),
    "hip": Case(f"#include <v.h>\n{TEMPLATE}", HIP | {"options": "-Irtc -O2"}),
}


def write_headers():
    for path, text in HEADERS.items():
        write(path, text)


def build(client, case, environment):
    """Builds a case with its variables set in `environment`, which is the process's own."""
    environment.update(case.variables)
    try:
        return client.compile(case.source, export=False, **case.arguments)
    finally:
        for name in case.variables:
            del environment[name]
