"""Telemetry that misbehaves."""

import itertools
import os
import time

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Sampler

from tests.faults import ledger

SECRET = "token-in-an-error"


def fail():
    raise RuntimeError(SECRET)


def hang():
    time.sleep(120)


def provider_with(place, action, after=0):
    """A real SDK provider that calls `action` at `place`, for every span but the first `after`."""
    spans = itertools.count()

    def strike(here):
        if here == place and next(spans) >= after:
            ledger.note("struck", os.getpid())
            action()

    class Sampling(Sampler):
        def should_sample(self, *arguments, **options):
            strike("sampler")
            return ALWAYS_ON.should_sample(*arguments, **options)

        def get_description(self):
            return "faulty"

    class Processor(SpanProcessor):
        def on_start(self, span, parent_context=None):
            strike("on_start")

        def on_end(self, span):
            strike("on_end")

    class Exporter(SpanExporter):
        def export(self, spans):
            strike(place)

    provider = TracerProvider(Sampling(), shutdown_on_exit=False)
    if place == "batched exporter":
        provider.add_span_processor(BatchSpanProcessor(Exporter(), 8, 1, 4))
    else:
        provider.add_span_processor(SimpleSpanProcessor(Exporter()) if place == "exporter" else Processor())
    return provider
