"""Make spans with the real SDK, send them over OTLP, and read what a sink holds."""

import json
import uuid

import grpc
import requests
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

MIB = 1 << 20


class App:
    """An instrumented application with a service name of its own."""

    def __init__(self, resource=None):
        self.service = f"app-{uuid.uuid4().hex[:8]}"
        self.provider = TracerProvider(
            ALWAYS_ON, Resource({"service.name": self.service} | (resource or {})), shutdown_on_exit=False
        )
        self._finished = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._finished))

    def span(self, name="allow refund", attributes=None, *, scope="maf_audit", **options):
        return self.provider.get_tracer(scope).start_as_current_span(name, attributes=attributes, **options)

    def request(self):
        """The OTLP request for the spans that have ended since the last one."""
        request = encode_spans(self._finished.get_finished_spans())
        self._finished.clear()
        return request

    def batch(self, count, attributes=None, **options):
        for _ in range(count):
            with self.span(attributes=attributes, **options):
                pass
        return self.request()


def post(url, request, **options):
    """Send once and return the status. The SDK's exporters retry, which would hide a refusal."""
    headers = {"Content-Type": "application/x-protobuf"} | options.pop("headers", {})
    with requests.Session() as session:
        session.trust_env = False
        response = session.post(url, request.SerializeToString(), headers=headers, timeout=10, **options)
    return response.status_code


def send_grpc(collector, request, credentials=None, metadata=()):
    options = [("grpc.enable_http_proxy", 0)]
    if credentials:
        channel = grpc.secure_channel(collector.grpc, credentials, options)
    else:
        channel = grpc.insecure_channel(collector.grpc, options)
    with channel:
        answer = TraceServiceStub(channel).Export(request, timeout=10, metadata=metadata)
    assert answer.partial_success.rejected_spans == 0
    return span_ids(request)


def send(collector, request):
    """Send over HTTP and return the IDs of the spans, now acknowledged."""
    assert post(f"http://{collector.http}/v1/traces", request) == 200
    return span_ids(request)


def span_ids(request):
    scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
    return [span.span_id.hex() for scope in scopes for span in scope.spans]


def sink_lines(collector):
    return [line for path in sorted(collector.sink.iterdir()) for line in path.read_bytes().splitlines()]


def spans_in(lines):
    """The spans of OTLP JSON requests, each with its `resource` and `scope`."""
    return [
        span | {"resource": resource["resource"], "scope": scope["scope"]}
        for line in lines
        for resource in json.loads(line)["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def stored(collector):
    return spans_in(sink_lines(collector))


def stored_ids(collector):
    return sorted(span["spanId"] for span in stored(collector))


def attributes(item):
    return {pair["key"]: next(iter(pair["value"].values())) for pair in item.get("attributes", [])}
