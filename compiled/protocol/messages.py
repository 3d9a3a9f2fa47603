"""Every message of the protocol. docs/protocol.md says how they follow each other."""

# No postponed annotations here: msgspec would spend milliseconds of each start evaluating them.
from typing import Any

import msgspec

from compiled.base.text import encodable
from compiled.errors import CompiledError, error_class
from compiled.protocol.frames import PROTOCOL_VERSION as PROTOCOL_VERSION
from compiled.protocol.records import (
    BundleSummary,
    CacheEntry,
    Device,
    DeviceRef,
    File,
    KernelInfo,
    Launch,
    LoadedFile,
    Measurement,
    Miss,
    Outcome,
    OwnRoutine,
    PinEntry,
    Query,
    Routine,
    Setting,
    Shapes,
    Tuning,
    TuningEntry,
)

FIRST_VERSION = 1  # Every daemon accepts this one, so that any client can stop it.
HEARTBEAT_SECONDS = 0.5


class Message(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower):
    """A msgpack map whose "type" is the name of its class in lower case."""


# From client to daemon.


class Hello(Message, frozen=True):
    version: int


class Request(Message, frozen=True, kw_only=True):
    environment: tuple[bytes, ...] = ()  # NAME=value for those that drivers read
    own_routine: OwnRoutine | None = None  # For this request, it wins over any of its name.


class Build(Request, frozen=True):
    """Get a program's binary. Without `source`, `routine` names one that the daemon knows."""

    source: bytes | None = None
    options: bytes | tuple[bytes, ...] = ()  # bytes: as the driver would get them
    backend: str = "opencl"
    device: DeviceRef | str | None = None
    arch: str | None = None
    headers: dict[bytes, bytes] = {}
    name: bytes = b""  # what the log calls the source
    context: str = ""
    routine: str = ""
    precision: str = ""
    parameters: dict[str, int] = {}
    have: str = ""  # a digest whose binary need not be sent
    export: bool = False  # on a miss, have the driver generate code for every kernel
    shapes: Shapes | None = None  # with `routine`: a pin for these wins
    best: bool = False  # add the fastest options measured for `shapes`
    names: tuple[bytes, ...] = ()  # name expressions
    step: str = ""  # "compile" or "link", for a build that is only one of those
    embedded: tuple[tuple[bytes, bytes], ...] = ()  # names and texts that the compiler is handed
    inputs: tuple[bytes, ...] = ()  # the binaries to link
    # For an application's own call of NVRTC or HIP RTC: the library that must get it unchanged.
    verbatim: tuple[LoadedFile, ...] = ()
    variant: str | int | None = None  # of the routine, by name or by place
    trial: bool = False  # only see whether it builds: nothing is stored, shared or counted


class Claim(Request, frozen=True):
    """Get a value that callers make themselves, or else the lease under which to make it."""

    key: bytes
    maker: str = "caller"  # or the name of a compiler that runs in its caller
    name: str = ""  # for listings
    device: str = ""
    within: tuple[int, ...] = ()  # the leases whose holders wait for this answer
    former_key: bytes = b""  # under which an earlier release stored the same value
    takes_large: bool = False  # The client knows `Open`.


class Read(Request, frozen=True):
    """Get a value if it is stored, and else Done. It takes no lease, and waits for none."""

    claim: Claim


class Open(Request, frozen=True):
    """Get a descriptor of a large value's file, which comes with a heartbeat before the reply."""

    digest: str


class Identify(Request, frozen=True):
    """Get the SHA-256 of each of the caller's files, which the daemon remembers."""

    paths: tuple[bytes, ...]


class Deliver(Request, frozen=True):
    """Stores a value, and ends its lease if it has one. Without a value, its making has failed."""

    claim: Claim
    lease: int
    value: bytes | None = None
    seconds: float = 0.0  # that it took to make
    size: int = 0  # of a large value, which the daemon reads as the file with an empty name
    gives_up: bool = False  # There is no value yet, but the making is not known to have failed.


class Command(Request, frozen=True):
    """Get the outputs of a call of a compiler such as nvcc, or else the lease to run it under.

    Its `environment` is the whole of the caller's.
    """

    file: bytes  # as it was started
    program: bytes  # the real path of that
    arguments: tuple[bytes, ...]
    folder: bytes  # the working folder
    streams: str = "---"  # t for output and for errors on a terminal, and m if both are one file


class Ran(Request, frozen=True):
    """Ends the lease of a command, and stores its outputs."""

    lease: int
    seconds: float
    folder: bytes  # with the trace and the streams; empty if the command failed


