"""The entries of a list of programs to prewarm."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from compiled.base.text import encodable
from compiled.protocol.records import Device, Outcome
from compiled_daemon.model.order import Order


class PrewarmItem(NamedTuple):
    """One program to prewarm. Without `plan`, its outcome is settled."""

    outcome: Outcome
    plan: Callable[[], Awaitable[Order]] | None = None
    rank: float | None = None  # the highest goes first; by default the longest build
    # Of a routine: its kernels get launch code for these sizes, or else for those they require.
    local_sizes: Mapping[str, Sequence[Sequence[int | str]]] | None = None


def title(device: Device) -> str:
    return device.id if device.index < 0 else f"{device.id} {device.name}"


def settled(outcome: Outcome, status: str, detail: str = "", seconds: float = 0.0) -> Outcome:
    detail = encodable(detail)
    return msgspec.structs.replace(outcome, status=status, detail=detail, seconds=seconds)
