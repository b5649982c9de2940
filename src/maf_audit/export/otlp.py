"""Sending OTLP: the standard settings, and one request of spans that must arrive.

The SDK's exporters take a redirect or a partial success for an acknowledgement, so they can't move a cursor.
"""

import gzip
import json
import math
import os
import re
import zlib
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit, urlunsplit

import grpc
import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.retry import Unavailable, retry_after, root_cause

Signal = Literal["traces", "metrics"]

_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER = re.compile(r"([\w.-]+) *= *([ -~]*)", re.ASCII)
_GRPC_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
GRPC_COMPRESSION = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}
# The OTLP specification lists what may be retried, and forbids the rest.
_HTTP_RETRYABLE = {429, 502, 503, 504}
_GRPC_RETRYABLE = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
_MAX_ANSWER = 4 * 2**20


@dataclass(frozen=True)
class OtlpSettings:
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

    @property
    def tenant(self) -> str:
        """All that may choose among the endpoint's accounts. It may be secret, as an API key is."""
        url = urlsplit(self.url)
        headers = dict(self.headers)
        user = _user_in(headers.pop("authorization", ""))
        parts = [url.username, url.query, user, *map("=".join, sorted(headers.items()))]
        return "".join(f"\n{part}" for part in parts if part)


def _user_in(authorization: str) -> str:
    """Not a password or a bearer token: those are renewed while the account stays."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return ""
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(credentials, validate=True).decode().partition(":")[0]
    return authorization


def read_settings(
    signal: Signal, endpoint: str | None = None, *, default_timeout: float = 10
) -> OtlpSettings:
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
    if protocol:
        grpc = protocol == "grpc"
    else:
        grpc = bool(re.search(r":4317/?$", url))
    if grpc and "://" not in url:
        url = f"{'http' if get('INSECURE').lower() == 'true' else 'https'}://{url}"
    if grpc and bool(get("CLIENT_CERTIFICATE")) != bool(get("CLIENT_KEY")):  # gRPC would abort the process
        raise MafAuditError(
            f"gRPC needs both {_PREFIX}CLIENT_CERTIFICATE and {_PREFIX}CLIENT_KEY, or neither."
        )
    headers = _headers(get("HEADERS"))
    if grpc and any(name.endswith("-bin") for name in headers):
        raise MafAuditError(f"{_PREFIX}HEADERS holds text, and gRPC keeps names that end in -bin for bytes.")
    is_base = not grpc and bool(endpoint or not own("ENDPOINT"))
    return OtlpSettings(
        signal,
        grpc,
        _url(url, f"/v1/{signal}" if is_base else ""),
        headers,
        _seconds(get("TIMEOUT") or str(default_timeout)),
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
    if suffix:
        return urlunsplit(parts._replace(path=parts.path.rstrip("/") + suffix))
    return url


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
    if path and not Path(path).stat().st_size:  # gRPC would abort the process
        raise MafAuditError(f"{_PREFIX}{name} names an empty file: {path}")
    return path or None


class RequestRefused(MafAuditError):
    """The endpoint did not acknowledge a request, and sending it again will not help."""


class TooLarge(RequestRefused):
    """Fewer spans may fit."""


def send(settings: OtlpSettings, request: Message) -> str:
    """Return only if the endpoint acknowledged all of `request`: with its warning, if it gave one."""
    post = _send_grpc if settings.grpc else _send_http
    partial = post(settings, request.SerializeToString()).partial_success
    warning = _brief(partial.error_message)
    if partial.rejected_spans:
        raise RequestRefused(f"{settings.name} rejected {partial.rejected_spans:,} of the items: {warning}")
    return warning


def _send_http(settings: OtlpSettings, body: bytes) -> Any:
    headers = {**settings.headers, "content-type": "application/x-protobuf"}
    if settings.compression != "none":
        headers["content-encoding"] = settings.compression
        if settings.compression == "gzip":
            body = gzip.compress(body, 6)
        else:
            body = zlib.compress(body)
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
            content = _read_body(response, settings.name)
    except requests.RequestException as error:
        raise Unavailable(f"{settings.name} did not answer: {root_cause(error)}") from None

    status, kind = response.status_code, response.headers.get("content-type", "").lower()
    message = f"{settings.name} answered {status} {response.reason}".strip()
    if status < 300:
        answer = _parse(content, kind, ExportTraceServiceResponse())
        if answer is None:
            raise RequestRefused(f"{message}, but not in OTLP. Is that the address of an OTLP receiver?")
        return answer
    failure = _parse(content, kind, Status())
    if failure and failure.message:
        message += f": {_brief(failure.message)}"
    elif kind.startswith("text/plain") and content.strip():  # as gateways answer
        message += f": {_brief(content.decode(errors='replace'))}"
    if status in _HTTP_RETRYABLE:
        raise Unavailable(message, retry_after(response.headers.get("retry-after", "")))
    raise TooLarge(message) if status == 413 else RequestRefused(message)


def _read_body(response: requests.Response, name: str) -> bytes:
    content = b""
    try:
        for chunk in response.iter_content(2**16):
            content += chunk
            if len(content) > _MAX_ANSWER:
                raise RequestRefused(f"{name} answered with more than {_MAX_ANSWER:,} bytes")
    except requests.RequestException:
        if response.status_code < 300:  # the lost part may have told of rejected spans
            raise
        return b""  # a failure's status alone says whether to retry
    return content


def _parse(content: bytes, kind: str, message: Any) -> Any:
    """`message` filled from an answer's body, or None if the body is something else."""
    try:
        if content and "json" in kind:
            fields = json.loads(content)
            # Unknown fields must be ignored, but some gateways answer 200 with an error of their own.
            if not isinstance(fields, dict) or fields.get("error") or fields.get("errors"):
                return None
            return json_format.ParseDict(fields, message, ignore_unknown_fields=True)
        if content and kind.startswith("text/"):
            return None
        return message.FromString(content)
    except (DecodeError, json_format.ParseError, ValueError, TypeError, RecursionError):
        return None


