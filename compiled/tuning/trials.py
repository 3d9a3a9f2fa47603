"""Chooses, checks and times variants of a routine on one device."""

from __future__ import annotations

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pyopencl as cl
from msgspec.structs import replace

from compiled.catalogue import PROBLEMS
from compiled.client.artifact import GivenDevice
from compiled.compilers import selectors
from compiled.compilers.opencl import identity
from compiled.config import routines
from compiled.config.routines import GivenPrecision
from compiled.errors import RequestError, unknown
from compiled.protocol import tensors
from compiled.protocol.records import Routine, Shapes

Attempt = Callable[[cl.CommandQueue, cl.Program, dict[str, int]], object]
_SAMPLE_SECONDS = 0.005  # a sample repeats the launch until it takes about this long


@dataclass(eq=False)
class Trial:
    parameters: dict[str, int]
    problem: str = ""  # why it was rejected
    run: Callable[[], object] = lambda: None
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def _device(wanted: GivenDevice) -> cl.Device:
    if isinstance(wanted, cl.Device):
        return wanted
    found = {replace(d, id=f"opencl:{n}"): h for n, (d, h) in enumerate(identity.devices())}
    return found[selectors.select(list(found), None if wanted is None else str(wanted))[0]]


class Bench:
    """`attempt` is the caller's own way to try a variant. Without it, the catalogue's is taken."""

    def __init__(
        self,
        routine: Routine,
        precision: GivenPrecision,
        where: GivenDevice | cl.CommandQueue,
        size: Sequence[int] | None,
        attempt: Attempt | None,
    ) -> None:
        self.routine = routine
        self.precision = routines.choose_precision(routine, precision)
        self.queue = (
            where
            if isinstance(where, cl.CommandQueue)
            else cl.CommandQueue(cl.Context([_device(where)]))
        )
        self.device = self.queue.device
        self.shapes = Shapes(())
        self._fits: Callable[[dict[str, int]], bool] = lambda _: True
        self._attempt = attempt or self._from_catalogue(size)
        self.tried: list[Trial] = []
        search, default = self.routine.search, self.routine.parameters
        if not search:
            raise RequestError(f"routine {routine.name!r} has no `search` table to tune by")
        every = (dict(zip(search, v, strict=True)) for v in itertools.product(*search.values()))
        self._space = [default | each for each in every if self._fits(default | each)]
        random.Random(0).shuffle(self._space)

    def _from_catalogue(self, size: Sequence[int] | None) -> Attempt:
        if (name := self.routine.name) not in PROBLEMS:
            text = unknown("catalogue routine", name, PROBLEMS)
            raise RequestError(f"{text}; give `Client.tune` an `attempt` for any other")
        try:
            problem = PROBLEMS[name](self.queue, self.precision, tuple(size) if size else None)
        except (ValueError, MemoryError, cl.Error) as error:
            raise RequestError(f"cannot set up {name}: {error}") from None
        self.shapes, self._fits = tensors.shapes(problem.inputs, problem.outputs), problem.fits
        return lambda _, program, values: (
            problem.check(program, values) and problem.bind(program, values)
        )

    def first_batch(self, count: int) -> list[dict[str, int]]:
        default = self.routine.parameters
        return [default, *(each for each in self._space if each != default)][:count]

    def next_batch(self) -> list[dict[str, int]]:
        """The untried variants that are nearest to the best so far."""
        tried = [each.parameters for each in self.tried]
        left = [each for each in self._space if each not in tried]
        if timed := [each for each in self.tried if each.samples]:
            best, search = min(timed, key=lambda each: each.median).parameters, self.routine.search

            def place(name: str, value: int) -> int:
                return sum(other < value for other in search[name])

            left.sort(key=lambda p: sum(abs(place(n, p[n]) - place(n, best[n])) for n in search))
        return left[:6]

    def reject(self, parameters: dict[str, int], problem: str) -> Trial:
        self.tried.append(Trial(parameters, problem))
        return self.tried[-1]

    def check(self, program: cl.Program, parameters: dict[str, int]) -> Trial:
        try:
            whole = functools.partial(self._attempt, self.queue, program, parameters)
            if not (launch := whole()):
                return self.reject(parameters, "its result is wrong")
        except cl.Error as error:
            return self.reject(parameters, f"it does not launch: {error}")
        self.tried.append(Trial(parameters, run=launch if callable(launch) else whole))
        return self.tried[-1]

    def time(self, trials: Sequence[Trial], rounds: int) -> None:
        """In turns, so that a slow moment of the machine hits all alike."""
        repeats = {each: int(_SAMPLE_SECONDS / self._sample(each, 1)) + 1 for each in trials}
        for trial in trials:
            trial.samples.clear()
        for _, trial in itertools.product(range(rounds), trials):
            trial.samples.append(self._sample(trial, repeats[trial]))

    def _sample(self, trial: Trial, repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            trial.run()
        self.queue.finish()
        return (time.perf_counter() - started) / repeats
