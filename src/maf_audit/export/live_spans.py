"""Live spans of a command that answers requests, so that a viewer shows its votes too."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.best_effort import failure_text, sdk_exporter
from maf_audit.export.gauges import is_wanted, own_resource
from maf_audit.log.source import Report


@contextmanager
def sending_spans(report: Report) -> Iterator[TracerProvider | None]:
    """A provider whose spans go to the OTLP endpoint, or None if there is none to use.

    Neither a bad setting nor an outage stops an answer, which is in the log either way.
    """
    with ExitStack() as stack:
        exporter = provider = None
        try:
            if is_wanted("traces"):
                exporter = stack.enter_context(sdk_exporter("traces", report))
        except MafAuditError as error:
            report(failure_text("traces", error))
        if exporter:
            provider = TracerProvider(ALWAYS_ON, own_resource(), shutdown_on_exit=False)
            provider.add_span_processor(BatchSpanProcessor(exporter))
            stack.callback(provider.shutdown)
        yield provider
