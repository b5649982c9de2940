"""Where to send OTLP, from the standard `OTEL_EXPORTER_OTLP_*` settings."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit, urlunsplit

from maf_audit.evidence.errors import MafAuditError

Signal = Literal["traces", "metrics"]

_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER = re.compile(r"([\w.-]+) *= *([ -~]*)", re.ASCII)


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
