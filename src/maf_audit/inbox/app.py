"""Puts the inbox together: its guards, its sign-in and its pages."""

import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from maf_audit.evidence.errors import AuditError
from maf_audit.inbox.change_page import ChangePage
from maf_audit.inbox.guards import Forms, Guard, PublicAddress, posted
from maf_audit.inbox.lists import Lists
from maf_audit.inbox.pages import Pages, Visit
from maf_audit.inbox.passkey_page import PasskeyPage
from maf_audit.inbox.reloads import Reloads
from maf_audit.inbox.request_page import RequestPage
from maf_audit.inbox.sign_in import OIDC, Approver, Authenticate, Cookies, Links, Sessions, SignIn, ask_host

if TYPE_CHECKING:
    from maf_audit.governance import Governance

_Page = Callable[[Visit], Awaitable[Response]]
_NOT_SIGNED_IN = "Sign in, and come back. Nothing was recorded."


def create_app(
    governance: "Governance",
    authenticate: Authenticate | OIDC | Links,
    *,
    url: str | None = None,
    trace_url: str | None = None,
) -> ASGIApp:
    """The inbox, to mount under any path. Any number of workers can serve it, with the log's keys.

    Args:
        governance: Any on the agents' log. Those that ask need `inbox=True`.
        authenticate: `OIDC`, or a plain or async function from a `Request` to an `Approver` or None.
        url: Where browsers reach it, such as `https://claims.example`. Any other Host is refused.
            Default: localhost, at any port.
        trace_url: A trace's page in your viewer, such as `https://jaeger.example/trace/{trace_id}`.
    """
    site = PublicAddress(url)
    sign_in = None
    if isinstance(authenticate, SignIn):
        sign_in = authenticate
    if not (sign_in or callable(authenticate)):
        raise TypeError("The inbox never serves without a sign-in: authenticate must be a function, or OIDC")
    if isinstance(sign_in, Links) and not site.is_local:
        raise ValueError("A link signs in on loopback only")
    if trace_url is not None and not (
        trace_url.startswith(("https://", "http://")) and "{trace_id}" in trace_url
    ):
        raise ValueError("The trace URL must start with https:// or http://, and hold {trace_id}")

    realm = f"inbox:{url}:{sign_in.realm if sign_in else ''}"
    secret = hmac.digest(governance.audit._journal.keys.secret, realm.encode(), "sha256")
    forms, pages = Forms(secret), Pages(trace_url, can_sign_out=sign_in is not None)
    lists, keys = Lists(governance, pages), PasskeyPage(governance, pages)
    one = RequestPage(governance, pages, keys)
    change = ChangePage(governance, pages, one, keys)
    cookies = Cookies(secret, is_secure=site.is_secure)
    reloads = Reloads(cookies)
    sessions = None
    if sign_in:
        sessions = Sessions(sign_in, cookies, governance._services.log)

    def route(path: str, page: _Page, method: str = "GET") -> Route:
        """Every page is reached through here, so none sees a stranger or an unchecked form."""

        async def endpoint(request: Request) -> Response:
            try:
                me = await identify(request)
            except AuditError as error:
                return await turn_away(request, error)
            if me is None and sessions and method == "GET" and "x-refresh" not in request.headers:
                return await sessions.begin(request)
            if me is None:
                return await turn_away(request, HTTPException(401, _NOT_SIGNED_IN))
            form = {}
            if method == "POST":
                form = await forms.read(request, me.name, me.tenant)
            visit = Visit(request, me, forms.token(me.name, me.tenant), form)
            try:
                reloads.refuse(request, form)
                return await page(visit)
            except (HTTPException, AuditError) as error:
                return refusal(request, error, form, visit)

        return Route(path, endpoint, methods=[method])

    async def identify(request: Request) -> Approver | None:
        if sessions:
            return await sessions.approver(request)
        assert callable(authenticate)
        return await ask_host(authenticate, request)

    async def turn_away(request: Request, error: Exception) -> Response:
        """Someone whose sign-in ended while they typed, or cannot be checked, gets their text back."""
        form = {}
        with suppress(HTTPException):  # it is no form of ours
            form = await posted(request)
        return refusal(request, error, form)

    def refusal(
        request: Request, error: Exception, form: dict[str, str], visit: Visit | None = None
    ) -> Response:
        response = pages.refusal(request, error, visit, form.get("reason"))
        if response.status_code in (401, 503):  # these pass, and the same post would then count
            reloads.note_failure(request, form, response)
        return response

    async def sign_out(visit: Visit) -> Response:
        assert sessions
        response = pages.message(visit.http, "You are signed out", "You can close this window.")
        await sessions.end(visit.http, visit.me, response)
        return response

    routes = [
        route("/", lists.waiting),
        route("/history", lists.history),
        route("/next", lists.next),
        route("/requests/{id:path}", one.show),
        route("/requests/{id:path}", one.answer, "POST"),
        route("/change/{id:path}", change.show),
        route("/change/{id:path}", change.send, "POST"),
        route("/passkeys", keys.show),
        route("/passkeys", keys.enrol, "POST"),
        route("/passkeys/withdraw", keys.withdraw, "POST"),
        Mount("/static", StaticFiles(packages=[("maf_audit.inbox", "static")])),
    ]
    middleware = []
    if sign_in and sessions:
        routes += [Route("/sign-in", sessions.admit), route("/sign-out", sign_out, "POST")]
        middleware.append(
            Middleware(
                SessionMiddleware, secret.hex(), cookies.session, sign_in.seconds, https_only=site.is_secure
            )
        )
    handlers = {HTTPException: pages.refusal, AuditError: pages.refusal}
    return Guard(Starlette(routes=routes, middleware=middleware, exception_handlers=handlers), site)
