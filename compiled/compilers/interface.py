"""The interface of a back end, in four parts by who uses them.

Only `Compiling` loads a driver. Workers call it, and so does a client that has to build by itself.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar, NamedTuple

from compiled.compilers.job import Job
from compiled.compilers.namesakes import unrelated_among
from compiled.errors import RequestError, UnservableError
from compiled.protocol.records import Device, KernelInfo, LoadedFile, Record

Environment = tuple[bytes, ...]  # sorted NAME=value items
Observing = Callable[[], AbstractContextManager[object]]


class Options(NamedTuple):
    """Compiler options, taken apart."""

    flags: tuple[bytes, ...]  # in order, without the include folders
    folders: tuple[bytes, ...]
    unsupported: tuple[bytes, ...] = ()  # flags that might read or write files
    debug: bool = False  # the binary will hold file names
    arch: str = ""  # if an option named one; it is not among the flags
    reads_headers: bool = False  # An option names a header, as -include does.


class Product(Record, frozen=True):
    """What a compiler made of a job."""

    binary: bytes
    log: bytes = b""
    kernels: tuple[KernelInfo, ...] = ()
    lowered: dict[str, str] = {}  # the symbol of each name expression
    files: dict[str, bytes] = {}  # for the caller's driver cache
    launch_folder: str = ""
    link_options: bytes = b""  # as the driver reports them
    outputs: dict[str, int] = {}  # of a verbatim job: the parts of `binary`, with their sizes
    failed_outputs: dict[str, int] = {}  # in their place, if it failed for a missing header


class Identity(ABC):
    """Tells the daemon's `devices` which compiler and which device a caller means."""

    name: ClassVar[str]
    variables: ClassVar[tuple[bytes, ...]]
    """How the names of the variables that this back end's drivers read begin."""
    by_architecture: ClassVar = False
    """Whether it builds for an architecture's name, with or without such a device."""
    example: ClassVar[str] = ""  # the name of an architecture, for messages
    gpu_nodes: ClassVar[tuple[str, ...]] = ()
    """The same for those files that come and go with a device."""

    @abstractmethod
    def relevant(self, environment: Environment) -> Environment:
        """The variables that a worker must share with the client."""

    def unrelated(self, environment: Environment) -> Environment:
        """Returns the variables that once were in the key, only for how their names begin."""
        return unrelated_among(environment, self.variables)

    @abstractmethod
    def steering(self, device: Device, environment: Environment) -> Environment:
        """Those relevant variables that can change the output, and so belong in the key."""

    def admitted(self, theirs: Environment, own: Environment) -> Environment:
        """The environment for another user's builds: nothing of theirs that can load code or name
        a file. Both are `relevant` ones, and `own` is the daemon's."""
        return own

    def loading(self, files: Sequence[bytes], environment: Environment) -> Environment:
        """Returns `environment`, changed so that a worker loads these files as its compiler."""
        return (*environment, self.libraries_variable + b"=" + b":".join(files))

    def named_libraries(self, environment: Environment) -> list[bytes]:
        """Returns the files that `loading` has named."""
        values = dict(item.partition(b"=")[::2] for item in environment)
        return list(filter(None, values.get(self.libraries_variable, b"").split(b":")))

    @property
    def libraries_variable(self) -> bytes:
        """The variable in which the daemon tells a worker which files to load."""
        return b"COMPILED_%s_LIBRARIES" % self.name.upper().encode()

    def caller_variables(self) -> Environment:
        """Returns what a client adds to its variables to say which compiler it would use."""
        return ()

    def callers_library(self, environment: Environment) -> tuple[LoadedFile, ...]:
        """Returns the compiler that `caller_variables` named, if it named one."""
        return ()

    def is_own_library(self, path: bytes) -> bool:
        """Whether a file of this name is this back end's compiler."""
        return False

    def watched(self, environment: Environment) -> list[bytes]:
        """Paths, besides each device's files, whose change can mean another driver."""
        return [b"/etc/ld.so.cache"]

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


