"""Publishes tuning results to the shared tier, and pulls them. Pins hold sources, and stay."""

from __future__ import annotations

import contextlib
import sqlite3

import msgspec

from compiled import messages as m
from compiled.errors import RequestError
from compiled.records import BundleSummary, Query
from compiled_daemon import bundle
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.database import parameters
from compiled_daemon.handlers.bundles import merge_user_data, user_data
from compiled_daemon.handlers.caches import bind
from compiled_daemon.keys.view import digest_of

Result = bundle.Tuned | bundle.Runtime
_decode = msgspec.msgpack.Decoder(Result).decode


def _name(result: Result) -> str:
    if isinstance(result, bundle.Tuned):
        return digest_of(parameters.row(0, result.entry)[:3])
    return result.id.hex()


async def share_tuning(core: Core, caller: Caller, request: m.ShareTuning) -> m.Bundled:
    """Of two results for one place, the later stays."""
    caller.require_trust("publish or pull tuning results")
    if core.tier is None:
        raise RequestError(f"the shared tier is {core.tier_off or 'off: set `url` under [remote]'}")
    stored = await core.tier.tuning()
    theirs: dict[str, Result] = {}
    for name, record in stored.items():
        with contextlib.suppress(msgspec.DecodeError):
            theirs[name] = _decode(record.content or b"")
    ours = {
        _name(each): each
        for each in user_data(core, caller, await bind(core, caller, Query(), ()))
        if isinstance(each, bundle.Runtime)
        or (isinstance(each, bundle.Tuned) and each.entry.source != "override")
    }
    source, target = (theirs, ours) if request.pull else (ours, theirs)
    new = {n: r for n, r in source.items() if n not in target or r.changed > target[n].changed}

    def merge(db: sqlite3.Connection) -> None:
        for result in new.values():
            merge_user_data(db, caller.scope, result)

    if request.pull:
        await core.database.write(merge)
    else:
        encoded = {name: msgspec.msgpack.encode(result) for name, result in new.items()}
        if not await core.tier.add_tuning(encoded, stored):
            return await share_tuning(core, caller, request)
    tuned = sum(isinstance(each, bundle.Tuned) for each in new.values())
    text = "records were skipped: altered, sealed with another secret, or from a newer release"
    warnings = (f"{len(stored) - len(theirs)} {text}",) * (len(stored) > len(theirs))
    return m.Bundled(BundleSummary(tuning=tuned, runtimes=len(new) - tuned, warnings=warnings))
