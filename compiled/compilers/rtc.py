"""What the run-time compilers of CUDA and HIP have in common.

They need no GPU: a binary depends on an architecture's name and on the compiler's build alone.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import msgspec

from compiled.compilers.interface import Backend, Environment, Options
from compiled.compilers.options import HIDDEN_OPTION, split
from compiled.errors import CompileError, RequestError, unknown
from compiled.protocol.records import PRECISIONS, Device

SOURCE_NAME = b"<source>"
_JOINED = {
    b"--define-macro": b"-D",
    b"--undefine-macro": b"-U",
    b"--include-path": b"-I",
    b"--include-directory": b"-I",
}


class RuntimeCompiler(Backend):
    by_architecture = True
    trial_source = b'extern "C" __global__ void trial(int *out) { *out = 1; }'
    platform: ClassVar[str]
    vendor: ClassVar[str]
    architecture_options: ClassVar[tuple[bytes, ...]]
    supported: ClassVar[bytes]  # a pattern for the options that touch no file
    debug: ClassVar[tuple[bytes, ...]]
    loading_variables: ClassVar[tuple[bytes, ...]]
    selecting_variables: ClassVar[tuple[bytes, ...]]

    def parse(self, given: bytes | Sequence[bytes]) -> Options:
        words = iter(split(given))
        flags, folders, arch = [], [], ""
        for word in words:
            name, equals, value = word.partition(b"=")
            if name in self.architecture_options:
                named = (value if equals else next(words, b"?")).decode(errors="replace")
                if arch not in ("", named):
                    raise RequestError(
                        f"the options name {arch} and {named}; build for one at a time"
                    )
                arch = named
                continue
            if name in _JOINED or word in _JOINED.values():
                word = _JOINED.get(name, name) + (value if equals else next(words, b""))
            if word.startswith(b"-I") and word != b"-I":
                folders.append(word[2:].strip())
            else:
                flags.append(word)
        unsupported = (
            f for f in flags if not re.fullmatch(self.supported, f) or HIDDEN_OPTION.search(f)
        )
        debug = any(flag.startswith(self.debug) for flag in flags)
        return Options(tuple(flags), tuple(folders), tuple(unsupported), debug, arch)

    def relevant(self, environment: Environment) -> Environment:
        return _matching(environment, self.variables)

    def steering(self, device: Device, environment: Environment) -> Environment:
        neutral = self.loading_variables + self.selecting_variables
        return tuple(item for item in environment if not item.startswith(neutral))

    def admitted(self, theirs: Environment, own: Environment) -> Environment:
        chosen = _matching(theirs, self.selecting_variables)
        shared = (item for item in own if item in theirs or item.startswith(self.loading_variables))
        return tuple(sorted({*chosen, *shared}))

    def source_name(self, device: Device) -> bytes:
        return SOURCE_NAME

    def describe(
        self, architecture: str, version: str, files: Sequence[bytes], headers: str
    ) -> Device:
        """An architecture, as a device. `headers` identifies those that `files` do not hold."""
        return Device(
            backend=self.name,
            name=architecture,
            vendor=self.vendor,
            type="gpu",
            architecture=architecture,
            platform=self.platform,
            platform_version=version,
            driver_version=version,
            version=version,
            index=-1,
            slot="",
            precisions=tuple(PRECISIONS),
            library=files[0],
            files=tuple(dict.fromkeys(filter(None, files))),
            traits=(f"headers={headers}",),
        )

    def variant(self, known: Sequence[Device], base: str, name: str) -> Device:
        """The architecture `name`, if the compiler knows the `base` that it is a form of."""
        for device in known:
            if device.architecture == base:
                return msgspec.structs.replace(device, name=name, architecture=name)
        names = [each.architecture for each in known]
        raise RequestError(
            f"{unknown('architecture', name, names)} (for {self.platform} "
            f"{known[0].driver_version}, which builds for {names[0]} to {names[-1]})",
            reason="unknown-architecture",
        )

    def rejected(self, log: bytes, *, options: bool) -> CompileError:
        what = "an option; correct or remove it" if options else "the source"
        return CompileError(
            f"{self.platform} rejected {what}",
            log=log.decode(errors="replace"),
            reason="options" if options else "source",
        )


@functools.lru_cache(maxsize=256)
def _matching(environment: Environment, prefixes: tuple[bytes, ...]) -> Environment:
    return tuple(sorted(item for item in environment if item.startswith(prefixes)))


def tree_digest(folders: Iterable[Path]) -> str:
    """Of the names and contents of all files below `folders`, wherever those lie."""
    import hashlib

    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(os.fsencode(path.relative_to(folder)) + b"\0")
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
