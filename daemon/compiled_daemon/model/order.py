"""A request, resolved to all that a worker needs and to the digest of its binary."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiled.compilers.job import Job
from compiled.config.routines import Part
from compiled.protocol.records import File, Launch
from compiled_daemon.base.blocking import by_size
from compiled_daemon.model.answers import Answers, Reader
from compiled_daemon.model.entry import Label
from compiled_daemon.model.keys import binary_digest, job_digest
from compiled_daemon.model.target import Target


class Priority(enum.IntEnum):
    WAITING = 0  # an application is blocked on it
    PREWARM = 1
    BACKGROUND = 2  # nobody waits


class Naming(NamedTuple):
    """What one caller calls the files of a job."""

    parts: tuple[Part, ...] = ()
    renames: Mapping[bytes, bytes] = {}

    def render(self, log: bytes, target: Target) -> bytes:
        """Stored logs serve all callers, so each gets its own names put in."""
        if log and self.renames:
            pattern = b"|".join(map(re.escape, self.renames))
            log = re.sub(pattern, lambda match: self.renames[match[0]], log)
        if log and self.parts:
            name = target.backend.source_name(target.device)
            log = re.sub(re.escape(name) + rb"(?:([:(])(\d{1,9}))?", self._locate, log)
        return log

    def _locate(self, match: re.Match[bytes]) -> bytes:
        if not match[2]:
            return self.parts[-1].name
        line = int(match[2])
        part = next((p for p in reversed(self.parts) if p.first_line <= line), self.parts[0])
        return b"%s%s%d" % (part.name, match[1], line - part.first_line + 1)


async def _unrecorded(paths: Sequence[bytes]) -> list[File]:
    return [File(error="this compiler looks for it, and it was not recorded")] * len(paths)


class Order(NamedTuple):
    """A job, with what it is for and who asks.

    An order for an observed job is *open* until a manifest is found or made for it. Until then it
    has `answers`, and its digests leave out the headers.
    """

    digest: str  # of the binary
    job_digest: str
    job: Job
    target: Target
    label: Label
    pid: int = 0
    export: bool = False
    parameters: Mapping[str, int] = {}
    naming: Naming = Naming()
    self_contained: bool = False  # Nothing outside the request can change it.
    launches: tuple[Launch, ...] = ()  # These are set if a pin is served.
    answers: Answers | None = None
    released: Order | None = None  # the same build under a key of the first release

    @classmethod
    async def of(
        cls, job: Job, target: Target, label: Label, pid: int = 0, reader: Reader | None = None
    ) -> Order:
        """Orders a stored job. `reader` answers for the headers that an observed one lacks."""
        content = await by_size(job.size, lambda: job_digest(job))
        order = cls(binary_digest(target.compiler, content), content, job, target, label, pid)
        if job.observed:
            return order._replace(answers=Answers(reader or _unrecorded, job.observed.answers))
        return order

    @property
    def title(self) -> str:
        return f"{self.label.routine} {self.label.precision}".strip() or self.digest[:12]
