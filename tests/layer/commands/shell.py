"""Calls a compiler under the layer, and compares the outcome with that of a direct call."""

import os
import shutil
import subprocess
from pathlib import Path

from compiled import layer
from tests.support import require

KERNEL = 'extern "C" __global__ void k(int *out) { *out = V; }\n'
SOURCE = '#include "v.h"\n' + KERNEL
PTX = "-ptx", "k.cu", "-o", "out"
BOTH = "-fatbin", *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90)), "k.cu", "-o", "out"
EXTENSION = "-DTORCH_EXTENSION_NAME=e"


def real_nvcc():
    root = os.environ.get("COMPILED_TEST_NVCC", "")
    found = next(Path(root).glob("nvidia/*/bin/nvcc"), None) if root else shutil.which("nvcc")
    require(found, "there is no nvcc on the PATH, and COMPILED_TEST_NVCC names none")
    return str(found)


def installed(name):
    require(shutil.which(name), f"{name} is not installed")
    return shutil.which(name)


class Shell:
    def __init__(self, daemon):
        self.daemon, self.nvcc = daemon, real_nvcc()

    def environment(self, **changes):
        return self.daemon.environment(LD_PRELOAD=layer.library(), **changes)

    def start(self, *command, cwd=None, **changes):
        command = [self.nvcc, *command] if str(command[0]).startswith("-") else command
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = self.environment(**changes)
        return subprocess.Popen(list(map(str, command)), env=environment, cwd=cwd, **pipes)

    def result(self, *command, outputs=("out",), cwd=None, **changes):
        """Returns the status, both streams, and each output, which it removes."""
        process = self.start(*command, cwd=cwd, **changes)
        said, files = process.communicate(timeout=240), [Path(cwd or "", each) for each in outputs]
        contents = [each.read_bytes() if each.exists() else None for each in files]
        for each in files:
            each.unlink(missing_ok=True)
        return process.returncode, *said, *contents

    def outcome(self, *command, **options):
        """Checks a call against a direct one, and says what became of it."""
        direct = self.result(*command, COMPILED_DISABLE=1, **options)
        self.daemon.mark()
        assert self.result(*command, **options) == direct
        return self.counted()

    def counted(self):
        names = "hits", "compiles", "failures", "passed_through"
        counts = dict(zip(names, self.daemon.counted(*names), strict=True))
        if counts["passed_through"]:
            return self.daemon.client.why()[0].reason
        return " ".join(name for name in names for _ in range(counts[name]))
