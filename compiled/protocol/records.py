"""The values that messages carry."""

# No postponed annotations here: msgspec would spend milliseconds of each start evaluating them.
import msgspec

from compiled.errors import RequestError

# The precisions that a routine can be built in, with the numbers that CLBlast gives them.
PRECISIONS = {
    "half": 16,
    "single": 32,
    "double": 64,
    "complex-single": 3232,
    "complex-double": 6464,
}


class Record(msgspec.Struct, frozen=True):
    """A msgpack map. Readers ignore keys they do not know, so fields can be added."""


class Device(Record, frozen=True):
    """Something to compile for."""

    backend: str
    name: str
    vendor: str
    type: str  # gpu | cpu | accelerator | other
    architecture: str
    platform: str
    platform_version: str
    driver_version: str
    version: str
    index: int  # its place on its platform
    slot: str  # tells it from its twins
    precisions: tuple[str, ...]
    library: bytes  # the driver's file
    files: tuple[bytes, ...]  # the files that make up the compiler
    traits: tuple[str, ...]  # capabilities that the compiler sees
    board: str = ""  # where `name` is only the chip's
    features: tuple[str, ...] = ()  # that the architecture's name can turn on or off
    watched: tuple[bytes, ...] = ()  # more paths that the compiler reads, which are not hashed
    # The daemon fills in the rest.
    id: str = ""  # such as "opencl:0"
    driver: str = ""  # digest of the compiler build
    kind: str = ""  # equal for devices that can share binaries


class LoadedFile(Record, frozen=True):
    """A library that a caller has loaded, or would load. A size of -1 says that it is gone."""

    path: bytes
    size: int = -1
    modified: int = 0  # in whole seconds, which is what packages and copies keep
    inode: int = 0

    @classmethod
    def at(cls, path: bytes) -> "LoadedFile":
        from compiled.base import libraries

        return cls(**libraries.describe(path))


class DeviceRef(Record, frozen=True):
    """A device as an application that has loaded the driver sees it."""

    name: str
    version: str
    driver_version: str
    platform_version: str
    index: int
    library: bytes
    library_size: int
    compiler: tuple[LoadedFile, ...] = ()  # the driver, then the compiler libraries that it links


class ArgumentInfo(Record, frozen=True):
    """The answers of clGetKernelArgInfo for one argument."""

    address_qualifier: int
    access_qualifier: int
    type_name: str
    type_qualifier: int
    name: str


class KernelInfo(Record, frozen=True):
    """What a source build knows of a kernel and a binary may have lost."""

    name: str
    attributes: str = ""
    preferred_multiple: int = 0  # of the work-group size
    arguments: tuple[ArgumentInfo, ...] = ()  # only for a driver that may lose them


class File(Record, frozen=True):
    """A file as its reader saw it. `error` says why one that exists could not be read."""

    content: bytes = b""
    device: int = 0
    inode: int = 0
    error: str = ""
    folder: bool = False  # For ".", the content is then the working folder's path.
    stamp: bytes = b""  # This changes when the file does. It is empty if that is not certain.
    digest: bytes = b""  # the SHA-256 of the content, which the daemon fills in


class Routine(Record, frozen=True):
    """A named program with the ways to build it. Paths are absolute."""

    name: str
    sources: tuple[bytes, ...]
    folder: bytes
    backend: str = "opencl"
    precisions: tuple[str, ...] = ()
    options: tuple[bytes, ...] = ()
    variants: tuple[tuple[bytes, ...], ...] = ()
    devices: tuple[str, ...] = ()
    parameters: dict[str, int] = {}
    search: dict[str, tuple[int, ...]] = {}
    kernels: tuple[str, ...] = ()  # more kernels of the tuning database whose parameters it takes
    architectures: tuple[str, ...] = ()
    names: tuple[bytes, ...] = ()  # name expressions
    variant_names: tuple[str, ...] = ()
    # By kernel, the local sizes that it is launched with. A name stands for that parameter.
    local_sizes: dict[str, tuple[tuple[int | str, ...], ...]] = {}


class Setting(Record, frozen=True):
    key: str
    value: str
    origin: str


class Query(Record, frozen=True):
    """Picks cache entries. Fields that are left out match all."""

    cache: str | None = None  # binary | program
    digest: str | None = None  # or its beginning
    device: DeviceRef | str | None = None
    routine: str | None = None
    precision: str | None = None
    context: str | None = None

    def check_for_removal(self) -> None:
        """An empty value, as from an unset shell variable, must not remove everything."""
        for name in "cache", "digest", "device":
            if isinstance(value := getattr(self, name), str) and not value.strip():
                raise RequestError(f"the {name} to clear is empty; leave it out to clear them all")


class CacheEntry(Record, frozen=True):
    """One line of a cache's listing."""

    cache: str
    digest: str
    backend: str
    device: str
    routines: tuple[str, ...] = ()
    precision: str = ""
    kernels: tuple[str, ...] = ()
    size: int = 0
    seconds: float = 0.0  # what the build took
    used: float = 0.0  # Unix time
    context: str = ""
    options: str = ""
    state: str = "ready"  # building | ready | failed
    pinned: bool = False


class Outcome(Record, frozen=True):
    """What became of one program in a prewarm."""

    routine: str
    precision: str
    variant: str
    device: str
    status: str  # compiled | cached | skipped | failed
    seconds: float = 0.0
    detail: str = ""


class TuningEntry(Record, frozen=True):
    """A kernel's parameters for some devices. An empty precision or platform stands for any."""

    kernel: str
    parameters: dict[str, int]
    precision: str = ""
    vendor: str = "default"
    type: str = "default"
    architecture: str = "default"
    device: str = "default"
    platform: str = ""
    slot: str = ""  # an override is for one twin alone
    source: str = "config"  # override | tuned | imported | config | default
    part: str = ""  # the tuner run that it came from; runs for one device are merged
    problem: str = ""  # that run's arguments
    time: float = 0.0  # and its best time


class OwnRoutine(Record, frozen=True):
    """A routine from a client's own config, with that config's tuning entries."""

    routine: Routine
    tuning: tuple[TuningEntry, ...] = ()


class Tuning(Record, frozen=True):
    """The parameters in force for a kernel on a device, and the entry that gave them."""

    kernel: str
    precision: str
    device: str
    parameters: dict[str, int]
    source: str
    entry: TuningEntry
    missing: tuple[str, ...] = ()  # of a kernel that is tuned in parts, until all are imported


class Tensor(Record, frozen=True):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str


class Shapes(Record, frozen=True):
    """What a routine is called with. `compiled.shapes` makes one from arrays."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()


class Measurement(Record, frozen=True):
    """How fast a routine ran with one choice of options and parameters."""

    routine: str
    shapes: Shapes
    device: str
    options: tuple[str, ...]
    parameters: dict[str, int]
    median: float
    samples: int


class Launch(Record, frozen=True):
    """One kernel of a program, with the sizes to enqueue it with."""

    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None = None


class PinEntry(Record, frozen=True):
    routine: str
    shapes: Shapes
    device: str
    launches: tuple[Launch, ...]
    digest: str


class Miss(Record, frozen=True):
    """Why something was compiled."""

    time: float
    program: str
    device: str
    reason: str
    differences: tuple[str, ...] = ()  # from the nearest earlier build
    digest: str = ""
    nearest: str = ""


class BundleSummary(Record, frozen=True):
    binaries: int = 0
    tuning: int = 0
    runtimes: int = 0
    pins: int = 0
    recipes: int = 0
    warnings: tuple[str, ...] = ()
