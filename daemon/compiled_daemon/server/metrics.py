"""The counters for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from compiled.config.file import Metrics
from compiled.errors import ConfigError
from compiled_daemon.base.counters import Counters
from compiled_daemon.handlers.status import Status


class _Collector(Collector):
    def __init__(self, counters: Counters, status: Status) -> None:
        self._counters = counters
        self._status = status

    def collect(self) -> Iterator[Metric]:
        for name, value in self._counters.values().items():
            if isinstance(value, dict):
                label = {"hits_by_origin": "origin", "cubins": "check"}.get(name, "reason")
                family = CounterMetricFamily(f"compiled_{name}", _help(name), labels=[label])
                for key, count in value.items():
                    family.add_metric([key], count)
                yield family
            else:
                yield CounterMetricFamily(f"compiled_{name}", _help(name), value)
        for name, number in self._status.gauges().items():
            yield GaugeMetricFamily(f"compiled_{name}", _help(name), number)


def _help(name: str) -> str:
    return f"`{name}` in `compiled stats`"


def start(config: Metrics, counters: Counters, status: Status) -> None:
    """Serves on a thread, for as long as the process lives."""
    host, port = config.address, config.port
    assert port is not None
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Collector(counters, status))
    prometheus_client.ProcessCollector(registry=registry)
    try:
        prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(f"[metrics]: cannot listen at {host}:{port}: {error.strerror}") from None
