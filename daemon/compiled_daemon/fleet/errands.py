"""What a daemon, its relay and Dask's workers say to each other."""

from __future__ import annotations

from compiled import messages as m
from compiled.backend import Environment
from compiled.records import Record
from compiled_daemon.worker.jobs import Compile, Compiled


class Wanted(Record, frozen=True):
    """A compiler, exactly."""

    product: str
    backend: str
    architecture: str
    steering: Environment
    compiler: str


class Survey(m.Message, frozen=True):
    """Answered by Done, with a count of 1 if that worker has this compiler."""

    worker: str
    wanted: Wanted


class Errand(m.Message, frozen=True):
    worker: str
    wanted: Wanted
    build: Compile
    guest: int | None
    build_time: float
    build_memory: int


class Members(m.Message, frozen=True):
    """From the relay, every half second: the live workers and their threads."""

    threads: dict[str, int]


TO_RELAY = (Survey, Errand, m.Cancel)
FROM_RELAY = (Members, Compiled, m.Done, m.Failure)