class SourceRules(ABC):
    """Tells the planner how this compiler reads options, sources and headers."""

    file_ending: ClassVar[str] = ""  # of its source files
    steps: ClassVar[tuple[str, ...]] = ()  # that it can do separately, in place of a whole build
    toolkit_names: ClassVar[tuple[bytes, ...]] = ()
    """What its own headers include from each other, and so a caller's include folder can shadow."""
    searches_system: ClassVar = False  # it looks in /usr/include, which no key covers
    header_variables: ClassVar[tuple[bytes, ...]] = ()  # They add to those system folders.
    reads_bom: ClassVar = True
    path_macros: ClassVar[tuple[bytes, ...]] = ()  # Its own macros that pass __FILE__ on.
    types_hold_paths: ClassVar = True  # clang calls a lambda's type by its file and line.
    normalises_paths: ClassVar = False  # It takes ".." out of a path before it looks there.

    @abstractmethod
    def parse(self, given: bytes | Sequence[bytes]) -> Options:
        """Bring options into one spelling, and take out the include folders."""

    def implied_options(self, given: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """`given`, with what Python callers of this compiler are used to having added."""
        return given

    def check_source(self, source: bytes) -> None:  # noqa: B027 (Most accept any.)
        """Raises UnservableError for input that is no source text."""

    def check_options(self, device: Device, given: bytes) -> None:  # noqa: B027
        """Raises UnservableError if this driver would not read `given` as `parse` does."""

    def has_full_export(self, device: Device) -> bool:
        """Whether `export` makes a difference to a compile."""
        return False


class ReplyRules(ABC):
    """Tells the handlers how to fit a stored entry to its caller, and to its driver's cache."""

    @abstractmethod
    def source_name(self, device: Device) -> bytes:
        """What logs call the main source."""

    def log_for(
        self, device: Device, log: bytes, job: Job, given: bytes | Sequence[bytes]
    ) -> bytes:
        """Returns a stored log, with the options as this caller gave them."""
        return log

    def binary_for(self, device: Device, environment: Environment, binary: bytes) -> bytes:
        """Returns a stored binary in the form in which a caller with these variables may load
        it."""
        return binary

    def native_binary(self, device: Device, files: Mapping[str, bytes]) -> bytes:
        """Returns the machine code in a product's driver files, if it may replace the binary."""
        return b""

    def driver_cache(self, device: Device, environment: Environment) -> tuple[str, ...]:
        """Rules for `driver_cache.folder`; none if this caller's driver keeps no cache."""
        return ()

    def launched_kernel(self, path: str) -> str | None:
        """Returns the kernel whose launch code lies at `path` in a program's launch folder."""
        return None

    def launch_paths(self, kernel: KernelInfo, sizes: Sequence[Sequence[int]] | None) -> list[str]:
        """Returns where in a launch folder the code for these local sizes lies.

        Without `sizes`, it is the code for the size that the kernel requires, if it does.
        """
        return []

    def launch_folder(self, device: Device, binary: bytes) -> str:
        """Returns the folder of its cache in which the driver keeps a binary's launch code."""
        return ""


class Compiling(ABC):
    """What a worker needs, and what it does."""

    shares_process: ClassVar = True  # it can be loaded beside other compilers
    device_nodes: ClassVar[tuple[str, ...]] = ()
    """Patterns for the files below /dev through which its drivers reach their devices."""
    trial_source: ClassVar[bytes]
    """A program that builds wherever the compiler works."""
    scratch: Path | None = None
    """The worker's own folder. It is None in a process that is no worker."""

    def moves_files(self, device: Device) -> bool:
        """Whether the compiler renames files from one folder to another."""
        return False

    def needs_linker(self, device: Device) -> bool:
        """Whether the compiler runs `ld`."""
        return False

    def own_header(self, name: bytes) -> bool:
        """Whether the compiler's identity covers what it finds under this include name."""
        return False

    def own_folders(self) -> list[bytes]:
        """In a worker, returns the folders of those headers that the compiler's identity covers."""
        return []

    def missing_own_header(self, log: str) -> bool:
        """Whether a failed build may have lacked a header that comes with the compiler."""
        return False

    def searchable(self, device: Device, folder: bytes) -> bytes:
        """Returns the folder, or another name for it if this compiler cannot take its own."""
        return folder

    def prepare(self, scratch: Path, library: bytes) -> None:
        """Makes this process a worker, before the driver loads.

        The driver will keep its files in `scratch`. If `library` is given, no other is loaded.
        """
        self.scratch = scratch

    def start_driver(self, device: Device) -> None:
        """Has the driver look at the machine, as it does once before its first build."""
        return

    def architectures(self) -> list[Device]:
        """What the compiler can build for without a device. This loads it."""
        return []

    @abstractmethod
    def devices(self) -> list[Device]:
        """Returns the devices that are present."""

    @abstractmethod
    def compile(
        self,
        job: Job,
        device: Device,
        *,
        export: bool = True,
        may_load: bool = True,
        observing: Observing = nullcontext,
    ) -> Product:
        """Compiles in the current folder, where the job's files must lie already.

        With `export`, code is generated for every kernel. Without `may_load`, the compiler must
        not load what it made, since that runs the source's code. All that can read headers
        must happen inside `observing`. Raises CompileError, with the log, for a rejected job.
        """

    def launch_code(
        self, device: Device, binary: bytes, flags: Sequence[bytes], path: str
    ) -> bytes:
        """Makes the driver file at `path`, as a launch would. Returns nothing if it cannot."""
        return b""

    def clblast_programs(
        self, device: Device, options: bytes | None
    ) -> Sequence[tuple[str, str, bytes, bytes]]:
        """Returns the routine, precision, source and options of all that CLBlast would build."""
        return ()

    def same_kernels(
        self,
        device: Device,
        binaries: Sequence[bytes],
        flags: Sequence[bytes],
        files: Mapping[str, bytes],
    ) -> bool:
        """Whether the driver loads all these binaries, and answers every query about them alike."""
        return False


class Backend(Identity, SourceRules, ReplyRules, Compiling):
    """One family of compilers that workers can run."""


def in_the_caller(variable: bytes, why: str) -> UnservableError:
    """Returns the error that leaves a build to its caller, because of one of its variables."""
    return UnservableError(f"{os.fsdecode(variable)} {why}", reason="environment")
