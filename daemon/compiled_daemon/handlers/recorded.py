"""Builds recorded recipes again: when asked to, and after a driver upgrade."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Sequence

from compiled import backend as backends
from compiled.backend import Environment
from compiled.errors import CompiledError, RequestError, UnservableError
from compiled.records import Device, Outcome
from compiled_daemon.caches.entry import Label
from compiled_daemon.caller import DAEMON, Caller
from compiled_daemon.core import Core
from compiled_daemon.database.recipes import Details, Recipe
from compiled_daemon.handlers import prewarm
from compiled_daemon.handlers.prewarm import Item
from compiled_daemon.keys.order import Naming, Order, binary_digest
from compiled_daemon.keys.view import Target, View
from compiled_daemon.logs import log

_LOOK_SECONDS = 5
_MOST_USED = "ORDER BY uses DESC, used DESC"


async def items(core: Core, caller: Caller, environment: Environment) -> list[Item]:
    items: list[Item] = []
    seen: set[tuple[int, str]] = set()
    for recipe in await core.recipes.select(None if caller.trusted else caller.uid, _MOST_USED):
        outcome = Outcome(recipe.details.title, recipe.details.precision, "", "", "skipped")
        try:
            targets = await _targets(core, caller, recipe.details, environment)
            if not targets:
                raise UnservableError(f"no {recipe.details.backend} device is present")
        except CompiledError as error:
            items.append(Item(prewarm.settled(outcome, "skipped", str(error))))
            continue
        for target in targets:
            key = recipe.uid, binary_digest(target, recipe.content)
            if key not in seen:
                seen.add(key)
                items.append(_item(core, caller, recipe, target))
    return items


async def _targets(
    core: Core, caller: Caller, details: Details, environment: Environment
) -> list[Target]:
    """Today's drivers, steered as the recipe's were."""
    backend = backends.get(details.backend)
    view = await core.inventory.view(backend, environment, caller)
    targets = {}
    arch = details.architecture if backend.by_architecture else None
    for device in [view.pick(arch=arch)] if arch else _heirs(view.devices, details):
        if target := await core.inventory.steered(view, device, details.steering, caller):
            targets[device.kind] = target
    return list(targets.values())


def _heirs(devices: Sequence[Device], details: Details) -> Sequence[Device]:
    """The same device; or, as an upgrade can rename it, those of its platform; or any."""
    related = [each for each in devices if each.platform == details.platform]
    return [each for each in related if each.name == details.device] or related or devices


def _item(core: Core, caller: Caller, recipe: Recipe, target: Target) -> Item:
    details = recipe.details
    outcome = Outcome(details.title, details.precision, "", prewarm.title(target.device), "")
    return Item(outcome, functools.partial(_order, core, caller, recipe, target), recipe.uses)


async def _order(core: Core, caller: Caller, recipe: Recipe, target: Target) -> Order:
    job, details = core.recipes.job(recipe.content), recipe.details
    if job is None:
        raise UnservableError("its recipe was evicted")
    order = Order.of(job, target, Label(recipe.uid, details.routine, details.precision), caller.pid)
    return order._replace(parameters=details.parameters, naming=Naming((), details.renames))


async def follow_drivers(core: Core, at_start: bool) -> None:
    """Runs as long as the daemon."""
    turn = asyncio.Lock()

    async def catch_up(view: View) -> None:
        async with turn:
            with contextlib.suppress(CompiledError):
                await _catch_up(core, view)

    def probed(view: View) -> None:
        if core.config.rebuild_on_upgrade and not core.recipes.empty():
            core.background.start(catch_up(view))

    core.inventory.on_probed = probed
    if at_start and core.config.rebuild_on_upgrade and not core.recipes.empty():
        await asyncio.sleep(0.2)  # the clients that waited for the start go first
        with contextlib.suppress(CompiledError):
            names = core.recipes.backends()
            await core.inventory.views(core.pool.environment, DAEMON, names)
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        await core.inventory.refresh()


async def _catch_up(core: Core, view: View) -> None:
    """Rebuild what was built by a driver that this view's has replaced.

    Two drivers can be in use side by side, under different environments. So only the daemon's own
    environment, or the recipe's, tells that one is gone.
    """
    environment = view.profile.environment
    own = environment == backends.get(view.profile.backend).relevant(core.pool.environment)
    drivers = {each.driver for each in view.devices + view.architectures}
    platforms = {each.platform for each in view.devices + view.architectures}
    stale = []
    for recipe in await core.recipes.outdated(view.profile.backend, drivers):
        details = recipe.details
        if details.platform in platforms and (own or details.environment == environment):
            with contextlib.suppress(RequestError):  # the new compiler dropped its architecture
                stale.append((recipe, await _targets(core, DAEMON, details, environment)))
    if not stale:
        return
    log.info("the driver changed; building %d recorded programs again", len(stale))
    items = [_item(core, DAEMON, recipe, each) for recipe, targets in stale for each in targets]
    await prewarm.run_in_background(core, items)
    for recipe, targets in stale:
        await core.recipes.hand_over(recipe, (binary_digest(t, recipe.content) for t in targets))
