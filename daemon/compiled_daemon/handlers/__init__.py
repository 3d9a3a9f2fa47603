"""What the daemon does for each request."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from compiled import messages as m
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.handlers import build, caches, prewarm, service

HANDLERS: dict[type[m.Message], Callable[[Core, Caller, Any], Awaitable[m.Reply]]] = {
    m.Build: build.build,
    m.Report: build.report,
    m.Prewarm: prewarm.prewarm,
    m.Get: caches.get,
    m.List: caches.list_entries,
    m.Remove: caches.remove,
    m.GetStats: service.stats,
    m.GetDevices: service.devices,
    m.Stop: service.stop,
}
