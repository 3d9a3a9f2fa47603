"""Plans all of CLBlast's programs, under the keys that applications will ask for."""

from __future__ import annotations

import functools

from compiled import backend as backends
from compiled import messages as m
from compiled import selectors
from compiled.backend import Environment
from compiled.errors import CompiledError
from compiled.records import Outcome
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.handlers import prewarm
from compiled_daemon.handlers.planning import plan_source
from compiled_daemon.handlers.prewarm import Item
from compiled_daemon.keys.order import Order
from compiled_daemon.keys.view import Target
from compiled_daemon.worker.jobs import ClblastPrograms, LearnClblast


async def items(core: Core, caller: Caller, environment: Environment) -> list[Item]:
    view = await core.inventory.view(backends.get("opencl"), environment, caller)
    options = dict(item.partition(b"=")[::2] for item in environment).get(b"CLBLAST_BUILD_OPTIONS")
    result = []
    for device in {each.kind: each for each in selectors.select(view.devices, None)[::-1]}.values():
        target = view.target(device)
        try:
            answer = await core.pool.call(target.profile, LearnClblast(device, options))
        except CompiledError as error:
            outcome = Outcome("clblast", "", "", prewarm.title(device), "")
            result.append(Item(prewarm.settled(outcome, "failed", str(error))))
            continue
        assert isinstance(answer, ClblastPrograms)
        for routine, precision, source, flags in answer.programs:
            request = m.Build(source=source, options=flags, routine=routine, precision=precision)
            outcome = Outcome(routine, precision, "", prewarm.title(device), "")
            result.append(Item(outcome, functools.partial(_order, core, caller, request, target)))
    return result


async def _order(core: Core, caller: Caller, request: m.Build, target: Target) -> Order:
    return (await plan_source(core, caller, request, target))[0]