def _brief(text: str) -> str:
    return " ".join(text[:300].split())


def _send_grpc(settings: OtlpSettings, body: bytes) -> Any:
    url = urlsplit(settings.name)
    # A channel for each request: an old one would add its own back-off, of up to two minutes, to ours.
    if url.scheme == "https":
        files = settings.certificate, settings.client_key, settings.client_certificate
        pems = (Path(name).read_bytes() if name else None for name in files)
        channel = grpc.secure_channel(url.netloc, grpc.ssl_channel_credentials(*pems))
    else:
        channel = grpc.insecure_channel(url.netloc)
    with channel:
        export: Any = channel.unary_unary(
            _GRPC_METHOD, response_deserializer=ExportTraceServiceResponse.FromString
        )
        try:
            return export(
                body,
                timeout=settings.timeout,
                metadata=tuple(settings.headers.items()),
                compression=GRPC_COMPRESSION[settings.compression],
            )
        except grpc.RpcError as error:
            code, details, delay = error.code().name, error.details() or "", _retry_delay(error)
    message = f"{settings.name} (gRPC): {code}: {_brief(details)}"
    if code in _GRPC_RETRYABLE or (code == "RESOURCE_EXHAUSTED" and delay is not None):
        raise Unavailable(message, delay or 0)
    is_too_large = code == "RESOURCE_EXHAUSTED" and "larger than max" in details
    raise TooLarge(message) if is_too_large else RequestRefused(message)


def _retry_delay(error: Any) -> float | None:
    """The seconds in the failure's `RetryInfo`, if it has one."""
    packed, info = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b""), RetryInfo()
    try:
        found = any(detail.Unpack(info) for detail in Status.FromString(packed).details)
    except DecodeError:
        return None
    if not found:
        return None
    return info.retry_delay.ToMilliseconds() / 1000
