"""Calls on the tuning database. A change is on disk when its call returns."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from compiled.client import calls
from compiled.client.artifact import GivenDevice, Spec
from compiled.client.base import BaseClient
from compiled.client.calls import Steps
from compiled.client.calls.artifacts import build_request
from compiled.client.sources import Headers
from compiled.compilers.options import GivenOptions, split
from compiled.config.routines import GivenPrecision, optional_precision
from compiled.errors import RequestError
from compiled.protocol import messages as m
from compiled.protocol.records import (
    BundleSummary,
    Launch,
    Measurement,
    PinEntry,
    Shapes,
    Tuning,
    TuningEntry,
)

R = TypeVar("R", bound=m.Reply)


def _ask(request: m.Request, device: GivenDevice, kind: type[R]) -> Steps[R]:
    where: dict[str, Any] = {
        "device": calls.device_choice(device),
        "environment": calls.environment(),
    }
    return (yield from calls.ask(msgspec.structs.replace(request, **where), kind))


def _integers(parameters: Mapping[str, int] | None) -> dict[str, int]:
    """Checks that each value is an integer, of Python or of NumPy."""
    result = {}
    for name, value in (parameters or {}).items():
        if not hasattr(value, "__index__") or abs(value) >= 1 << 63:
            raise RequestError(f"the parameter {name} must be a 64-bit integer, not {value!r}")
        result[name] = int(operator.index(value))
    return result


def get_parameters(
    client: BaseClient, kernel: str, precision: GivenPrecision = "", device: GivenDevice = None
) -> Steps[Tuning]:
    """The parameters in force, and the entry that won. The precision is single by default."""
    return (
        yield from _ask(
            m.GetParameters(kernel, optional_precision(precision)), device, m.Parameters
        )
    ).tuning


def override_parameters(
    client: BaseClient,
    kernel: str,
    parameters: Mapping[str, int],
    precision: GivenPrecision = "",
    device: GivenDevice = None,
) -> Steps[Tuning]:
    """Set every parameter of a kernel, for one device and not its twins, from the next build on."""
    request = m.SetParameters(kernel, _integers(parameters), optional_precision(precision))
    return (yield from _ask(request, device, m.Parameters)).tuning


def reset_parameters(
    client: BaseClient,
    kernel: str,
    precision: GivenPrecision = "",
    device: GivenDevice = None,
    *,
    results: bool = False,
) -> Steps[int]:
    """Remove a device's overrides, in all precisions by default, and return their number.

    With `results`, what was tuned or imported for it goes too.
    """
    request = m.ResetParameters(kernel, optional_precision(precision), results=results)
    return (yield from _ask(request, device, m.Done)).count


def list_parameters(client: BaseClient, kernel: str | None = None) -> Steps[list[TuningEntry]]:
    """List the entries of the tuning database, for one kernel or for all."""
    return list((yield from calls.ask(m.ListParameters(kernel), m.TuningEntries)).entries)


def record_runtime(
    client: BaseClient,
    routine: str,
    shapes: Shapes,
    seconds: float | Iterable[float],
    *,
    options: GivenOptions = "",
    parameters: Mapping[str, int] | None = None,
    device: GivenDevice = None,
) -> Steps[None]:
    """Add one runtime, or several, to those of these options and parameters."""
    request = m.RecordRuntime(
        routine,
        shapes,
        tuple(map(float, seconds if isinstance(seconds, Iterable) else [seconds])),
        options=tuple(each.decode(errors="replace") for each in split(options)),
        parameters=_integers(parameters),
    )
    yield from _ask(request, device, m.Done)


def top_options(
    client: BaseClient,
    routine: str,
    shapes: Shapes | None = None,
    count: int | None = None,
    *,
    device: GivenDevice = None,
) -> Steps[list[Measurement]]:
    """The `count` lowest medians for these shapes, or for each that was measured."""
    request = m.GetRuntimes(routine, shapes, count=count)
    return list((yield from _ask(request, device, m.Runtimes)).measurements)


def best_options(
    client: BaseClient, routine: str, shapes: Shapes, *, device: GivenDevice = None
) -> Steps[Measurement | None]:
    """Return the measurement with the lowest median for these shapes, if there is one."""
    return next(iter((yield from top_options(client, routine, shapes, 1, device=device))), None)


def prune_options(
    client: BaseClient,
    routine: str,
    keep: int,
    shapes: Shapes | None = None,
    *,
    device: GivenDevice = None,
) -> Steps[int]:
    """Delete all but the best `keep` for each shapes, and return how many went."""
    request = m.GetRuntimes(routine, shapes, count=keep, prune=True)
    return (yield from _ask(request, device, m.Runtimes)).pruned


def pin(
    client: BaseClient,
    routine: str,
    shapes: Shapes,
    source: str | bytes,
    launches: Iterable[Launch],
    *,
    options: GivenOptions = "",
    headers: Headers | None = None,
    backend: str = "opencl",
    device: GivenDevice = None,
    name_expressions: Sequence[str] = (),
) -> Steps[PinEntry]:
    """Serve `source`, with its headers as they are now, for this routine, shapes and device."""
    spec = Spec(
        source,
        options,
        backend,
        device,
        headers=headers,
        routine=routine,
        shapes=shapes,
        name_expressions=name_expressions,
    )
    request = m.Pin(build_request(spec, calls.environment()), tuple(launches))
    return (yield from calls.ask(request, m.Pins)).pins[0]


def pins(
    client: BaseClient,
    routine: str | None = None,
    shapes: Shapes | None = None,
    *,
    device: GivenDevice = None,
) -> Steps[list[PinEntry]]:
    """List the pins, or those that match."""
    return list((yield from _ask(m.GetPins(routine, shapes), device, m.Pins)).pins)


def unpin(
    client: BaseClient, routine: str, shapes: Shapes | None = None, *, device: GivenDevice = None
) -> Steps[int]:
    """Remove a routine's pins, or those that match, and return their number."""
    return len((yield from _ask(m.GetPins(routine, shapes, remove=True), device, m.Pins)).pins)


def publish_tuning(client: BaseClient) -> Steps[BundleSummary]:
    """Give tuned and imported parameters, and runtimes, to the shared tier."""
    return (yield from calls.ask(m.ShareTuning(), m.Bundled)).summary


def pull_tuning(client: BaseClient) -> Steps[BundleSummary]:
    """Merge in what other nodes have published."""
    return (yield from calls.ask(m.ShareTuning(pull=True), m.Bundled)).summary
