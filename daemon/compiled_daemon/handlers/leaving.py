"""For a container that is about to end: saves what would be lost, and says what could not be."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from compiled.base.text import encodable
from compiled.errors import DatabaseError
from compiled.protocol import messages as m
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.model.caller import Caller
from compiled_daemon.pipeline.flights import Flights
from compiled_daemon.pipeline.leases import MakerLeases
from compiled_daemon.store.remote.tier import Tier

_HURRY_SECONDS = 7  # Docker kills a container ten seconds after its SIGTERM.
_LAST_SECONDS = 2  # for releasing leases and saving counters, when the time is up


class LeavingHandlers:
    def __init__(
        self,
        config: LiveConfig,
        flights: Flights,
        leases: MakerLeases,
        launch_code: Tasks,
        saves: Sequence[Callable[[], Awaitable[None]]],
        tier: Tier | None,
        tier_off: str,
    ) -> None:
        self._config = config
        self._flights = flights
        self._leases = leases
        self._launch_code = launch_code
        self._saves = saves
        self._tier = tier
        self._tier_off = tier_off.removeprefix("off: ")
        self._warned = 0.0
        self._tasks = Tasks()

    async def check_remote(self, caller: Caller, request: m.CheckRemote) -> m.Notices:
        if self._tier:
            self._tier.will_be_flushed |= request.will_flush
            await self._tier.check()
        return self._notices(request.since, [], "; after a change of settings, run `compiled stop`")

    async def flush(self, caller: Caller, request: m.Flush) -> m.Notices:
        seconds: float = self._config.now.limits.drain_time
        seconds = min(seconds, _HURRY_SECONDS) if request.hurry else seconds
        tier = self._tier
        # On a daemon that others use too, more work may begin meanwhile, and is not waited for.
        builds, uploads = self._abandoned(), list(tier.uploads if tier else ())
        launches = list(self._launch_code)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if tier and request.hurry:
                    tier.give_up_leases(builds)
                if work := [*launches, *([] if request.hurry else builds)]:
                    await asyncio.wait(work)
                await self._launch_code.finish_present()  # Its recipe is noted afterwards.
                if tier:
                    uploads = list(tier.uploads)
                    await tier.finish_writes()
        left = {
            "builds": [] if request.hurry else builds,
            "launch code": launches,
            "uploads": uploads,
        }
        counts = {what: sum(not each.done() for each in tasks) for what, tasks in left.items()}
        last = [self._tasks.start(self._save())]
        if self._tier:
            self._tier.give_up_leases([*builds, *uploads])
            last.append(self._tasks.start(self._tier.finish_releases()))
        await asyncio.wait(last, timeout=_LAST_SECONDS)
        warnings = []
        if undone := ", ".join(f"{what} ({count})" for what, count in counts.items() if count):
            warnings.append(
                f"after waiting for {seconds:g} s (`drain_time` under [limits]), this is lost "
                f"if the machine goes away: {undone}"
            )
        return self._notices(request.since, warnings)

    def _abandoned(self) -> list[asyncio.Task[Any]]:
        """Returns the builds whose callers have all left."""
        held = {each.finished for each in self._leases if each.holder.is_connected}
        return [each for each in self._flights.unawaited() if each not in held]

    async def _save(self) -> None:
        for save in self._saves:
            with contextlib.suppress(DatabaseError):
                await save()

    def _notices(self, since: float, warnings: list[str], cure: str = "") -> m.Notices:
        tier = self._tier
        problem = tier.problem_since(since) if tier else self._tier_off
        trouble = problem and f"the shared tier does not work: {problem}"
        if tier and not trouble and tier.last_rejection > since:
            trouble = "the shared tier has entries that were altered, or sealed with another secret"
        if trouble and self._warned < since:
            self._warned = time.time()
            warnings.append(trouble + cure)
        return m.Notices(encodable(problem), tuple(map(encodable, warnings)))
