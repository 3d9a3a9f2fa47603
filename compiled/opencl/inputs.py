"""All that decides which live program a caller gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from compiled.client.sources import Headers, checked_source, header_contents
from compiled.compilers.options import GivenOptions, split

if TYPE_CHECKING:
    import pyopencl as cl

    from compiled.protocol.records import Shapes


class Arguments(NamedTuple):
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
    variant: str | int | None = None


class Inputs(NamedTuple):
    """A caller's arguments, with the options and variables that the process adds to them."""

    arguments: Arguments
    implied: tuple[bytes, ...]
    environment: tuple[bytes, ...]


def source_arguments(
    source: str | bytes,
    options: GivenOptions,
    devices: Sequence[cl.Device] | None = None,
    headers: Headers | None = None,
    routine: str = "",
) -> Arguments:
    return Arguments(
        source if isinstance(source, str) else checked_source(source),
        split(options),
        None if devices is None else tuple(dict.fromkeys(devices)),
        tuple(header_contents(headers).items()) if headers else (),
        routine,
    )
