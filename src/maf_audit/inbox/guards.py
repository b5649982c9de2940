"""What every request must pass before a page sees it, and the headers that every response gets."""

import hmac
import json
import secrets
from urllib.parse import parse_qsl, urlsplit

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.terms import MAX_EDITABLE

_MAX_FIELDS = 10 + MAX_EDITABLE
MAX_POST = 32 * 1024
FORM_SECONDS = 12 * 60 * 60
LOOPBACK = ("localhost", "127.0.0.1", "::1")

HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # with no-referrer, browsers would post with `Origin: null`
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class PublicAddress:
    """Where browsers reach the inbox. With no `url`, that is any port of this machine."""

    def __init__(self, url: str | None) -> None:
        self._origin = None if url is None else _origin(url)
        self.is_secure = bool(self._origin and self._origin.startswith("https:"))
        self.is_local = self._origin is None or urlsplit(self._origin).hostname in LOOPBACK
        if url is not None and not (self._origin and (self.is_secure or self.is_local)):
            raise ValueError(
                f"The inbox's URL must start with https://, or with http://localhost, and is {url[:100]!r}"
            )

    def origin(self, scope: Scope) -> str | None:
        """The origin that this request was sent to, or None if its Host is not the inbox's."""
        if self._origin:
            scheme = self._origin.partition(":")[0]
        else:
            scheme = scope["scheme"]
        origin = _origin(f"{scheme}://{Headers(scope=scope).get('host', '')}")
        if self._origin:
            if origin != self._origin:
                return None
            return origin
        if origin and urlsplit(origin).hostname in LOOPBACK:
            return origin
        return None


def _origin(url: str) -> str | None:
    """The origin of `url`, spelt as a browser does."""
    try:
        parts = urlsplit(url.strip())
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        return None
    if not host or "@" in parts.netloc or parts.scheme not in ("http", "https"):
        return None
    if ":" in host:  # IPv6
        host = f"[{host}]"
    usual_port = 443 if parts.scheme == "https" else 80
    if port in (None, usual_port):
        return f"{parts.scheme}://{host}"
    return f"{parts.scheme}://{host}:{port}"


class Guard:
    """Middleware that checks the Host, which stops DNS rebinding, and adds `HEADERS`."""

    def __init__(self, app: ASGIApp, site: PublicAddress) -> None:
        self._app = app
        self._site = site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app, origin = self._app, self._site.origin(scope)
        if origin is None:
            app = PlainTextResponse(
                "The inbox does not answer to this host name. Its operator sets that with "
                "create_app(url=...), or `maf-audit inbox --url`.",
                400,
            )
        # A copy, so that our session never takes the place of the host application's.
        return await app({**scope, "maf_audit.origin": origin}, receive, send_with_headers)


def origin_of(request: Request) -> str:
    return str(request.scope["maf_audit.origin"])


class Forms:
    """Tokens that tie a form to the person who was shown it. Any worker with the secret can check one."""

    def __init__(self, secret: bytes) -> None:
        self._signer = URLSafeTimedSerializer(secret, salt="form")

    def token(self, *person: str | None) -> str:
        """No two are the same, so a token also names its page."""
        return self._signer.dumps(f"{fingerprint(json.dumps(person))} {secrets.token_hex(8)}")

    async def read(self, request: Request, *person: str | None) -> dict[str, str]:
        """The fields that `person` posted from one of our pages. Anything else raises `HTTPException`."""
        form = await posted(request)
        try:
            holder = self._signer.loads(form.get("csrf", ""), max_age=FORM_SECONDS).partition(" ")[0]
        except BadData:
            holder = ""
        if not hmac.compare_digest(holder, fingerprint(json.dumps(person))):
            raise HTTPException(
                403, "This form is too old, or not yours. Nothing was recorded: open the page again."
            )
        return form


async def posted(request: Request) -> dict[str, str]:
    """The fields of a form from our own site, whoever sent it. Anything else raises `HTTPException`."""
    headers, ours = request.headers, origin_of(request)
    if headers.get("origin", ours) != ours or headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "This form was sent from another site. Nothing was recorded.")
    if headers.get("content-type", "").partition(";")[0] != "application/x-www-form-urlencoded":
        raise HTTPException(415, "The inbox takes only its own forms. Nothing was recorded.")
    body = b""
    async for chunk in request.stream():
        if len(body) + len(chunk) > MAX_POST:
            raise HTTPException(413, f"A form may hold {MAX_POST // 1024} KiB at most. Nothing was recorded.")
        body += chunk
    try:
        pairs = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError:
        pairs = None
    if pairs is None or len(dict(pairs)) < len(pairs):  # a form with two verdicts means neither
        raise HTTPException(400, "This form is damaged. Nothing was recorded.")
    return dict(pairs)
