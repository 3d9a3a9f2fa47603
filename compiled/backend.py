"""The interface of a back end. Each module in `compiled.backends` has one, named BACKEND.

The rules load no driver, and the daemon calls them. `devices` and `compile` do load one: workers
call them, and so does a client that has to build by itself.
"""

from __future__ import annotations

import functools
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from compiled.errors import RequestError, unknown
from compiled.records import Device, KernelInfo, Record

Environment = tuple[bytes, ...]  # sorted NAME=value items


class Options(NamedTuple):
    flags: tuple[bytes, ...]  # in order, without the include folders
    folders: tuple[bytes, ...]
    unsupported: tuple[bytes, ...] = ()  # flags that might read or write files
    debug: bool = False  # the binary will hold file names
    arch: str = ""  # if an option named one; it is not among the flags


class Task(NamedTuple):
    """One compile, in the current working folder."""

    device: Device
    source: bytes
    flags: tuple[bytes, ...]
    folders: tuple[bytes, ...]
    export: bool = True
    scratch: Path | None = None  # as given to `prepare`, if this process did call it
    may_load: bool = True  # the compiler may load what it made, and so run the source's code
    names: tuple[bytes, ...] = ()  # name expressions
    toolkit: bool = True  # search the compiler's own headers, after the folders


class Product(Record, frozen=True):
    binary: bytes
    log: bytes = b""
    kernels: tuple[KernelInfo, ...] = ()
    lowered: dict[str, str] = {}  # the symbol of each name expression
    files: dict[str, bytes] = {}  # for the caller's driver cache
    launch_folder: str = ""


class Backend(ABC):
    name: ClassVar[str]
    variables: ClassVar[tuple[bytes, ...]]
    """How the names of the variables that this back end's drivers read begin."""
    by_architecture: ClassVar = False
    """Whether it builds for an architecture's name, with or without such a device."""
    shares_process: ClassVar = True  # with other compilers
    toolkit_names: ClassVar[tuple[bytes, ...]] = ()
    """What its own headers include from each other, and so a caller's include folder can shadow."""
    searches_system: ClassVar = False  # folders such as /usr/include, which no key covers
    reads_bom: ClassVar = True
    example: ClassVar[str] = ""  # of an architecture

    @abstractmethod
    def parse(self, given: bytes | Sequence[bytes]) -> Options:
        """Bring options into one spelling, and take out the include folders."""

    def implied_options(self, given: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """`given`, with what Python callers of this compiler are used to having added."""
        return given

    @abstractmethod
    def relevant(self, environment: Environment) -> Environment:
        """The variables that a worker must share with the client."""

    @abstractmethod
    def steering(self, device: Device, environment: Environment) -> Environment:
        """Those relevant variables that can change the output, and so belong in the key."""

    @abstractmethod
    def source_name(self, device: Device) -> bytes:
        """What logs call the main source."""

    def admitted(self, theirs: Environment, own: Environment) -> Environment:
        """The environment for another user's builds: nothing of theirs that can load code or name
        a file. Both are `relevant` ones, and `own` is the daemon's."""
        return own

    def loading(self, library: bytes, environment: Environment) -> Environment:
        """`environment`, changed so that it loads the driver `library`."""
        return environment

    def watched(self, environment: Environment) -> list[bytes]:
        """Paths, besides each device's files, whose change can mean another driver."""
        return [b"/etc/ld.so.cache"]

    def driver_cache(self, device: Device, environment: Environment) -> tuple[str, ...]:
        """Rules for `driver_cache.folder`; none if this caller's driver keeps no cache."""
        return ()

    def has_hardware(self) -> bool:
        """False if a quick look shows that `devices` would find none."""
        return True

    def names_architecture(self, text: str) -> bool:
        """Whether `text` is meant as one of this back end's architectures."""
        return False

    def architecture(self, known: Sequence[Device], name: str, local: Device | None) -> Device:
        """The device that stands for `name`. `known` are the compiler's `architectures`, and
        `local` is the GPU that "native" means."""
        raise RequestError(f"the {self.name} back end builds for a device, not for an `arch`")

    def architectures(self) -> list[Device]:
        """What the compiler can build for without a device. This loads it."""
        return []

    def own_header(self, name: bytes) -> bool:
        """Whether the compiler's identity covers what it finds under this include name."""
        return False

    @abstractmethod
    def prepare(self, scratch: Path, library: bytes) -> None:
        """Before the driver loads: keep its files in `scratch`, and load only `library`, if set."""

    @abstractmethod
    def devices(self) -> list[Device]: ...

    @abstractmethod
    def compile(self, task: Task) -> Product:
        """Raises CompileError with the log if the compiler rejects the task."""


@functools.cache
def names() -> tuple[str, ...]:
    found = os.listdir(os.path.join(os.path.dirname(__file__), "backends"))
    modules = (each.removesuffix(".py") for each in found if not each.startswith(("_", ".")))
    return tuple(sorted(modules, key=lambda name: (name != "opencl", name)))


@functools.lru_cache(maxsize=32)
def get(name: str) -> Backend:
    if name.lower() not in names():
        raise RequestError(unknown("back end", name, names()))
    backend: Backend = importlib.import_module(f"compiled.backends.{name.lower()}").BACKEND
    return backend


@functools.cache
def all_variables() -> tuple[bytes, ...]:
    return tuple(dict.fromkeys(prefix for name in names() for prefix in get(name).variables))
