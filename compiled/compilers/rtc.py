"""What the run-time compilers of CUDA and HIP have in common.

They need no GPU: a binary depends on an architecture's name and on the compiler's build alone.
"""

from __future__ import annotations

import functools
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from compiled.compilers.interface import Backend, Environment, Options, in_the_caller
from compiled.compilers.namesakes import UNRELATED
from compiled.compilers.options import HIDDEN_OPTION, split
from compiled.compilers.scan import Scan, scan
from compiled.errors import CompileError, RequestError, unknown
from compiled.protocol.records import PRECISIONS, Device, LoadedFile

SOURCE_NAME = b"<source>"
_JOINED = {
    b"--define-macro": b"-D",
    b"--undefine-macro": b"-U",
    b"--include-path": b"-I",
    b"--include-directory": b"-I",
}


class RuntimeCompiler(Backend):
    by_architecture = True
    path_macros = (b"assert",)
    trial_source = b'extern "C" __global__ void trial(int *out) { *out = 1; }'
    platform: ClassVar[str]
    vendor: ClassVar[str]
    architecture_options: ClassVar[tuple[bytes, ...]]
    supported: ClassVar[bytes]  # a pattern for the options that touch no file
    takes_value: ClassVar[bytes]  # a pattern for those whose value may be the next word
    header_options: ClassVar[tuple[bytes, ...]]  # how those begin that lead to headers
    debug: ClassVar[tuple[bytes, ...]]
    loading_variables: ClassVar[tuple[bytes, ...]]
    selecting_variables: ClassVar[tuple[bytes, ...]]
    side_effect_variables: ClassVar[tuple[bytes, ...]]
    library_name: ClassVar[bytes]  # a pattern
    toolkit_variables: ClassVar[tuple[bytes, ...]] = ()  # They only lead to headers that we add.
    opaque_options: ClassVar[tuple[bytes, ...]]  # They ask for an output that cannot be searched.

    def parse(self, given: bytes | Sequence[bytes]) -> Options:
        return self._parse(split(given))

    @functools.lru_cache(maxsize=256)  # noqa: B019 (a back end lives as long as its process)
    def _parse(self, given: tuple[bytes, ...]) -> Options:
        words = iter(given)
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
            elif re.fullmatch(self.takes_value, name):
                flags += self.spelled(name, value if equals else next(words, None))
            else:
                flags += self.spelled(word, None)
        return Options(
            flags=tuple(flags),
            folders=tuple(folders),
            unsupported=tuple(each for each in flags if not self._supports(each)),
            debug=any(flag.startswith(self.debug) for flag in flags),
            arch=arch,
            reads_headers=any(flag.startswith(self.header_options) for flag in flags),
        )

    def _supports(self, flag: bytes) -> bool:
        hides_one = flag.startswith((b"-D", b"-U", *self.header_options)) and HIDDEN_OPTION.search(
            flag
        )
        return bool(re.fullmatch(self.supported, flag)) and not hides_one

    @abstractmethod
    def spelled(self, name: bytes, value: bytes | None) -> list[bytes]:
        """Returns the flags that stand for an option, in the one form that keys hold."""

    def relevant(self, environment: Environment) -> Environment:
        ours = self.libraries_variable, self.verbatim_item
        return _matching(environment, (*self.variables, *ours))

    def steering(self, device: Device, environment: Environment) -> Environment:
        neutral = self.loading_variables + self.selecting_variables
        neutral += self.libraries_variable, self.verbatim_item
        result = tuple(item for item in environment if not item.startswith(neutral))
        for name, _, value in (item.partition(b"=") for item in result):
            if name.startswith(self.side_effect_variables) and value not in (b"", b"0"):
                raise in_the_caller(name, "makes the compiler write or load files")
            if name.endswith((b"OPTIONS_APPEND", b"APPEND_FLAGS")):
                extra = self.parse(value.split())
                if (
                    extra.folders
                    or extra.unsupported
                    or extra.reads_headers
                    or scan(value) != Scan()
                ):
                    raise in_the_caller(name, "holds options that can reach outside the snapshot")
        return result

    def admitted(self, theirs: Environment, own: Environment) -> Environment:
        chosen = _matching(theirs, (*self.selecting_variables, self.verbatim_item))
        shared = (item for item in own if item in theirs or item.startswith(self.loading_variables))
        return tuple(sorted({*chosen, *shared}))

    @abstractmethod
    def find_library(self) -> LoadedFile | None:
        """Returns the library that this process has loaded, or would load."""

    def caller_variables(self) -> Environment:
        if not (file := self.find_library()):
            return ()
        numbers = b"%d:%d:%d:" % (file.size, file.modified, file.inode)
        return (self._caller_prefix + numbers + file.path,)

    @functools.cached_property
    def verbatim_item(self) -> bytes:
        """A worker with this in its environment looks for no GPU, and adds no headers."""
        return b"COMPILED_%s_VERBATIM=1" % self.name.upper().encode()

    def serves_verbatim(self) -> bool:
        """Whether this process is such a worker."""
        return self.verbatim_item.partition(b"=")[0] in os.environb

    def for_verbatim(self, environment: Environment) -> Environment:
        """Returns the environment for verbatim builds, in which ranks with a GPU each are alike."""
        dropped = self.selecting_variables + self.toolkit_variables
        return (*(item for item in environment if not item.startswith(dropped)), self.verbatim_item)

    def verbatim_words(self, given: Sequence[bytes], environment: Environment) -> Sequence[bytes]:
        """Returns an application's options, with those that its variables stand for."""
        return given

    def prerequisites(self, given: Sequence[bytes], device: Device) -> dict[bytes, bytes]:
        """Returns the files that the caller must have, if `verbatim_words` are to stand for these
        options. Each comes with a text that it must hold, or with none if it is a folder."""
        return {}

    def callers_library(self, environment: Environment) -> tuple[LoadedFile, ...]:
        pattern = self._caller_prefix + rb"(-?\d{1,20}):(\d{1,20}):(\d{1,20}):(/.*)"
        for item in environment:
            if item.startswith(self._caller_prefix) and (match := re.fullmatch(pattern, item)):
                return (LoadedFile(match[4], int(match[1]), int(match[2]), int(match[3])),)
        return ()

    @functools.cached_property
    def _caller_prefix(self) -> bytes:
        return b"COMPILED_%s_CALLER=" % self.name.upper().encode()

    def is_own_library(self, path: bytes) -> bool:
        return bool(re.fullmatch(self.library_name, os.path.basename(path)))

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


