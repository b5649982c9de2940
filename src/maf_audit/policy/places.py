"""URLs and paths for conditions. Where the tool could read one otherwise than we do, the condition fails."""

import ipaddress
import posixpath
import re
from urllib.parse import quote

UNCLEAR_URL = "it reads a URL that is not valid, or that parsers read differently"
UNCLEAR_PATH = "it reads a path whose place cannot be told from its text"

URL_PARTS = {
    "getScheme": "url.scheme",
    "getHostname": "url.hostname",
    "getPort": "url.port",
    "getEscapedPath": "url.path",
}
"""The functions on a URL, named as in Kubernetes' CEL, each with its key in what `url` returns."""

# What RFC 3986 and the WHATWG standard both take, and split at the same places.
_URL = re.compile(
    r"""(?P<scheme>[a-z][a-z0-9+.-]*)://
    (?:[a-z0-9._~!$&'()*+,=:%-]*@)?
    (?P<host>[a-z0-9_-]+(?:\.[a-z0-9_-]+)* | \[[0-9a-f:]+\] | (?<=^file://))
    (?::(?P<port>[1-9][0-9]{0,4}))?
    (?P<path>/[^?\#\\]*)?
    (?:[?\#].*)?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
_DOT_SEGMENT = re.compile(r"(/|%2f|%5c)(\.|%2e){1,2}(/|%2f|%5c|;|$)", re.IGNORECASE)
_MAX_PORT = 65535


def url(text: str) -> dict[str, str]:
    """Raises ValueError."""
    found = None
    if text.isprintable() and text == text.strip():
        found = _URL.fullmatch(text)
    if found is None:
        raise ValueError(UNCLEAR_URL)
    port, path = found["port"] or "", found["path"] or ""
    # Some clients and servers resolve /public/../admin, and others do not.
    if int(port or 0) > _MAX_PORT or _DOT_SEGMENT.search(path) or _BAD_ESCAPE.search(path):
        raise ValueError(UNCLEAR_URL)
    escaped = quote(path, safe="/%!$&'()*+,;=:@[]")
    parts = (found["scheme"].lower(), _hostname(found["host"].lower()), port, escaped)
    return dict(zip(URL_PARTS.values(), parts, strict=True))


def _hostname(host: str) -> str:
    try:
        if host.startswith("["):
            address = ipaddress.IPv6Address(host[1:-1])
            return str(address.ipv4_mapped or address)
        # To a browser 0x7f.1 and 2130706433 are addresses, and to others they are names.
        if _NUMBER.fullmatch(host.rpartition(".")[2]):
            return str(ipaddress.IPv4Address(host))
    except ValueError:
        raise ValueError(UNCLEAR_URL) from None
    return host


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it, by its text alone. Raises ValueError."""
    # A relative path may be anywhere, seen from an absolute one: only the tool knows where it starts.
    if path.startswith("/") != folder.startswith("/"):
        raise ValueError(UNCLEAR_PATH)
    outer = _names(folder)
    return _names(path)[: len(outer)] == outer


def _names(path: str) -> list[str]:
    """Some tools cut a path at a NUL, split it at a backslash, or expand a leading ~ or a drive."""
    if not path or "\0" in path or "\\" in path or re.match(r"~|\w+:", path):
        raise ValueError(UNCLEAR_PATH)
    names = [name for name in posixpath.normpath(path).split("/") if name not in ("", ".")]
    if names[:1] == [".."]:  # it has left the folder that it starts from, whose name we do not know
        raise ValueError(UNCLEAR_PATH)
    return names
