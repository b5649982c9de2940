"""One OTLP request. Unlike the SDK's exporters, this takes no redirect or partial success for a yes."""

import gzip
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.settings import Settings

_SIGNALS: dict[str, tuple[str, Any, str]] = {
    "traces": ("trace.v1.TraceService", ExportTraceServiceResponse, "rejected_spans"),
    "metrics": ("metrics.v1.MetricsService", ExportMetricsServiceResponse, "rejected_data_points"),
}
_GRPC_FINAL = {"INVALID_ARGUMENT", "NOT_FOUND", "PERMISSION_DENIED", "UNAUTHENTICATED", "UNIMPLEMENTED"}
_MAX_ANSWER = 2**16


class Refused(MafAuditError):
    """The endpoint did not acknowledge a request, and sending it again will not help."""


class TooLarge(Refused):
    pass


class Unavailable(MafAuditError):
    """The endpoint did not acknowledge a request, and may do so later."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def send(settings: Settings, request: Message) -> None:
    """Return only if the endpoint acknowledged all of `request`."""
    answer = (_send_grpc if settings.grpc else _send_http)(settings, request.SerializeToString())
    partial = answer.partial_success
    if rejected := getattr(partial, _SIGNALS[settings.signal][2]):
        raise Refused(f"{settings.name} rejected {rejected:,} of the items: {partial.error_message[:200]}")


def _send_http(settings: Settings, body: bytes) -> Any:
    headers = {**settings.headers, "content-type": "application/x-protobuf"}
    if settings.compression != "none":
        headers["content-encoding"] = settings.compression
        body = gzip.compress(body, 6) if settings.compression == "gzip" else zlib.compress(body)
    certificate, key = settings.client_certificate, settings.client_key
    try:
        with requests.post(
            settings.url,
            body,
            headers=headers,
            timeout=settings.timeout,
            allow_redirects=False,
            stream=True,
            verify=settings.certificate or True,
            cert=(certificate, key) if certificate and key else certificate,
        ) as response:
            content = next(response.iter_content(_MAX_ANSWER), b"")
    except requests.RequestException as error:
        raise Unavailable(f"{settings.name} did not answer: {_root_cause(error)}") from None

    status = response.status_code
    message = f"{settings.name} answered {status} {response.reason}".strip()
    if status in (408, 429) or status >= 500:
        wait = response.headers.get("retry-after", "")
        raise Unavailable(message, float(wait) if wait.isdecimal() else 0)
    if status >= 300:
        raise TooLarge(message) if status == 413 else Refused(message)
    answer, kind = _SIGNALS[settings.signal][1](), response.headers.get("content-type", "")
    try:
        if content and "json" in kind:
            return json_format.Parse(content, answer)
        if not (content and kind.startswith("text/")):
            return answer.FromString(content)
    except (DecodeError, json_format.ParseError, ValueError):
        pass
    raise Refused(f"{message}, but not in OTLP. Is that the address of an OTLP receiver?")


def _root_cause(error: BaseException) -> str:
    """The outer messages quote the URL, which may hold a token."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    is_plain = isinstance(error, OSError) and not isinstance(error, requests.RequestException)
    return str(error) if is_plain else type(error).__name__


def _send_grpc(settings: Settings, body: bytes) -> Any:
    service, answer, _ = _SIGNALS[settings.signal]
    url = urlsplit(settings.name)
    # A channel for each request: an old one would add its own back-off, of up to two minutes, to ours.
    if url.scheme == "https":
        files = settings.certificate, settings.client_key, settings.client_certificate
        pems = (Path(name).read_bytes() if name else None for name in files)
        channel = grpc.secure_channel(url.netloc, grpc.ssl_channel_credentials(*pems))
    else:
        channel = grpc.insecure_channel(url.netloc)
    compression = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
    with channel:
        export: Any = channel.unary_unary(
            f"/opentelemetry.proto.collector.{service}/Export", response_deserializer=answer.FromString
        )
        try:
            return export(
                body,
                timeout=settings.timeout,
                metadata=tuple(settings.headers.items()),
                compression=compression.get(settings.compression),
            )
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
    message = f"{settings.name} (gRPC): {code}: {details[:200]}"
    if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        raise TooLarge(message)
    raise Refused(message) if code in _GRPC_FINAL else Unavailable(message)
