"""What the daemon and its workers say to each other."""

from __future__ import annotations

from typing import Literal

import msgspec

from compiled.compilers.interface import Product
from compiled.compilers.job import Job
from compiled.protocol import messages as m
from compiled.protocol.records import Device


class Ping(m.Message, frozen=True):
    """Answered by Done, once the worker has started."""


class Probe(m.Message, frozen=True):
    warm_up: bool = False  # after the answer, get ready for builds


class Compile(m.Message, frozen=True):
    job: Job
    device: Device
    export: bool = False
    may_load: bool = True


class Compiled(m.Message, frozen=True):
    product: Product
    seconds: float
    looked: tuple[bytes, ...] = ()  # the paths that an observed compiler looked up


class Question(m.Message, frozen=True):
    """During an observed build, the worker asks for one of the caller's paths."""

    path: bytes
    have: int  # how many findings it has been sent in this build


class Finding(msgspec.Struct, frozen=True, array_like=True):
    path: bytes
    kind: Literal["absent", "folder", "file", "unreadable"]
    digest: bytes = b""
    identity: tuple[int, int] = (0, 0)  # the device and the inode


class Answer(m.Message, frozen=True):
    """All that the daemon has learned since its last answer, and the content that was asked for."""

    findings: tuple[Finding, ...]
    content: bytes
    refusal: m.Failure | None = None  # why this build must end, which leaves the worker in order


class MakeLaunchCode(m.Message, frozen=True):
    device: Device
    binary: bytes
    flags: tuple[bytes, ...]
    path: str


class CompareBinaries(m.Message, frozen=True):
    """Answered by Done, with a count of 1 if they are alike."""

    device: Device
    binaries: tuple[bytes, ...]
    flags: tuple[bytes, ...]
    files: dict[str, bytes]


class LearnClblast(m.Message, frozen=True):
    device: Device
    options: bytes | None


class ClblastPrograms(m.Message, frozen=True):
    programs: tuple[tuple[str, str, bytes, bytes], ...]  # routine, precision, source, options


TO_WORKER = (Ping, Probe, Compile, MakeLaunchCode, CompareBinaries, LearnClblast, Answer)
FROM_WORKER = (m.Devices, Compiled, ClblastPrograms, m.DriverFiles, m.Done, m.Failure, Question)