def header_arguments(headers: Sequence[tuple[bytes, bytes]]) -> tuple[int, object, object]:
    """Returns the last three arguments of the call that creates a program."""
    from ctypes import c_char_p

    if not headers:
        return 0, None, None
    names, texts = ((c_char_p * len(headers))(*each) for each in zip(*headers, strict=True))
    return len(headers), texts, names


def read_outputs(
    library: Any, prefix: str, program: object, kinds: Sequence[str]
) -> dict[str, bytes]:
    """Returns each kind of output that the library gives without an error, even if it is empty."""
    from ctypes import byref, c_size_t, create_string_buffer

    outputs, size = {}, c_size_t()
    for kind in kinds:
        measure = getattr(library, f"{prefix}Get{kind}Size", None)
        if measure and not measure(program, byref(size)):
            data = create_string_buffer(size.value + 1)
            if not getattr(library, f"{prefix}Get{kind}")(program, data):
                outputs[kind] = data.raw[:-1]
    return outputs


_loaded: dict[str, LoadedFile] = {}


def loaded_library(symbol: str, names: Iterable[str]) -> LoadedFile | None:
    """Returns the first of these libraries that this process has loaded, as it was when first
    seen."""
    from compiled.base import libraries

    for name in () if symbol in _loaded else names:
        if address := libraries.address_of(symbol, name.encode()):
            _loaded[symbol] = LoadedFile.at(libraries.mapped_at([address])[0])
            break
    return _loaded.get(symbol)


@functools.lru_cache(maxsize=256)
def _matching(environment: Environment, prefixes: tuple[bytes, ...]) -> Environment:
    found = (item for item in environment if item.startswith(prefixes))
    return tuple(sorted(item for item in found if not UNRELATED.match(item)))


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