class Prewarm(Request, frozen=True):
    routines: tuple[Routine, ...] | None = None  # with no flag either: the daemon's own
    recorded: bool = False  # what was built before
    clblast: bool = False  # all that CLBlastFillCache would build
    architectures: tuple[str, ...] = ()  # in place of the routines' own, and of local GPUs


class Loaded(Request, frozen=True):
    """The caller has built a program from a binary of its own, and would like launch code."""

    binary: bytes
    device: DeviceRef
    options: bytes = b""


class GetDriverFiles(Request, frozen=True):
    """Files for the caller's driver cache, which go with a binary that it was served.

    Code for a new launch shape is made, and with `wait` it may be waited for.
    """

    digest: str
    paths: tuple[str, ...]
    wait: bool = False


class Report(Request, frozen=True):
    """The client built by itself. With `digest`: because the driver refused that binary."""

    reason: str
    digest: str = ""
    detail: str = ""


class Get(Request, frozen=True):
    query: Query


class List(Request, frozen=True):
    query: Query
    limit: int | None = None


class Remove(Request, frozen=True):
    query: Query


class RemoveOld(Request, frozen=True):
    """This is a message of its own, since a daemon that ignored `seconds` would remove too much."""

    query: Query
    seconds: float  # since an entry's last use


class GetStats(Request, frozen=True):
    pass


class ZeroStats(Request, frozen=True):
    """Reset the totals that outlive a daemon."""


class GetSettings(Request, frozen=True):
    pass


class GetDevices(Request, frozen=True):
    selector: str = "all"


class Stop(Request, frozen=True):
    pass


class StartSpare(Request, frozen=True):
    """Start a worker that loads no driver yet, since builds with this environment may come."""

    backend: str = "opencl"


class CheckRemote(Request, frozen=True):
    """Find out whether the shared tier works. Of all who have begun by the time that the daemon
    warns of its trouble, only one gets that warning."""

    since: float  # the Unix time at which the asker began
    will_flush: bool = False


class Flush(Request, frozen=True):
    """Answer when nothing would be lost if the machine went away, or after `drain_time`."""

    since: float
    hurry: bool = False  # Wait only for a few seconds, and for no build that is still running.


class GetParameters(Request, frozen=True):
    kernel: str
    precision: str = ""
    device: DeviceRef | str | None = None


class SetParameters(Request, frozen=True):
    """An override for one device; or, with `tuned`, a tuner's result for its twins too."""

    kernel: str
    parameters: dict[str, int]
    precision: str = ""
    device: DeviceRef | str | None = None
    tuned: bool = False


class ResetParameters(Request, frozen=True):
    kernel: str
    precision: str = ""  # empty: all
    device: DeviceRef | str | None = None
    results: bool = False  # remove what was tuned or imported for the device too


class ImportParameters(Request, frozen=True):
    entries: tuple[TuningEntry, ...]


class ListParameters(Request, frozen=True):
    kernel: str | None = None


class RecordRuntime(Request, frozen=True):
    routine: str
    shapes: Shapes
    seconds: tuple[float, ...]
    device: DeviceRef | str | None = None
    options: tuple[str, ...] = ()
    parameters: dict[str, int] = {}


class GetRuntimes(Request, frozen=True):
    """The best `count` for each shapes. With `prune`, the others are deleted."""

    routine: str
    shapes: Shapes | None = None
    device: DeviceRef | str | None = None
    count: int | None = None
    prune: bool = False


class Hold(Request, frozen=True):
    """Keep prewarming out of the workers for this long, and answer when they are quiet.

    0 lets go, and answers with the number of builds that ran all the same.
    """

    seconds: float


class Pin(Request, frozen=True):
    build: Build
    launches: tuple[Launch, ...]


class GetPins(Request, frozen=True):
    routine: str | None = None
    shapes: Shapes | None = None
    device: DeviceRef | str | None = None
    remove: bool = False


class Export(Request, frozen=True):
    query: Query


class Import(Request, frozen=True):
    path: bytes


class ShareTuning(Request, frozen=True):
    """Publish tuning results to the shared tier, or pull them."""

    pull: bool = False


class Why(Request, frozen=True):
    limit: int = 10


class Files(Message, frozen=True):
    """Answers NeedFiles, in its order.

    None stands for a file that is absent, and True for one that still has the stamp that was named.
    """

    serial: int
    files: tuple[File | bool | None, ...]
    stamped: bool = False  # The client knows of stamps and folders.


class Cancel(Message, frozen=True):
    pass


# From daemon to client, while a request is open.


class Heartbeat(Message, frozen=True):
    pass


class NeedFiles(Message, frozen=True):
    serial: int
    paths: tuple[bytes, ...]
    piece: tuple[int, int] | None = None  # only this offset and length of each
    # With these, folders are reported too. Each is that of the daemon's copy, or empty.
    stamps: tuple[bytes, ...] | None = None
    probes: bytes = b""  # For a command: the one file has the answers to these as its content.


