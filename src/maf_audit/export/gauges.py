"""Gauges that a command reads from the log as it follows it, and sending them."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.stamps import nanoseconds
from maf_audit.export.best_effort import sdk_exporter
from maf_audit.export.otlp import Signal
from maf_audit.export.spans import OWN_SERVICE
from maf_audit.log.database import Location
from maf_audit.log.store import read_store
from maf_audit.state.approvals.rows import open_requests
from maf_audit.state.approvals.table import State
from maf_audit.telemetry import SCOPE


def add_request_gauges(provider: MeterProvider, location: Location) -> None:
    """From the log, and not from workers, which each know only their own requests and may all be stopped."""

    def waiting() -> Iterator[int]:
        """When each request that waits for an answer was made."""
        with read_store(location) as store:
            for request in open_requests(store, damaged=lambda _: None):  # those wait for nobody
                if request.state is State.PENDING and not (request.is_held or request.is_overdue):
                    yield nanoseconds(request.asked.time)

    def count(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError):  # the command reports a log that cannot be read
            yield Observation(sum(1 for _ in waiting()))

    def age(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError):
            now = time.time_ns()
            yield Observation(max(0, now - min(waiting(), default=now)) / 1e9)

    meter = provider.get_meter(SCOPE)
    meter.create_observable_gauge("maf_audit.approval.open", [count], "{request}", "Requests that wait")
    meter.create_observable_gauge("maf_audit.approval.oldest.age", [age], "s", "Age of the oldest that waits")


def is_wanted(signal: Signal, *, has_collector: bool = False) -> bool:
    """Whether a command has somewhere to send its own telemetry, and was not told to send none."""
    setting, name = os.environ.get, signal.upper()
    named = setting(f"OTEL_EXPORTER_OTLP_{name}_ENDPOINT") or setting("OTEL_EXPORTER_OTLP_ENDPOINT")
    return bool(has_collector or named) and setting(f"OTEL_{name}_EXPORTER", "").strip().lower() != "none"


def own_resource() -> Resource:
    return Resource.create({"service.name": OWN_SERVICE}).merge(OTELResourceDetector().detect())


@contextmanager
def sending_gauges(
    add: Callable[[MeterProvider], None],
    report: Callable[[str], None],
    endpoint: str | None = None,
    *,
    has_collector: bool = False,
) -> Iterator[None]:
    """Send them every OTEL_METRIC_EXPORT_INTERVAL and at the end, if there is a Collector to send to."""
    if not is_wanted("metrics", has_collector=has_collector):
        yield
        return
    with sdk_exporter("metrics", report, endpoint) as exporter:
        reader = PeriodicExportingMetricReader(exporter)
        provider = MeterProvider([reader], own_resource(), shutdown_on_exit=False)
        add(provider)
        try:
            yield
        finally:
            provider.shutdown()
