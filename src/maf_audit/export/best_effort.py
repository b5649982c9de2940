"""The SDK's exporters, for a command's own spans and gauges. Nothing is lost for good if those are."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as grpc_metrics
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_traces
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http import metric_exporter as http_metrics
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_traces

from maf_audit.export.otlp import GRPC_COMPRESSION, OtlpSettings, Signal, read_settings
from maf_audit.log.source import Report

_TIMEOUT = 2
"""Seconds, unless the setting names others. The SDK retries for that long, and a command waits for it."""

_OVER_GRPC = {"traces": grpc_traces.OTLPSpanExporter, "metrics": grpc_metrics.OTLPMetricExporter}
_OVER_HTTP = {"traces": http_traces.OTLPSpanExporter, "metrics": http_metrics.OTLPMetricExporter}
_FAILURES = {
    "traces": "Spans were not sent: {}. The log has their records.",
    "metrics": "Metrics were not sent: {}. OTEL_METRICS_EXPORTER=none turns them off.",
}


def failure_text(signal: Signal, cause: object) -> str:
    return _FAILURES[signal].format(str(cause).rstrip("."))


@contextmanager
def sdk_exporter(signal: Signal, report: Report, endpoint: str | None = None) -> Iterator[Any]:
    """An exporter to the endpoint that `ship` would use. Its failures go to `report` within this block."""
    settings = read_settings(signal, endpoint, default_timeout=_TIMEOUT)
    # The SDK tells of a failure only in its log, where its warnings may quote a header's token.
    logger, handler = logging.getLogger("opentelemetry"), _Reporter(settings, report)
    logger.addHandler(handler)
    try:
        yield _exporter(settings)
    finally:
        logger.removeHandler(handler)


def _exporter(settings: OtlpSettings) -> Any:
    """It reads the certificates' settings itself."""
    options: dict[str, Any] = {"headers": settings.headers, "timeout": settings.timeout}
    if settings.grpc:
        options["insecure"] = settings.url.startswith("http:")
        options["compression"] = GRPC_COMPRESSION[settings.compression]
        return _OVER_GRPC[settings.signal](endpoint=settings.name, **options)
    options["compression"] = Compression(settings.compression)
    return _OVER_HTTP[settings.signal](endpoint=settings.url, **options)


class _Reporter(logging.Handler):
    def __init__(self, settings: OtlpSettings, report: Report) -> None:
        super().__init__(logging.ERROR)
        self._settings, self._report = settings, report

    def emit(self, record: logging.LogRecord) -> None:
        cause = record.getMessage().replace(self._settings.url, self._settings.name)
        self._report(failure_text(self._settings.signal, cause))
