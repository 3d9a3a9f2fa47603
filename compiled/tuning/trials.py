"""Chooses, checks and times variants of a catalogue routine on one device."""

from __future__ import annotations

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pyopencl as cl
from msgspec.structs import replace

from compiled import config
from compiled.catalogue import PROBLEMS
from compiled.client.artifact import GivenDevice
from compiled.compilers import selectors
from compiled.compilers.opencl import identity
from compiled.config import routines
from compiled.errors import RequestError, unknown
from compiled.protocol import tensors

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
    def __init__(
        self, name: str, precision: str, device: GivenDevice, size: Sequence[int] | None
    ) -> None:
        if name not in PROBLEMS:
            raise RequestError(unknown("catalogue routine", name, PROBLEMS))
        self.routine = {r.name: r for r in (*config.catalogue(), *config.load().routines)}[name]
        self.precision = routines.choose_precision(self.routine, precision)
        self.device = _device(device)
        self.queue = cl.CommandQueue(cl.Context([self.device]))
        try:
            self._problem = PROBLEMS[name](
                self.queue, self.precision, tuple(size) if size else None
            )
        except (ValueError, MemoryError, cl.Error) as error:
            raise RequestError(f"cannot set up {name}: {error}") from None
        self.shapes = tensors.shapes(self._problem.inputs, self._problem.outputs)
        self.tried: list[Trial] = []
        search, default = self.routine.search, self.routine.parameters
        every = (dict(zip(search, v, strict=True)) for v in itertools.product(*search.values()))
        self._space = [default | each for each in every if self._problem.fits(default | each)]
        random.Random(0).shuffle(self._space)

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
            if not self._problem.check(program, parameters):
                return self.reject(parameters, "its result is wrong")
        except cl.Error as error:
            return self.reject(parameters, f"it does not launch: {error}")
        self.tried.append(Trial(parameters, run=self._problem.bind(program, parameters)))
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
