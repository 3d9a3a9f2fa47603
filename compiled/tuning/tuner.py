"""Tunes a routine: the daemon builds, and this process checks and times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from compiled.client import calls
from compiled.client.artifact import GivenDevice
from compiled.client.base import BaseClient
from compiled.client.calls import Steps, database
from compiled.client.transport.session import OnProgress
from compiled.config import routines
from compiled.config.routines import GivenPrecision
from compiled.errors import CompileError, RequestError
from compiled.opencl import calls as programs
from compiled.protocol import messages as m
from compiled.protocol.records import Outcome, Shapes

if TYPE_CHECKING:
    import pyopencl as cl

    from compiled.tuning.trials import Attempt, Bench, Trial

_HOLD_SECONDS = 60
_FINALISTS = 3


class TuneResult(NamedTuple):
    routine: str
    precision: str
    device: str
    shapes: Shapes
    parameters: dict[str, int]
    seconds: float
    default_parameters: dict[str, int]
    default_seconds: float
    tried: int
    rejected: list[tuple[dict[str, int], str]]
    overridden: bool  # an override still wins over the result


def tune(
    client: BaseClient,
    routine: str,
    precision: GivenPrecision = "",
    device: GivenDevice | cl.CommandQueue = None,
    *,
    size: Sequence[int] | None = None,
    trials: int = 40,
    on_progress: OnProgress | None = None,
    attempt: Attempt | None = None,
    shapes: Shapes | None = None,
    variant: str | int | None = None,
) -> Steps[TuneResult]:
    """Try up to `trials` sets of parameters, and store the fastest that gives right results.

    Half are drawn at random, and the rest are neighbours of the best so far.

    For a routine of your own, `attempt(queue, program, parameters)` launches a candidate and checks
    it. It returns a false value if the result is wrong. Otherwise it returns a function that only
    launches, which is timed, or True to be timed itself. `device` may then be your own queue, and
    `shapes` says what the timings are recorded under. The winner holds for all of the routine's
    variants, and `variant` is the one that is built to find it.
    """
    from compiled.client.local import find_routine
    from compiled.tuning.trials import Bench

    variant = routines.checked_variant(variant)
    found = find_routine(routine, client.endpoint.config)
    bench = yield from calls.work(functools.partial(Bench, found, precision, device, size, attempt))
    shapes = shapes or bench.shapes
    default, tried = bench.routine.parameters, bench.tried
    batch = bench.first_batch(max(1, trials // 2))
    while batch := batch[: max(trials, 1) - len(tried)]:
        yield calls.Ask([_request(bench, each, variant) for each in batch])  # all build at once
        checked = []
        for parameters in batch:
            checked.append((yield from _checked(client, bench, parameters, variant)))
            if on_progress:
                outcome = Outcome(routine, bench.precision, "", "", "")
                on_progress(m.Progress(len(tried), trials, outcome))
        yield from _timed(bench, [each for each in checked if not each.problem], rounds=3)
        batch = bench.next_batch()

    right = sorted((each for each in tried if not each.problem), key=lambda each: each.median)
    if not right:
        raise RequestError(f"no variant of {routine} gave a right result: {tried[0].problem}")
    # The best of many noisy timings is partly luck, so the leaders run again, beside the default.
    baseline = tried[0] if tried[0].parameters == default and not tried[0].problem else right[0]
    finalists = list(dict.fromkeys([*right[:_FINALISTS], baseline]))
    yield from _timed(bench, finalists, rounds=9)
    winner = min(finalists, key=lambda each: each.median)

    for each in right:
        yield from database.record_runtime(
            client,
            routine,
            shapes,
            each.samples,
            parameters=each.parameters,
            device=bench.device,
        )
    request = m.SetParameters(
        routine,
        winner.parameters,
        bench.precision,
        calls.device_choice(bench.device),
        tuned=True,
        environment=calls.environment("opencl"),
    )
    in_force = (yield from calls.ask(request, m.Parameters)).tuning
    return TuneResult(
        routine=routine,
        precision=bench.precision,
        device=bench.device.name,
        shapes=shapes,
        parameters=winner.parameters,
        seconds=winner.median,
        default_parameters=baseline.parameters,
        default_seconds=baseline.median,
        tried=len(tried),
        rejected=[(each.parameters, each.problem) for each in tried if each.problem],
        overridden=in_force.source == "override",
    )


def _request(bench: Bench, parameters: dict[str, int], variant: str | int | None) -> m.Build:
    return m.Build(
        device=calls.device_choice(bench.device),
        routine=bench.routine.name,
        precision=bench.precision,
        parameters=parameters,
        variant=variant,
        environment=calls.environment("opencl"),
    )


def _checked(
    client: BaseClient, bench: Bench, parameters: dict[str, int], variant: str | int | None
) -> Steps[Trial]:
    name, context = bench.routine.name, bench.queue.context
    try:
        program = yield from programs.get_routine(
            client,
            context,
            name,
            bench.precision,
            parameters=parameters,
            devices=[bench.device],
            variant=variant,
        )
    except CompileError as error:
        return bench.reject(parameters, error.message)
    return (yield from calls.work(functools.partial(bench.check, program, parameters)))


def _timed(bench: Bench, trials: Sequence[Trial], rounds: int) -> Steps[None]:
    """With the workers quiet. A client's build is not held up, so the timing is then repeated."""
    measure: Callable[[], None] = functools.partial(bench.time, trials, rounds)
    for _ in range(5):
        yield from calls.ask(m.Hold(_HOLD_SECONDS), m.Done)
        try:
            yield from calls.work(measure)
        except Exception:
            yield calls.Ask([m.Hold(0)])
            raise
        if not (yield from calls.ask(m.Hold(0), m.Done)).count:
            break
