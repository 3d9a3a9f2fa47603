"""Moves a warm cache in one file."""

from __future__ import annotations

import contextlib
import os

from compiled.client import calls
from compiled.client.artifact import GivenDevice
from compiled.client.base import BaseClient
from compiled.client.calls import Steps
from compiled.errors import RequestError
from compiled.protocol import messages as m
from compiled.protocol.records import BundleSummary, Query


def export_bundle(
    client: BaseClient,
    path: str | os.PathLike[str],
    *,
    device: GivenDevice = None,
    routine: str | None = None,
) -> Steps[BundleSummary]:
    """Write binaries, tuning data, pins and recipes to `path`, whole or not at all."""
    query = Query(device=calls.device_choice(device), routine=routine)
    if os.path.exists(path) and not os.path.isfile(path):
        raise RequestError(f"cannot write {os.fspath(path)}: it is not a regular file")
    partial = f"{os.fspath(path)}.{os.getpid()}.partial"
    troubles: list[OSError] = []
    try:
        with open(partial, "wb") as file:

            def write(data: m.Data) -> None:
                try:
                    file.seek(data.offset)  # after a restart of the daemon it begins again
                    file.write(data.content)
                except OSError as error:
                    troubles.append(error)

            request = m.Export(query, environment=calls.environment())
            reply = yield from calls.ask(request, m.Bundled, on_progress=write)
            if troubles:
                raise troubles[0]
            file.truncate()
        os.replace(partial, path)
    except OSError as error:
        raise RequestError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
    return reply.summary


def import_bundle(client: BaseClient, path: str | os.PathLike[str]) -> Steps[BundleSummary]:
    """Merge a bundle in. It holds executable code, so take it only from a source that you trust."""
    request = m.Import(os.fsencode(path), environment=calls.environment())
    return (yield from calls.ask(request, m.Bundled)).summary
