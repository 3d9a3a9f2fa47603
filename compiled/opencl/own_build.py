"""Builds a live program in this process, where the daemon or its binary will not do."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import pyopencl as cl

from compiled.client import calls, local
from compiled.client.base import BaseClient
from compiled.client.calls import Ask, Steps
from compiled.client.calls.artifacts import check_fallback
from compiled.client.transport.session import in_its_class
from compiled.compilers.opencl import driver, options
from compiled.compilers.opencl.backend import SPIRV
from compiled.compilers.scan import scan
from compiled.errors import CompileError
from compiled.opencl import errors
from compiled.opencl.inputs import Inputs
from compiled.opencl.program import BuiltProgram, warn_of
from compiled.opencl.served import Served
from compiled.protocol import messages as m
from compiled.protocol.frames import Fields

_OUT_OF_MEMORY = (
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
)


def reason_of(client: BaseClient, replies: Sequence[Fields]) -> str:
    """Says why these replies hold no binary, or raises that if a build here would do no better."""
    failures = [in_its_class(each) for each in replies]
    for failure in failures:
        if not isinstance(failure, m.Failure):
            calls.expect(failure, m.Built)  # This raises.
        try:
            check_fallback(client, failure)
        except CompileError as error:
            raise errors.for_pyopencl(error) from None
    return str(failures[0].reason)


def report_refusal(error: cl.Error, built: Sequence[Served]) -> Steps[str]:
    """Tells the daemon that the driver did not load its binaries, and returns the reason."""
    # A lack of memory says nothing of the binary, which other processes may load well.
    reason = "out-of-memory" if error.code in _OUT_OF_MEMORY else "refused"
    reports = [m.Report(reason, each.digest if reason == "refused" else "") for each in built]
    yield Ask(reports, may_start=False)
    return reason


def build(
    client: BaseClient,
    context: cl.Context,
    devices: Sequence[cl.Device],
    inputs: Inputs,
    sent: Fields,
    reason: str,
) -> Steps[BuiltProgram]:
    """Builds what the request `sent` asked for."""
    request = m.Build(**{name: sent[name] for name in sent.keys() - {"type", "device"}})
    try:
        resolve = functools.partial(local.resolve, request, client.endpoint.config)
        request = yield from calls.work(resolve)
        return (yield from calls.work(lambda: _build(context, devices, inputs, request, reason)))
    except CompileError as error:
        raise errors.for_pyopencl(error) from None


def _build(
    context: cl.Context, devices: Sequence[cl.Device], inputs: Inputs, request: m.Build, reason: str
) -> BuiltProgram:
    source = request.source or b"\n"
    parsed = options.parse(request.options)
    if source.startswith(SPIRV):
        inner = cl._cl._create_program_with_il(context, source)
    else:
        inner = driver.from_source(context, source)
    with local.header_folders(request.headers) as folders:
        driver.build(inner, devices, options.join(parsed.flags, folders + parsed.folders))
    program = BuiltProgram(inner, inputs, "compiled")
    self_contained = (
        inputs.arguments.source is not None
        and not parsed.unsupported
        and reason != "environment"
        and scan(b"\n".join((source, *parsed.flags))).self_contained
    )
    program.note_own_build(devices, request.parameters, reason, self_contained)
    warn_of({each: driver.read_log(inner, each).decode(errors="replace") for each in devices})
    return program
