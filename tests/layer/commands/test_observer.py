"""The observer sees every input of a command."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from compiled import layer
from tests.layer.commands.shell import BOTH, EXTENSION, PTX, installed
from tests.support import write


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ("-c", "-t2", *BOTH[1:]),
        ("g++", EXTENSION, "-shared", "-xc++", "-D__global__=", "k.cu", "-o", "out"),
        ("clang++", EXTENSION, "-shared", "-xc++", "-D__global__=", "k.cu", "-o", "out"),
    ],
    ids=["nvcc", "gcc", "clang"],
)
def test_observer_sees_all_that_the_kernel_sees(shell, tmp_path, command):
    """What libc and the dynamic linker open for themselves is left out."""
    command = (
        (shell.nvcc, *command) if command[0] == "-c" else (installed(command[0]), *command[1:])
    )
    folder = write(tmp_path / "run/trace", "").parent
    given = (
        f"LD_PRELOAD={layer.observer()}",
        f"COMPILED_TRACE={folder}",
        f"TMPDIR={folder}",
        "LC_ALL=C",
    )
    tracer = [
        installed("strace"),
        "-f",
        "-o",
        "calls",
        "-e",
        "trace=open,openat,stat,access,execve",
    ]
    subprocess.run([*tracer, *(f"-E{each}" for each in given), *command], check=True)
    seen = {each.partition(" ")[2] for each in (folder / "trace").read_text().split("\0")}
    used = set(re.findall(r'\w+\((?:AT_FDCWD, )?"([^"]+)"', Path("calls").read_text()))
    own = rf"{folder}|/etc/ld\.so\.|/(proc|sys)/|/etc/localtime|.*/lib[^/]*\.so[.\d]*$"
    assert "k.cu" in used and {each for each in used - seen if not re.match(own, each)} == set()


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("nvcc", marks=pytest.mark.slow)])
def test_random_include_trees(shell, compiler):
    """Headers come, go and change in three folders. Each adds its own number to the result."""
    choose, folders, names = random.Random(26), ("a", "b", "c"), ("x.h", "y.h", "z.h")
    includes = "#if __has_include({0})\n#include {0}\n#endif\n"
    body = "".join(includes.format(f"<{name}>") for name in names[:2])
    for folder in folders:
        os.mkdir(folder)
    search = "-Ia", "-isystem", "b", "-Ic"
    if compiler == "nvcc":
        write("k.cu", f"__global__ void k(int *out) {{ *out = 0\n{body}; }}")
        command, steps = (*search, *PTX), 14
    else:
        command, steps = (
            ("gcc", EXTENSION, *search, "-c", write("h.c", f"int n = 0\n{body};"), "-o", "out"),
            60,
        )
    outcomes = set()
    for _ in range(steps):
        name = choose.choice(names)
        path = Path(choose.choice(folders), name)
        path.unlink(missing_ok=True)
        if (roll := choose.random()) < 0.6:
            later = choose.choice(['"z.h"', "<z.h>"]) if name != "z.h" else '"absent.h"'
            write(
                path, f"+ {choose.randrange(3) * 10 ** names.index(name)}\n{includes.format(later)}"
            )
        elif roll < 0.7:
            path.symlink_to(f"../{choose.choice(folders)}/z.h" if name != "z.h" else "absent")
        outcomes.add(shell.outcome(*command))
    assert outcomes == {"hits", "compiles"}
