"""A request, resolved to all that a worker needs and to the digest of its binary."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from compiled import backend as backends
from compiled.routines import Part
from compiled_daemon.caches.entry import Label
from compiled_daemon.keys.view import Target, digest_of
from compiled_daemon.worker.jobs import Job


def binary_digest(target: Target, content: str) -> str:
    return _digest(target.compiler, content)


@functools.lru_cache(maxsize=1024)
def _digest(compiler: str, content: str) -> str:
    return hashlib.sha256(f"{compiler} {content}".encode()).hexdigest()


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
            name = backends.get(target.device.backend).source_name(target.device)
            log = re.sub(re.escape(name) + rb"(?:([:(])(\d{1,9}))?", self._locate, log)
        return log

    def _locate(self, match: re.Match[bytes]) -> bytes:
        if not match[2]:
            return self.parts[-1].name
        line = int(match[2])
        part = next((p for p in reversed(self.parts) if p.first_line <= line), self.parts[0])
        return b"%s%s%d" % (part.name, match[1], line - part.first_line + 1)


class Order(NamedTuple):
    digest: str
    content: str  # the job's digest
    job: Job
    target: Target
    label: Label
    pid: int = 0
    export: bool = False
    parameters: Mapping[str, int] = {}
    naming: Naming = Naming()

    @classmethod
    def of(cls, job: Job, target: Target, label: Label, pid: int = 0) -> Order:
        content = digest_of(job)
        return cls(binary_digest(target, content), content, job, target, label, pid)

    @property
    def title(self) -> str:
        return f"{self.label.routine} {self.label.precision}".strip() or self.digest[:12]
