"""Live spans. A `Step` is one span, and makes the records that belong to it."""

import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType

from opentelemetry import metrics, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from maf_audit.evidence.identity import is_name
from maf_audit.evidence.record import FORMAT, Facts, Link, Record, Span, nanoseconds, new_id, now
from maf_audit.telemetry import SCOPE
from maf_audit.telemetry.attributes import is_error, span_attributes, span_name
from maf_audit.telemetry.metrics import Metrics

logger = logging.getLogger("maf_audit")


class _Contained:
    """Keeps a fault in the host's telemetry from breaking a run."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception):
            logger.warning("Telemetry failed with %s. The audit log is not affected.", type(error).__name__)
        return isinstance(error, Exception)


contained = _Contained()


class Telemetry:
    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
        rules: Iterable[str],
    ) -> None:
        self.tracer = trace.get_tracer(SCOPE, tracer_provider=tracer_provider)
        self.metrics = Metrics(meter_provider, list(rules))
        self._provider = tracer_provider
        self._from_environment = Resource.create()

    def service(self) -> tuple[str | None, str | None]:
        """The service and its environment. Asked each time, as a host may set its provider late."""
        provider = self._provider or trace.get_tracer_provider()
        resource = provider.resource if isinstance(provider, TracerProvider) else self._from_environment
        get = resource.attributes.get
        name, environment = (
            get("service.name"),
            get("deployment.environment.name", get("deployment.environment")),
        )
        return str(name) if is_name(name) else None, str(environment) if is_name(environment) else None


class Step:
    def __init__(
        self,
        telemetry: Telemetry,
        run_id: str | None,
        parent: "Step | None" = None,
        *,
        start: str | None = None,
        nested: bool = False,
    ) -> None:
        """A child of `parent`, or of the current span if there is none or the step is `nested` in it."""
        self._telemetry = telemetry
        self._run_id = run_id
        self._service: tuple[str | None, str | None] = parent._service if parent else telemetry.service()
        self._start = start or now()
        self._name = ""
        self._span: trace.Span | None = None

        above = parent._span if parent and parent._span and not nested else trace.get_current_span()
        outer = above.get_span_context()
        with contained:
            span = telemetry.tracer.start_span(
                "governance",  # named when it ends, by what was decided
                trace.set_span_in_context(above),
                start_time=nanoseconds(self._start),
            )
            own = span.get_span_context()
            if own.is_valid and own.span_id != outer.span_id:  # a no-op tracer hands back the parent
                self._span = span
                self.link = Link(f"{own.trace_id:032x}", f"{own.span_id:016x}")
        above_link = Link(f"{outer.trace_id:032x}", f"{outer.span_id:016x}") if outer.is_valid else None
        if self._span is None:
            above_link = parent.link if parent else above_link
            self.link = Link(above_link.trace_id if above_link else os.urandom(16).hex(), os.urandom(8).hex())
        self._parent_id = above_link.span_id if above_link else None

    def record(self, event: str, facts: Facts, links: tuple[Link, ...] = ()) -> Record:
        """Make a record of this span. It has no effect until it is written and passed to `end`."""
        if not facts.start_id:
            self._name = span_name(event, facts)
        span = Span(self._start, self._name, self._parent_id, links, self._span is not None)
        session_id = facts.correlation.session_id if facts.correlation else None
        trace_id, span_id = self.link.trace_id, self.link.span_id
        return Record(
            FORMAT,
            new_id(),
            now(),
            event,
            self._run_id,
            session_id,
            trace_id,
            span_id,
            span,
            *self._service,
            facts,
        )

    def active(self) -> AbstractContextManager[object]:
        """Make this the current span, without letting an exception's text into it."""
        if self._span is None:
            return nullcontext()
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def end(self, *records: Record) -> None:
        with contained:
            self._telemetry.metrics.count(records[0], records[-1])
        if self._span is None:
            return
        with contained:
            last = records[-1]
            if self._span.is_recording():
                self._span.update_name(last.span.name)
                self._span.set_attributes(span_attributes(records))
                for link in last.span.links:
                    self._span.add_link(span_context(link))
                if is_error(last):
                    self._span.set_status(trace.StatusCode.ERROR)
            self._span.end(nanoseconds(last.time))


def span_context(link: Link) -> trace.SpanContext:
    return trace.SpanContext(int(link.trace_id, 16), int(link.span_id, 16), is_remote=True)
