"""Sending OTLP: the standard settings, one request, and retries.

The SDK's exporters take a redirect or a partial success for an acknowledgement, so they can't move a cursor.
"""

import gzip
import math
import os
import random
import re
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit, urlunsplit

import grpc
import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.spans import ShippedSpan, request_for

Signal = Literal["traces", "metrics"]

REQUEST_BYTES = 2**20 - 2**16
"""Under nginx's default limit. With a larger span, a request is still under gRPC's 4 MiB."""
FIRST_WAIT, LONGEST_WAIT = 0.25, 30

_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER = re.compile(r"([\w.-]+) *= *([ -~]*)", re.ASCII)
_SIGNALS: dict[str, tuple[str, Any, str]] = {
    "traces": ("trace.v1.TraceService", ExportTraceServiceResponse, "rejected_spans"),
    "metrics": ("metrics.v1.MetricsService", ExportMetricsServiceResponse, "rejected_data_points"),
}
_GRPC_FINAL = {"INVALID_ARGUMENT", "NOT_FOUND", "PERMISSION_DENIED", "UNAUTHENTICATED", "UNIMPLEMENTED"}
_MAX_ANSWER = 2**16


@dataclass(frozen=True)
class Settings:
    signal: Signal
    grpc: bool
    url: str = field(repr=False)
    """With a scheme. For HTTP it is the whole URL, and it may hold credentials."""
    headers: dict[str, str] = field(repr=False)
    timeout: float
    compression: str
    certificate: str | None
    client_certificate: str | None
    client_key: str | None

    @property
    def name(self) -> str:
        """The endpoint, safe to print."""
        parts = urlsplit(self.url)
        return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


def read_settings(signal: Signal, endpoint: str | None = None) -> Settings:
    """`endpoint` stands for OTEL_EXPORTER_OTLP_ENDPOINT, and overrides the signal's own endpoint too."""

    def own(name: str) -> str:
        return os.environ.get(f"{_PREFIX}{signal.upper()}_{name}", "").strip()

    def get(name: str) -> str:
        return own(name) or os.environ.get(_PREFIX + name, "").strip()

    protocol, compression = get("PROTOCOL").lower(), get("COMPRESSION").lower() or "none"
    if protocol not in ("", "grpc", "http/protobuf"):
        raise MafAuditError(f"{_PREFIX}PROTOCOL must be grpc or http/protobuf, not {protocol}.")
    if compression not in ("none", "gzip", "deflate"):
        raise MafAuditError(f"{_PREFIX}COMPRESSION must be none, gzip or deflate, not {compression}.")

    url = (endpoint or get("ENDPOINT")).strip() or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    # The specification's default is HTTP and Agent Framework's is gRPC, so the port decides.
    grpc = protocol == "grpc" if protocol else bool(re.search(r":4317/?$", url))
    if grpc and "://" not in url:
        url = f"{'http' if get('INSECURE').lower() == 'true' else 'https'}://{url}"
    is_base = not grpc and bool(endpoint or not own("ENDPOINT"))
    return Settings(
        signal,
        grpc,
        _url(url, f"/v1/{signal}" if is_base else ""),
        _headers(get("HEADERS")),
        _seconds(get("TIMEOUT") or "10"),
        compression,
        *(_file(name, get(name)) for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")),
    )


def _url(url: str, suffix: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise MafAuditError("The OTLP endpoint must be a URL such as http://127.0.0.1:4318.")
    return urlunsplit(parts._replace(path=parts.path.rstrip("/") + suffix)) if suffix else url


def _headers(text: str) -> dict[str, str]:
    # The SDK's parser logs a header that it cannot read, token and all, and goes on without it.
    pairs = [_HEADER.fullmatch(unquote(pair).strip()) for pair in text.split(",") if pair.strip()]
    if not all(pairs):
        raise MafAuditError(f"{_PREFIX}HEADERS must be NAME=VALUE pairs in ASCII, with commas between them.")
    return {pair[1].lower(): pair[2] for pair in pairs if pair}


def _seconds(text: str) -> float:
    """Seconds, as the Python SDK reads the setting; the specification says milliseconds."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e6:
        raise MafAuditError(f"{_PREFIX}TIMEOUT must be a number of seconds, not {text}.")
    return seconds


def _file(name: str, path: str) -> str | None:
    if path and not Path(path).is_file():
        raise MafAuditError(f"{_PREFIX}{name} names no file: {path}")
    return path or None


class Refused(MafAuditError):
    """The endpoint did not acknowledge a request, and sending it again will not help."""


class TooLarge(Refused):
    """Fewer spans may fit."""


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


@dataclass(frozen=True)
class Delivery:
    settings: Settings
    retry_for: float
    """Seconds for which one request is retried."""
    report: Callable[[str], None]

    def deliver(self, spans: Iterable[ShippedSpan]) -> int:
        """Return the number of spans, once every one has been acknowledged."""
        batch: list[ShippedSpan] = []
        size = count = 0
        for shipped in spans:
            added = shipped.span.ByteSize()
            if batch and size + added > REQUEST_BYTES:
                self._send_or_split(batch)
                batch, size = [], 0
            batch.append(shipped)
            size, count = size + added, count + 1
        if batch:
            self._send_or_split(batch)
        return count

    def _send_or_split(self, batch: Sequence[ShippedSpan]) -> None:
        try:
            self._retry(batch)
        except TooLarge:
            if len(batch) == 1:
                raise
            self._send_or_split(batch[: len(batch) // 2])
            self._send_or_split(batch[len(batch) // 2 :])

    def _retry(self, batch: Sequence[ShippedSpan]) -> None:
        request, deadline, ceiling = request_for(batch), time.monotonic() + self.retry_for, FIRST_WAIT
        while True:
            try:
                return send(self.settings, request)
            except Unavailable as error:
                wait = max(random.uniform(ceiling / 2, ceiling), min(error.retry_after, 10 * LONGEST_WAIT))
                if time.monotonic() + wait > deadline:
                    raise
                self.report(f"{error}. Trying again in {wait:.1f} s.")
            time.sleep(wait)
            ceiling = min(2 * ceiling, LONGEST_WAIT)
