"""What is particular to Intel's drivers."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence


def settings_files(library: bytes) -> list[bytes]:
    """The CPU runtime takes the defaults of its variables from a file beside it."""
    folders = {os.path.dirname(each) for each in (library, os.path.realpath(library))}
    found = (os.path.join(folder, b"cl.cfg") for folder in sorted(folders))
    return [each for each in found if is_cpu_runtime(library) and os.path.exists(each)]


def is_cpu_runtime(library: bytes) -> bool:
    return os.path.basename(library).startswith(b"libintelocl")


def with_options(log: bytes, flags: Sequence[bytes], given: bytes) -> bytes:
    """The CPU runtime quotes the options in its log, which are the worker's in a stored one."""
    workers = rb"(?:-I \S+ ?)*" + re.escape(b" ".join(flags))
    return re.sub(rb"(Options used by backend compiler: )" + workers, lambda m: m[1] + given, log)
