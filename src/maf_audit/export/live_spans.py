"""Live spans of a command that answers requests, so that a viewer shows its votes too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.gauges import is_wanted, own_resource
from maf_audit.export.otlp import read_settings, send


@contextmanager
def sending_spans(report: Callable[[str], None]) -> Iterator[TracerProvider | None]:
    """A provider whose spans go to the OTLP endpoint, or None if no endpoint is set."""
    if not is_wanted("traces"):
        yield None
        return
    provider = TracerProvider(ALWAYS_ON, own_resource(), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_SpanExporter(report)))
    try:
        yield provider
    finally:
        provider.shutdown()


class _SpanExporter(SpanExporter):
    """Makes one try. Neither a bad setting nor an outage stops an answer, which is in the log either way."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            send(read_settings("traces"), encode_spans(spans))
        except MafAuditError as error:
            self._report(f"Spans were not sent: {error}. The log has their records.")
            return SpanExportResult.FAILURE
        return SpanExportResult.SUCCESS
