"""Gets live programs: from a context's cache, from the daemon's binaries, or by building them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Protocol

import pyopencl as cl

from compiled.client import calls
from compiled.client.base import BaseClient
from compiled.client.calls import Ask, Steps
from compiled.client.calls.artifacts import check_fallback, checked_source, send_builds
from compiled.compilers.opencl import options
from compiled.compilers.options import extend
from compiled.errors import CompileError, RequestError
from compiled.opencl import errors
from compiled.opencl import program as programs
from compiled.opencl.driver_files import fill_driver_cache
from compiled.opencl.inputs import Arguments, Inputs
from compiled.opencl.program import BuiltProgram
from compiled.protocol import messages as m

_OUT_OF_MEMORY = (
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
)


class Holder(Protocol):
    """Holds the live programs of one context."""

    context: cl.Context
    name: str

    def lookup(self, key: object) -> cl.Program | None: ...
    def keep(self, key: object, program: BuiltProgram) -> BuiltProgram: ...


def obtain(
    client: BaseClient, cache: Holder, arguments: Mapping[object, Arguments]
) -> Steps[dict[object, BuiltProgram]]:
    """For each key, the program that `cache` holds if it is still right, and else a new one."""

    environment = calls.environment("opencl")
    implied = programs.implied_options(cache.context)
    result: dict[object, BuiltProgram] = {}
    pending: list[tuple[object, BuiltProgram | None, Inputs, list[m.Build]]] = []
    for key, each in arguments.items():
        inputs = Inputs(each, implied, environment)
        held = cache.lookup(key)
        if not isinstance(held, programs.BuiltProgram) or held.inputs != inputs:
            held = None
        if held and held.self_contained:
            result[key] = held
        else:
            pending.append((key, held, inputs, _requests(cache, inputs, held)))
    if not pending:
        return result

    replies = iter((yield from send_builds([r for *_, requests in pending for r in requests])))
    for key, held, inputs, requests in pending:
        answers = [next(replies) for _ in requests]
        try:
            program = yield from _program(client, cache, inputs, requests[0], answers, held)
        except CompileError as error:
            raise errors.for_pyopencl(error) from None
        result[key] = cache.keep(key, program)
    return result


def _devices(cache: Holder, arguments: Arguments) -> tuple[cl.Device, ...]:
    devices = tuple(cache.context.devices)
    if arguments.devices is not None and not (
        arguments.devices and set(arguments.devices) <= set(devices)
    ):
        raise RequestError("`devices` must be one or more of the context's devices")
    return arguments.devices or devices


def _requests(cache: Holder, inputs: Inputs, held: BuiltProgram | None) -> list[m.Build]:
    arguments, implied, environment = inputs
    source = None if arguments.source is None else checked_source(arguments.source)
    devices = _devices(cache, arguments)
    # Binaries are loaded all at once, so with several devices each is sent.
    have = held.digests[0] if held and held.digests and len(devices) == 1 else ""
    if arguments.shapes:  # a pin can change its launches and keep its binary
        have = ""
    return [
        m.Build(
            source=source,
            options=extend(options.separated(arguments.options), implied),
            device=calls.device_choice(device),
            headers=dict(arguments.headers),
            context=cache.name,
            routine=arguments.routine,
            precision=arguments.precision,
            parameters=dict(arguments.parameters),
            have=have,
            shapes=arguments.shapes,
            best=arguments.best,
            variant=arguments.variant,
            environment=environment,
        )
        for device in devices
    ]


def _program(
    client: BaseClient,
    cache: Holder,
    inputs: Inputs,
    request: m.Build,
    replies: list[m.Reply],
    held: BuiltProgram | None,
) -> Steps[BuiltProgram]:

    devices = _devices(cache, inputs.arguments)
    failures = [reply for reply in replies if isinstance(reply, m.Failure)]
    for failure in failures:
        check_fallback(client, failure)
    if failures:
        reason = failures[0].reason
    else:
        built = [calls.expect(reply, m.Built) for reply in replies]
        if held and held.answers(built):
            return held
        yield from fill_driver_cache(client, built)
        load = functools.partial(programs.load, cache.context, devices, inputs, built)
        try:
            return (yield from calls.work(load))
        except cl.Error as error:
            # A lack of memory says nothing of the binary, which other processes may load well.
            reason = "out-of-memory" if error.code in _OUT_OF_MEMORY else "refused"
        reports = [m.Report(reason, each.digest if reason == "refused" else "") for each in built]
        yield Ask(reports, may_start=False)
    from compiled.client import local

    request = yield from calls.work(
        functools.partial(local.resolve, request, client.endpoint.config)
    )
    build = functools.partial(programs.build, cache.context, devices, inputs, request, reason)
    return (yield from calls.work(build))
