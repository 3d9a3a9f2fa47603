"""Builds every routine for every device, or any other list of programs."""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import msgspec

from compiled import backend as backends
from compiled import messages as m
from compiled import options, routines, selectors
from compiled.backend import Environment
from compiled.errors import CompiledError, UnservableError
from compiled.records import Device, Outcome, Routine
from compiled.text import encodable
from compiled_daemon.caller import DAEMON, Caller
from compiled_daemon.core import Core
from compiled_daemon.farm.queues import Priority
from compiled_daemon.handlers.build import Counted, carry_out
from compiled_daemon.handlers.planning import plan_routine
from compiled_daemon.keys.order import Order
from compiled_daemon.keys.view import View
from compiled_daemon.logs import log

_AT_ONCE = 128  # builds in the queues, which bounds memory and open files
_BYTES_PER_SECOND = 100_000  # a guess at compile time that only has to rank programs


class Item(NamedTuple):
    """One program to prewarm. Without `plan`, its outcome is settled."""

    outcome: Outcome
    plan: Callable[[], Awaitable[Order]] | None = None
    rank: float | None = None  # the highest goes first; by default the longest build


async def run_in_background(core: Core, items: Sequence[Item]) -> None:
    outcomes = await run(core, DAEMON, items, Priority.BACKGROUND)
    for each in outcomes:
        if each.status == "failed":
            log.warning("prewarming %s %s failed: %s", each.routine, each.precision, each.detail)
    statuses = sorted(each.status for each in outcomes)
    counts = (f"{len(list(group))} {status}" for status, group in itertools.groupby(statuses))
    log.info("prewarmed: %s", ", ".join(counts) or "nothing")


async def routine_items(
    core: Core, caller: Caller, reader: Caller, wanted: Sequence[Routine], environment: Environment
) -> list[Item]:
    items = []
    for routine in wanted:
        try:
            view = await core.inventory.view(backends.get(routine.backend), environment, caller)
            devices = _devices(view, routine)
            precisions = list(map(routines.precision_name, routine.precisions))
        except CompiledError as error:
            items.append(Item(Outcome(routine.name, "", "", "", "failed", detail=str(error))))
            continue
        if not devices:
            detail = f"no {' or '.join(routine.devices) or routine.backend} device is present"
            detail += "; name `architectures`, or give --arch" * view.backend.by_architecture
            items.append(Item(Outcome(routine.name, "", "", "", "skipped", detail=detail)))
        for device, precision, variant in itertools.product(
            devices, precisions or [""], routine.variants or [()]
        ):
            outcome = Outcome(routine.name, precision, options.show(variant), title(device), "")
            if precision and precision not in device.precisions:
                detail = f"{device.name} has no {precision} precision"
                items.append(Item(settled(outcome, "skipped", detail)))
                continue
            # A variant is the routine's own, so whoever reads the routine reads its folders too.
            varied = msgspec.structs.replace(routine, options=routine.options + variant)
            plan = functools.partial(_plan, core, caller, reader, varied, view, device, precision)
            items.append(Item(outcome, plan))
    return items


def title(device: Device) -> str:
    return device.id if device.index < 0 else f"{device.id} {device.name}"


def _devices(view: View, routine: Routine) -> list[Device]:
    """One config serves many machines, so a type or a pattern may match nothing. A name must."""
    if routine.architectures:
        return list(
            dict.fromkeys(
                view.pick(gpu, arch)
                for arch in routine.architectures
                for gpu in ("native" in arch and [d.id for d in view.devices]) or ["all"]
            )
        )
    if view.backend.by_architecture and not view.devices:
        return []
    selectors.select(view.devices, None)
    found: dict[Device, None] = {}
    for selector in routine.devices or ("all",):
        pick = selectors.matching if selectors.is_general(selector) else selectors.select
        found |= dict.fromkeys(pick(view.devices, selector))
    return list(found)


async def _plan(
    core: Core,
    caller: Caller,
    reader: Caller,
    routine: Routine,
    view: View,
    device: Device,
    precision: str,
) -> Order:
    return await plan_routine(core, caller, reader, routine, view.target(device), precision, (), {})


def settled(outcome: Outcome, status: str, detail: str = "", seconds: float = 0.0) -> Outcome:
    detail = encodable(detail)
    return msgspec.structs.replace(outcome, status=status, detail=detail, seconds=seconds)


async def run(
    core: Core, caller: Caller, items: Sequence[Item], priority: Priority
) -> tuple[Outcome, ...]:
    """One bad program stops no other."""
    outcomes = [item.outcome for item in items]
    done = itertools.count(1)

    async def settle(index: int, outcome: Outcome) -> None:
        outcomes[index] = outcome
        await caller.tell(m.Progress(next(done), len(items), outcome))

    await caller.tell(m.Progress(0, len(items)))
    planned: list[tuple[float, int, Order]] = []
    for index, item in enumerate(items):
        if item.plan is None:
            await settle(index, item.outcome)
            continue
        try:
            plan = await item.plan()
        except CompiledError as error:
            await settle(index, settled(item.outcome, "failed", str(error)))
        else:
            planned.append((_cost(core, plan) if item.rank is None else item.rank, index, plan))
        await asyncio.sleep(0)  # other clients' hits go between
    planned.sort(key=lambda each: -each[0])
    remaining = iter(planned)

    async def drain() -> None:
        for cost, index, plan in remaining:
            await settle(index, await _warm(core, plan, outcomes[index], priority, cost))

    await asyncio.gather(*(drain() for _ in range(_AT_ONCE)))
    if core.tier:
        await core.tier.finish_writes()
    return tuple(outcomes)


def _cost(core: Core, order: Order) -> float:
    return core.recipes.seconds(order.content) or order.job.size / _BYTES_PER_SECOND


async def _warm(
    core: Core, plan: Order, outcome: Outcome, priority: Priority, cost: float
) -> Outcome:
    try:
        with Counted(core, DAEMON):
            entry, origin = await carry_out(core, plan, priority, cost=cost)
        if not (core.binaries.on_disk(plan.digest) or await core.binaries.store(entry)):
            raise UnservableError("built, but not stored: the disk or `max_size` has no room")
        if core.tier and origin in ("memory", "disk"):
            await core.tier.offer(entry)
        if check := core.finishing.check_cubin(plan, entry, priority):
            await asyncio.shield(check)
    except CompiledError as error:
        return settled(outcome, "failed", str(error))
    status = "compiled" if origin == "compiled" else "cached"
    return settled(outcome, status, seconds=entry.meta.seconds)
