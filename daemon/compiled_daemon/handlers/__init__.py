"""What the daemon does for each request."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from compiled import messages as m
from compiled_daemon.caller import Caller
from compiled_daemon.core import Core
from compiled_daemon.handlers import (
    build,
    bundles,
    caches,
    pins,
    service,
    sharing,
    tuning,
    warming,
    why,
)

HANDLERS: dict[type[m.Message], Callable[[Core, Caller, Any], Awaitable[m.Reply]]] = {
    m.Build: build.build,
    m.GetDriverFiles: build.driver_files,
    m.Report: build.report,
    m.Prewarm: warming.on_request,
    m.GetParameters: tuning.get_parameters,
    m.SetParameters: tuning.set_parameters,
    m.ResetParameters: tuning.reset_parameters,
    m.ImportParameters: tuning.import_parameters,
    m.ListParameters: tuning.list_parameters,
    m.RecordRuntime: tuning.record_runtime,
    m.GetRuntimes: tuning.get_runtimes,
    m.Hold: tuning.hold,
    m.Pin: pins.pin,
    m.GetPins: pins.get_pins,
    m.Export: bundles.export,
    m.Import: bundles.take_in,
    m.ShareTuning: sharing.share_tuning,
    m.Why: why.why,
    m.Get: caches.get,
    m.List: caches.list_entries,
    m.Remove: caches.remove,
    m.GetStats: service.stats,
    m.GetDevices: service.devices,
    m.Stop: service.stop,
}
