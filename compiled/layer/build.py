"""Compiles the C libraries. The packaging hook runs this file too, so it imports none of ours."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

NAME = "libcompiled-layer.so"
# The folders whose sources make up each library.
PARTS = {
    NAME: ("common", "opencl", "rtc", "python", "symbols"),
    "libcompiled-observer.so": ("observer",),
}
FOLDER = Path(__file__).absolute().parent
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-pthread")
# nodelete: a loader may close its layers while the application still has their objects.
_LINKING = ("-Wl,-z,nodelete,-z,defs,-Bsymbolic,--as-needed", "-ldl")


def sources(name: str = NAME) -> list[Path]:
    return sorted(path for part in PARTS[name] for path in FOLDER.glob(f"{part}/*.[ch]"))


def build(target: Path, flags: Sequence[str] = (), name: str = NAME) -> None:
    """Raises OSError with the cause."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    partial = target.absolute().with_name(f"{target.name}.{os.urandom(6).hex()}")
    files = [str(each) for each in sources(name) if each.suffix == ".c"]
    command = [*compiler, *_FLAGS, *flags, "-o", str(partial), *files, *_LINKING]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", cwd=FOLDER
        )
    except FileNotFoundError:
        raise OSError(f"there is no C compiler ({compiler[0]})") from None
    if result.returncode:
        raise OSError(f"{compiler[0]} failed: {result.stderr.strip()[-2000:]}")
    partial.replace(target)
