"""A recipe: what was built once, in enough detail to build it again and to explain a miss."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from compiled.compilers.interface import Environment
from compiled.compilers.job import Job
from compiled.protocol.records import Record


class RecipeDetails(Record, frozen=True):
    backend: str
    platform: str
    device: str
    architecture: str
    driver: str
    driver_version: str
    environment: Environment
    steering: Environment
    routine: str
    precision: str
    name: bytes
    kernels: tuple[str, ...]
    parameters: dict[str, int]
    renames: dict[bytes, bytes]
    launches: tuple[str, ...] = ()  # the launch code that callers needed, by path in its folder

    @property
    def title(self) -> str:
        return self.routine or self.name.decode(errors="replace") or ", ".join(self.kernels[:3])


class Recipe(NamedTuple):
    """One row of the recipes database, whose schema explains the fields."""

    uid: int
    digest: str
    content: str
    details: RecipeDetails
    uses: int
    used: float
    created: float
    missed: float
    reason: str
    replaced: int
    source: str
    family: str
    seconds: float

    @classmethod
    def new(cls, uid: int, digest: str, content: str, details: RecipeDetails, job: Job) -> Recipe:
        source = hashlib.sha256(job.source).hexdigest()
        family = details.routine or " ".join(details.kernels)
        return cls(uid, digest, content, details, 0, 0.0, 0.0, 0.0, "", 0, source, family, 0.0)
