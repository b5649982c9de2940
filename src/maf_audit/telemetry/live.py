"""Live spans. A `Step` is one span: it starts before its records are made, and ends as their projection."""

import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from opentelemetry import context, metrics, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from maf_audit.evidence.facts import Link
from maf_audit.evidence.identity import is_name
from maf_audit.evidence.record import Record
from maf_audit.evidence.site import Site
from maf_audit.evidence.stamps import nanoseconds, now
from maf_audit.telemetry import SCOPE, UNRECORDED, warn_of_failure
from maf_audit.telemetry.attributes import is_error, span_attributes
from maf_audit.telemetry.metrics import Metrics

logger = logging.getLogger("maf_audit")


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
        self._service = self._from_environment, _service_of(self._from_environment)
        self._warned = False

    def service(self) -> tuple[str | None, str | None]:
        """The service and its environment. Asked each time, as a host may set its provider late."""
        provider = self._provider or trace.get_tracer_provider()
        if isinstance(provider, TracerProvider):
            resource = provider.resource
        else:
            resource = self._from_environment
        known, service = self._service
        if resource is not known:  # a resource never changes
            service = _service_of(resource)
            self._service = resource, service
        return service

    def step(self) -> "Step":
        """A span outside any run."""
        return Step(self, None)

    def warn_of_sampling(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "A sampler is dropping governance spans. The audit log is complete, and `maf-audit ship` "
                "sends all of it. To see every decision live, pass a tracer_provider that samples none out."
            )


class Step:
    """As a context manager, it ends the span even if no record comes of it."""

    __slots__ = ("_span", "_telemetry", "ended", "site")
    site: Site

    def __init__(
        self, telemetry: Telemetry, run_id: str | None, run: "Step | None" = None, *, nested: bool = False
    ) -> None:
        """A child of the `run`'s span, or of the current span if there is none or the step is `nested`."""
        self._telemetry = telemetry
        self._span: trace.Span | None = None
        self.ended = False

        start = now()
        above = current = trace.get_current_span()
        # Before OpenTelemetry 1.40, a no-op tracer makes an invalid span current in place of the one above.
        if run and run._span and not (nested and current.get_span_context().is_valid):
            above = run._span
        outer = above.get_span_context()
        try:
            within = None
            if above is not current:
                within = trace.set_span_in_context(above)
            span = telemetry.tracer.start_span(UNRECORDED, within, start_time=nanoseconds(start))
            own = span.get_span_context()
            if own.is_valid and own.span_id != outer.span_id:  # a no-op tracer hands back the parent
                self._span, link = span, _link(own)
                if not own.trace_flags.sampled:
                    telemetry.warn_of_sampling()
        except Exception as error:
            warn_of_failure(error)
        if run and above is run._span:
            parent: Link | None = run.site.link
        else:
            parent = _link(outer) if outer.is_valid else None
        if self._span is None:
            if run:
                parent = run.site.link
            link = Link(parent.trace_id if parent else os.urandom(16).hex(), os.urandom(8).hex())
        if run and run.site.run_id == run_id:
            service = run.site.service, run.site.environment
        else:
            service = telemetry.service()
        self.site = Site(
            run_id, link, start, parent.span_id if parent else None, self._span is not None, *service
        )

    def active(self) -> AbstractContextManager[object]:
        """Make this the current span, without letting an exception's text into it."""
        if self._span:
            return _Current(self._span)
        return nullcontext()

    def end(self, *records: Record, answers: Record | None = None) -> None:
        """`answers` is the request that the span is about, by which an answer's wait is measured."""
        self.ended, last = True, records[-1]
        try:
            self._telemetry.metrics.count(records[0], last, answers)
        except Exception as error:
            warn_of_failure(error)
        if self._span is None:
            return
        try:
            if self._span.is_recording():
                self._span.update_name(last.span.name)
                self._span.set_attributes(span_attributes(records))
                for link in last.span.links:
                    self._span.add_link(span_context(link))
                if is_error(last):
                    self._span.set_status(trace.StatusCode.ERROR)
            self._span.end(nanoseconds(last.time))
        except Exception as error:
            warn_of_failure(error)

    def end_unrecorded(self) -> None:
        if not self.ended:
            self.ended = True
            try:
                if self._span:
                    self._span.end()
            except Exception as error:
                warn_of_failure(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end_unrecorded()


class _Current:
    """`trace.use_span` without its handling of exceptions, at half the cost."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, *exception: object) -> None:
        context.detach(self._token)


def _service_of(resource: Resource) -> tuple[str | None, str | None]:
    get = resource.attributes.get
    name = get("service.name")
    environment = get("deployment.environment.name", get("deployment.environment"))
    return str(name) if is_name(name) else None, str(environment) if is_name(environment) else None


def span_context(link: Link) -> trace.SpanContext:
    return trace.SpanContext(int(link.trace_id, 16), int(link.span_id, 16), is_remote=True)


def _link(context: trace.SpanContext) -> Link:
    return Link(f"{context.trace_id:032x}", f"{context.span_id:016x}")
