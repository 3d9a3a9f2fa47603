"""What a caller asks to have built, and what comes back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from compiled.client.sources import Headers
from compiled.compilers.options import GivenOptions
from compiled.protocol import messages as m
from compiled.protocol.records import KernelInfo, Launch, Shapes

if TYPE_CHECKING:
    import pyopencl as cl

GivenDevice: TypeAlias = "str | int | cl.Device | None"


@dataclass(frozen=True)
class Spec:
    """One program in a batch. The fields are the arguments of `Client.compile`."""

    source: str | bytes
    options: GivenOptions = ""
    backend: str = "opencl"
    device: GivenDevice = None
    arch: str | None = None
    headers: Headers | None = None
    name: str = ""
    context: str = ""
    routine: str = ""
    precision: str = ""
    export: bool = True
    shapes: Shapes | None = None
    best: bool = False
    name_expressions: Sequence[str] = ()


@dataclass(frozen=True)
class Artifact:
    """A built program for one device."""

    binary: bytes = field(repr=False)
    log: str
    origin: str  # compiled | joined | memory | disk | remote
    digest: str = ""
    device: str = ""
    kernels: tuple[KernelInfo, ...] = ()
    seconds: float = 0.0  # what the compile took, whenever it ran
    parameters: Mapping[str, int] = field(default_factory=dict)
    passed_through: str = ""  # why this process had to compile it; empty if the daemon served it
    launches: tuple[Launch, ...] = ()  # if a pin was served
    lowered_names: Mapping[str, str] = field(default_factory=dict)  # by name expression
    backend: str = "opencl"

    @classmethod
    def of(cls, built: m.Built, passed_through: str = "") -> Artifact:
        """Make one from the daemon's reply."""
        return cls(
            built.binary,
            built.log.decode(errors="replace"),
            built.origin,
            built.digest,
            built.device,
            built.kernels,
            built.seconds,
            built.parameters,
            passed_through,
            built.launches,
            built.lowered,
            built.backend,
        )
