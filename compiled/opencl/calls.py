"""Calls that give a built pyopencl.Program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from compiled.client.base import BaseClient
from compiled.client.sources import Headers
from compiled.client.steps import Steps
from compiled.compilers.options import Defines, GivenOptions, defined, split
from compiled.opencl.inputs import Arguments, source_arguments

if TYPE_CHECKING:
    import pyopencl as cl

    from compiled.config.routines import GivenPrecision
    from compiled.opencl.program import BuiltProgram
    from compiled.protocol.records import Shapes


def _obtain_in_context(
    client: BaseClient, context: cl.Context, arguments: Sequence[Arguments]
) -> Steps[list[BuiltProgram]]:
    # These load PyOpenCL, which a client that only wants binaries does without.
    from compiled.opencl.obtain import obtain
    from compiled.opencl.program_cache import ProgramCache

    cache = ProgramCache.for_context(context)
    found = yield from obtain(client, cache, {each: each for each in arguments})
    return [found[each] for each in arguments]


def get_or_build(
    client: BaseClient,
    context: cl.Context,
    source: str | bytes,
    options: GivenOptions = "",
    devices: Sequence[cl.Device] | None = None,
    headers: Headers | None = None,
    *,
    defines: Defines | None = None,
) -> Steps[BuiltProgram]:
    """What `pyopencl.Program(context, source).build(options, devices)` gives, compiled once."""
    arguments = source_arguments(source, defined(defines) + split(options), devices, headers)
    return (yield from _obtain_in_context(client, context, [arguments]))[0]


def get_or_build_many(
    client: BaseClient,
    context: cl.Context,
    programs: Iterable[str | bytes | tuple[str | bytes, GivenOptions]],
) -> Steps[list[BuiltProgram]]:
    """`get_or_build` for each source or (source, options), compiled in parallel."""
    pairs = (each if isinstance(each, tuple) else (each, "") for each in programs)
    arguments = [source_arguments(*pair) for pair in pairs]
    return (yield from _obtain_in_context(client, context, arguments))


def get_routine(
    client: BaseClient,
    context: cl.Context,
    routine: str,
    precision: GivenPrecision = "",
    *,
    options: GivenOptions = "",
    parameters: Mapping[str, int] | None = None,
    devices: Sequence[cl.Device] | None = None,
    shapes: Shapes | None = None,
    best: bool = False,
    variant: str | int | None = None,
    defines: Defines | None = None,
) -> Steps[BuiltProgram]:
    """The program of a routine from this client's config, the daemon's, or the catalogue.

    `variant` is the name or the place of one of its variants.
    A pin for `shapes` is served instead. `best` takes the fastest options measured for them.
    """
    from compiled.config import routines

    arguments = Arguments(
        None,
        defined(defines) + split(options),
        None if devices is None else tuple(dict.fromkeys(devices)),
        routine=routine,
        precision=routines.optional_precision(precision),
        parameters=tuple(sorted((parameters or {}).items())),
        shapes=shapes,
        best=best,
        variant=routines.checked_variant(variant),
    )
    return (yield from _obtain_in_context(client, context, [arguments]))[0]
