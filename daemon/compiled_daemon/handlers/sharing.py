"""Publishes tuning results to the shared tier, and pulls them. PinTable hold sources, and stay."""

from __future__ import annotations

import asyncio
import contextlib
import random

import msgspec

from compiled.errors import RequestError, UnavailableError
from compiled.protocol import messages as m
from compiled.protocol.records import BundleSummary
from compiled_daemon.model.caller import Caller
from compiled_daemon.model.keys import digest_of
from compiled_daemon.store import bundle_file as bundle
from compiled_daemon.store.database import parameters
from compiled_daemon.store.database.user_data import UserData
from compiled_daemon.store.remote.tier import Tier

Result = bundle.Tuned | bundle.Runtime
_decode = msgspec.msgpack.Decoder(Result).decode
_MOST_TRIES = 20


def _name(result: Result) -> str:
    if isinstance(result, bundle.Tuned):
        return digest_of(parameters.row(0, result.entry)[:3])
    return result.id.hex()


class SharingHandlers:
    """`tier_off` says why there is no tier, if one is configured."""

    def __init__(self, user_data: UserData, tier: Tier | None, tier_off: str) -> None:
        self._user_data = user_data
        self._tier = tier
        self._tier_off = tier_off

    async def share_tuning(self, caller: Caller, request: m.ShareTuning) -> m.Bundled:
        """Publishes or pulls tuning results. Of two with the same key, the newer wins."""
        for tries in range(1, _MOST_TRIES + 1):
            if reply := await self._try_to_share(caller, request):
                return reply
            await asyncio.sleep(random.uniform(0.05, 0.1) * tries)
        raise UnavailableError("other nodes keep changing the published results; try again later")

    async def _try_to_share(self, caller: Caller, request: m.ShareTuning) -> m.Bundled | None:
        """Returns None if another node has published in between."""
        caller.require_trust("publish or pull tuning results")
        if self._tier is None:
            raise RequestError(
                f"the shared tier is {self._tier_off or 'off: set `url` under [remote]'}"
            )
        stored = await self._tier.tuning()
        theirs: dict[str, Result] = {}
        for name, record in stored.items():
            with contextlib.suppress(msgspec.DecodeError):
                theirs[name] = _decode(record.content or b"")
        ours = {
            _name(each): each
            for each in self._user_data.items(caller)
            if isinstance(each, bundle.Runtime)
            or (isinstance(each, bundle.Tuned) and each.entry.source != "override")
        }
        source, target = (theirs, ours) if request.pull else (ours, theirs)
        new = {n: r for n, r in source.items() if n not in target or r.changed > target[n].changed}

        if request.pull:
            await self._user_data.merge(caller, new.values())
        else:
            encoded = {name: msgspec.msgpack.encode(result) for name, result in new.items()}
            if not await self._tier.add_tuning(encoded, stored):
                return None
        tuned = sum(isinstance(each, bundle.Tuned) for each in new.values())
        text = "records were skipped: altered, sealed with another secret, or from a newer release"
        skipped = len(stored) - len(theirs)
        warnings = (f"{skipped} {text}",) if skipped else ()
        return m.Bundled(BundleSummary(tuning=tuned, runtimes=len(new) - tuned, warnings=warnings))