class Data(Message, frozen=True):
    offset: int
    content: bytes


class Progress(Message, frozen=True):
    done: int
    total: int
    outcome: Outcome | None = None


# From daemon to client, closing a request.


class Reply(Message, frozen=True):
    pass


class Welcome(Reply, frozen=True):
    version: int
    product: str
    pid: int
    variables: dict[str, tuple[bytes, ...]]  # per back end, how the names to send begin
    # The fields of a Build that c9878f4 would ignore, and so build something else.
    understands: tuple[str, ...] = ()


class Built(Reply, frozen=True):
    digest: str
    origin: str
    binary: bytes
    log: bytes = b""
    kernels: tuple[KernelInfo, ...] = ()
    device: str = ""
    seconds: float = 0.0
    flags: tuple[bytes, ...] = ()  # the options to load the binary with
    parameters: dict[str, int] = {}
    # Nothing outside the request can change the answer.
    self_contained: bool = msgspec.field(default=False, name="closed")
    launches: tuple[Launch, ...] = ()  # of a pin
    lowered: dict[str, str] = {}
    backend: str = "opencl"
    driver_cache: tuple[str, ...] = ()  # where the caller's is: VARIABLE=ending, the first set
    driver_files: tuple[str, ...] = ()  # paths in it that can be had
    launch_folder: str = ""  # in it, where the driver keeps the code for each launch shape
    link_options: bytes = b""  # what the driver calls the options of a link; some forget them
    outputs: dict[str, int] = {}  # of a verbatim build: the parts of `binary`, with their sizes
    failed_outputs: dict[str, int] = {}  # in their place, if it failed for a missing header
    large: int = 0  # the size of a value that must be read through `Open`
    # Of a command: each output's path, 1 if it is executable, and its content. That of the first is
    # the binary. `printed` is its standard output, and `log` its standard error.
    written: tuple[tuple[bytes, int, bytes], ...] = ()
    printed: bytes = b""


class Opened(Reply, frozen=True):
    offset: int
    size: int


class Digests(Reply, frozen=True):
    digests: tuple[bytes, ...]  # empty for a file that cannot be read


class Granted(Reply, frozen=True):
    lease: int
    observer: bytes = b""  # the library to run a command under
    title: bytes = b""  # of that command


class DriverFiles(Reply, frozen=True):
    contents: tuple[bytes, ...]  # empty for one that cannot be had now


class Prewarmed(Reply, frozen=True):
    outcomes: tuple[Outcome, ...]


class Listing(Reply, frozen=True):
    entries: tuple[CacheEntry, ...]


class Stats(Reply, frozen=True):
    values: dict[str, Any]


class Settings(Reply, frozen=True):
    rows: tuple[Setting, ...]
    config: bytes = b""  # the file that the daemon has read
    read_only: tuple[bytes, ...] = ()
    log: bytes = b""  # a file, or "journal" or "user-journal"; empty if it cannot be read back


class Devices(Reply, frozen=True):
    devices: tuple[Device, ...]
    architectures: tuple[Device, ...] = ()  # only from a worker
    problems: dict[str, str] = {}  # by back end, why its devices cannot be listed


class Parameters(Reply, frozen=True):
    tuning: Tuning


class TuningEntries(Reply, frozen=True):
    entries: tuple[TuningEntry, ...]


class Runtimes(Reply, frozen=True):
    measurements: tuple[Measurement, ...]
    pruned: int = 0


class Pins(Reply, frozen=True):
    pins: tuple[PinEntry, ...]


class Bundled(Reply, frozen=True):
    summary: BundleSummary


class Misses(Reply, frozen=True):
    misses: tuple[Miss, ...]


class Notices(Reply, frozen=True):
    problem: str = ""  # why the shared tier does not work
    warnings: tuple[str, ...] = ()  # for the user


class Done(Reply, frozen=True):
    count: int = 0


class Failure(Reply, frozen=True):
    code: str
    message: str
    reason: str = ""
    log: str = ""

    @classmethod
    def of(cls, error: CompiledError) -> "Failure":
        return cls(error.code, encodable(error.message), error.reason, encodable(error.log))

    def error(self) -> CompiledError:
        return error_class(self.code)(self.message, log=self.log, reason=self.reason)


TO_DAEMON: tuple[type[Message], ...] = (Hello, Files, Cancel, *Request.__subclasses__())
TO_CLIENT: tuple[type[Message], ...] = (
    Heartbeat,
    NeedFiles,
    Data,
    Progress,
    *Reply.__subclasses__(),
)
