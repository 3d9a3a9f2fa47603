"""Calls that give a built pyopencl.Program."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from compiled import calls, routines
from compiled import messages as m
from compiled.artifact import Headers
from compiled.calls import Ask, Steps
from compiled.calls.artifacts import (
    Policy,
    check_fallback,
    checked_source,
    fill_driver_cache,
    header_contents,
    send_builds,
)
from compiled.errors import RequestError
from compiled.options import GivenOptions, extend, split
from compiled.records import Shapes

if TYPE_CHECKING:
    import pyopencl as cl

    from compiled.program import BuiltProgram
    from compiled.program_cache import ProgramCache


class Wanted(NamedTuple):
    """All that a caller says about a program. Without `source`, it is the routine of that name."""

    source: str | bytes | None
    options: tuple[bytes, ...]
    devices: tuple[cl.Device, ...] | None = None
    headers: tuple[tuple[bytes, bytes], ...] = ()
    routine: str = ""
    precision: str = ""
    parameters: tuple[tuple[str, int], ...] = ()
    shapes: Shapes | None = None
    best: bool = False


class Inputs(NamedTuple):
    """With what the process adds by itself."""

    wanted: Wanted
    implied: tuple[bytes, ...]
    environment: tuple[bytes, ...]


def wanted_source(
    source: str | bytes,
    options: GivenOptions,
    devices: Sequence[cl.Device] | None = None,
    headers: Headers | None = None,
    routine: str = "",
) -> Wanted:
    return Wanted(
        source if isinstance(source, str) else checked_source(source),
        split(options),
        None if devices is None else tuple(dict.fromkeys(devices)),
        tuple(header_contents(headers).items()) if headers else (),
        routine,
    )


def obtain(
    policy: Policy, cache: ProgramCache, wanted: Mapping[object, Wanted]
) -> Steps[dict[object, BuiltProgram]]:
    """For each key, the program that `cache` holds if it is still right, and else a new one."""
    from compiled import program as programs

    environment = calls.environment()
    implied = programs.implied_options(cache.context)
    result: dict[object, BuiltProgram] = {}
    pending: list[tuple[object, BuiltProgram | None, Inputs, list[m.Build]]] = []
    for key, each in wanted.items():
        inputs = Inputs(each, implied, environment)
        held = cache.lookup(key)
        if not isinstance(held, programs.BuiltProgram) or held.inputs != inputs:
            held = None
        if held and held.closed:
            result[key] = held
        else:
            pending.append((key, held, inputs, _requests(cache, inputs, held)))
    if not pending:
        return result

    replies = iter((yield from send_builds([r for *_, requests in pending for r in requests])))
    for key, held, inputs, requests in pending:
        answers = [next(replies) for _ in requests]
        program = yield from _program(policy, cache, inputs, requests[0], answers, held)
        result[key] = cache.keep(key, program)
    return result


def _devices(cache: ProgramCache, wanted: Wanted) -> tuple[cl.Device, ...]:
    devices = tuple(cache.context.devices)
    if wanted.devices is not None and not (wanted.devices and set(wanted.devices) <= set(devices)):
        raise RequestError("`devices` must be one or more of the context's devices")
    return wanted.devices or devices


def _requests(cache: ProgramCache, inputs: Inputs, held: BuiltProgram | None) -> list[m.Build]:
    wanted, implied, environment = inputs
    source = None if wanted.source is None else checked_source(wanted.source)
    devices = _devices(cache, wanted)
    # Binaries are loaded all at once, so with several devices each is sent.
    have = held.digests[0] if held and held.digests and len(devices) == 1 else ""
    if wanted.shapes:  # a pin can change its launches and keep its binary
        have = ""
    return [
        m.Build(
            source=source,
            options=extend(wanted.options, implied),
            device=calls.device_choice(device),
            headers=dict(wanted.headers),
            context=cache.name,
            routine=wanted.routine,
            precision=wanted.precision,
            parameters=dict(wanted.parameters),
            have=have,
            shapes=wanted.shapes,
            best=wanted.best,
            environment=environment,
        )
        for device in devices
    ]


def _program(
    policy: Policy,
    cache: ProgramCache,
    inputs: Inputs,
    request: m.Build,
    replies: list[m.Reply],
    held: BuiltProgram | None,
) -> Steps[BuiltProgram]:
    from compiled import program as programs

    devices = _devices(cache, inputs.wanted)
    failures = [reply for reply in replies if isinstance(reply, m.Failure)]
    for failure in failures:
        check_fallback(policy, failure)
    if failures:
        reason = failures[0].reason
    else:
        built = [calls.expect(reply, m.Built) for reply in replies]
        if held and held.answers(built):
            return held
        yield from fill_driver_cache(policy, built)
        load = functools.partial(programs.load, cache.context, devices, inputs, built)
        if program := (yield from calls.work(load)):
            return program
        reason = "refused"
        yield Ask([m.Report(reason, each.digest) for each in built], may_start=False)
    build = functools.partial(programs.build, cache.context, devices, inputs, request, reason)
    return (yield from calls.work(build))


def _obtain_in_context(
    policy: Policy, context: cl.Context, wanted: Sequence[Wanted]
) -> Steps[list[BuiltProgram]]:
    from compiled.program_cache import ProgramCache

    cache = ProgramCache.for_context(context)
    found = yield from obtain(policy, cache, {each: each for each in wanted})
    return [found[each] for each in wanted]


def get_or_build(
    policy: Policy,
    context: cl.Context,
    source: str | bytes,
    options: GivenOptions = "",
    devices: Sequence[cl.Device] | None = None,
    headers: Headers | None = None,
) -> Steps[BuiltProgram]:
    """What `pyopencl.Program(context, source).build(options, devices)` gives, compiled once."""
    wanted = wanted_source(source, options, devices, headers)
    return (yield from _obtain_in_context(policy, context, [wanted]))[0]


def get_or_build_many(
    policy: Policy,
    context: cl.Context,
    programs: Iterable[str | bytes | tuple[str | bytes, GivenOptions]],
) -> Steps[list[BuiltProgram]]:
    """`get_or_build` for each source or (source, options), compiled in parallel."""
    pairs = (each if isinstance(each, tuple) else (each, "") for each in programs)
    wanted = [wanted_source(*pair) for pair in pairs]
    return (yield from _obtain_in_context(policy, context, wanted))


def get_routine(
    policy: Policy,
    context: cl.Context,
    routine: str,
    precision: str = "",
    *,
    options: GivenOptions = "",
    parameters: Mapping[str, int] | None = None,
    devices: Sequence[cl.Device] | None = None,
    shapes: Shapes | None = None,
    best: bool = False,
) -> Steps[BuiltProgram]:
    """The program of a routine from the daemon's config or the catalogue.

    A pin for `shapes` is served instead. `best` takes the fastest options measured for them.
    """
    wanted = Wanted(
        None,
        split(options),
        None if devices is None else tuple(dict.fromkeys(devices)),
        routine=routine,
        precision=precision and routines.precision_name(precision),
        parameters=tuple(sorted((parameters or {}).items())),
        shapes=shapes,
        best=best,
    )
    return (yield from _obtain_in_context(policy, context, [wanted]))[0]
