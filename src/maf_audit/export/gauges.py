"""The metrics of `maf-audit ship --follow`."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    MetricExporter,
    MetricExportResult,
    MetricsData,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.record import nanoseconds
from maf_audit.export.settings import Settings, read_settings
from maf_audit.export.ship import Shipper
from maf_audit.export.spans import OWN_SERVICE
from maf_audit.export.transport import send
from maf_audit.log.store import read_store
from maf_audit.telemetry import SCOPE


def add_gauges(provider: MeterProvider, shipper: Shipper) -> None:
    """They read the log themselves, so they go on while the shipper waits for its endpoint."""

    def lag(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError):  # the shipper reports a log that cannot be read
            shipped = shipper.cursor.size
            yield Observation(shipper.size() - shipped)

    def age(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError), read_store(shipper.location) as store:
            if last := store.last_checkpoint():
                yield Observation(max(0, time.time_ns() - nanoseconds(last[1])) / 1e9)

    meter = provider.get_meter(SCOPE)
    meter.create_observable_gauge("maf_audit.ship.lag", [lag], "{record}", "Records not yet acknowledged")
    meter.create_observable_gauge("maf_audit.ship.checkpoint.age", [age], "s", "Age of the last checkpoint")


@contextmanager
def reporting(shipper: Shipper, endpoint: str | None, report: Callable[[str], None]) -> Iterator[None]:
    """Send the gauges every OTEL_METRIC_EXPORT_INTERVAL, and at the end."""
    if os.environ.get("OTEL_METRICS_EXPORTER", "").strip().lower() == "none":
        yield
        return
    reader = PeriodicExportingMetricReader(_Exporter(read_settings("metrics", endpoint), report))
    resource = Resource.create({"service.name": OWN_SERVICE}).merge(OTELResourceDetector().detect())
    provider = MeterProvider([reader], resource, shutdown_on_exit=False)
    add_gauges(provider, shipper)
    try:
        yield
    finally:
        provider.shutdown()


class _Exporter(MetricExporter):
    """Makes one try, since the next reading is better than an old one."""

    def __init__(self, settings: Settings, report: Callable[[str], None]) -> None:
        super().__init__()
        self._settings, self._report = settings, report
        self._failing = False

    def export(self, metrics_data: MetricsData, timeout_millis: float = 0, **_: Any) -> MetricExportResult:
        try:
            send(self._settings, encode_metrics(metrics_data))
        except MafAuditError as error:
            if not self._failing:
                self._report(f"Metrics were not sent: {error}. OTEL_METRICS_EXPORTER=none turns them off.")
            self._failing = True
            return MetricExportResult.FAILURE
        self._failing = False
        return MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 0) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 0, **_: Any) -> None:
        pass
