"""Who is at the page: the host application says, or an OpenID provider, or the command's link."""

import inspect
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from maf_audit.evidence.errors import needs_extra
from maf_audit.evidence.identity import fingerprint, require_name
from maf_audit.inbox.guards import LOOPBACK, origin_of
from maf_audit.state import sign_outs
from maf_audit.state.approvals.votes import Voter
from maf_audit.state.commit import commit
from maf_audit.state.logs import WorkerLog

logger = logging.getLogger("maf_audit")

_MAX_SESSION = 2500
"""Bytes of JSON. Encoded and signed, more would not fit in a cookie, which browsers then drop in silence."""
_MAX_BEGUN = 10
"""How many tabs may be at the provider at once. Each has a cookie, and proxies limit their size in all."""
_MAX_ADDRESS = 1000
_BEGUN_SECONDS = 60 * 60
_SIGNED_OUT_SECONDS = 90 * 24 * 60 * 60  # as long as Entra ID remembers a browser


@dataclass(frozen=True)
class Approver:
    """Someone whom the application has authenticated. With no `tenant`, they see only requests with none."""

    name: str
    roles: Collection[str] = ()
    tenant: str | None = None
    account: str | None = None
    """An ID that stays when their name changes."""
    _issuer: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_name("name", self.name)
        if self.tenant is not None:
            require_name("tenant", self.tenant)
        if self.account is not None:
            require_name("account", self.account)
        if isinstance(self.roles, str) or not all(isinstance(role, str) for role in self.roles):
            raise TypeError('roles must be a list of names, such as ["manager"]')
        object.__setattr__(self, "roles", tuple(self.roles))


def as_voter(approver: Approver) -> Voter:
    return Voter(approver.name, tuple(approver.roles), approver.account, approver._issuer)


Authenticate = Callable[[Request], Approver | Awaitable[Approver | None] | None]


async def ask_host(authenticate: Authenticate, request: Request) -> Approver | None:
    found = await run_in_threadpool(authenticate, request)  # a plain function may block
    if inspect.isawaitable(found):
        found = await found
    if not isinstance(found, Approver | None):
        raise TypeError(f"authenticate must return an Approver or None, not {type(found).__name__}")
    return found


class Cookies:
    """The inbox's cookies beside its session. They are signed, so any worker with the secret reads them."""

    def __init__(self, secret: bytes, *, is_secure: bool) -> None:
        # The prefix keeps a neighbouring subdomain from planting a cookie of its own.
        self.session = "__Host-" * is_secure + "maf_audit_inbox"
        self._signer = URLSafeTimedSerializer(secret, salt="cookie")
        self._is_secure = is_secure

    def put(self, response: Response, name: str, value: object, seconds: int) -> None:
        text = self._signer.dumps(value)
        response.set_cookie(f"{self.session}.{name}", text, seconds, secure=self._is_secure, httponly=True)

    def get(self, request: Request, name: str, seconds: int) -> Any:
        try:
            return self._signer.loads(request.cookies.get(f"{self.session}.{name}", ""), max_age=seconds)
        except BadData:
            return None

    def names(self, request: Request, start: str) -> list[str]:
        """Those that begin with `start`, oldest first."""
        ours = (name for name in request.cookies if name.startswith(f"{self.session}.{start}"))
        return [name.removeprefix(f"{self.session}.") for name in ours]

    def drop(self, response: Response, *names: str) -> None:
        for name in names:
            response.delete_cookie(f"{self.session}.{name}", secure=self._is_secure, httponly=True)


class SignIn:
    """A way to sign in that the inbox runs itself."""

    seconds: int
    """How long a sign-in lasts."""
    realm: str
    """Goes into the cookie's key, so that an inbox which signs people in another way refuses the cookie."""

    async def begin(self, request: Request, cookies: Cookies) -> Response:
        """The answer to a visitor who is not signed in."""
        raise NotImplementedError

    async def finish(self, request: Request, cookies: Cookies) -> tuple[Approver, Response]:
        """Who has come back to /sign-in, and the answer for them. Raises `HTTPException` if nobody has."""
        raise NotImplementedError

    def serves(self, request: Request) -> bool:
        return True

    def signed_out(self, request: Request, response: Response, cookies: Cookies) -> None:
        """Add to the answer to a sign-out."""


class Sessions:
    """Who is signed in. A signed cookie says so, unless the log says that they have signed out since."""

    def __init__(self, sign_in: SignIn, cookies: Cookies, log: WorkerLog) -> None:
        self._sign_in, self._cookies, self._log = sign_in, cookies, log

    async def begin(self, request: Request) -> Response:
        return await self._sign_in.begin(request, self._cookies)

    async def admit(self, request: Request) -> Response:
        approver, response = await self._sign_in.finish(request, self._cookies)
        person = [approver.name, approver.roles, approver.tenant, approver.account, approver._issuer]
        if len(json.dumps(person)) > _MAX_SESSION:
            raise HTTPException(403, "Your account has more roles than the inbox can keep. Use app roles.")
        # A second tab renews the browser's sign-in, so that one sign-out ends every cookie that it had.
        is_renewed = await self.approver(request) == approver
        if is_renewed:
            name = request.session["id"]
        else:
            name = secrets.token_urlsafe(16)
        request.session.clear()
        request.session.update(id=name, approver=person, until=time.time() + self._sign_in.seconds)
        return response

    async def approver(self, request: Request) -> Approver | None:
        session = request.session
        if not (self._sign_in.serves(request) and "id" in session and session["until"] > time.time()):
            return None
        approver = Approver(*session["approver"])
        ended = partial(sign_outs.has_ended, person=_row_key(approver), sign_in=session["id"])
        if await run_in_threadpool(self._log.journal.query, ended):
            return None
        return approver

    async def end(self, request: Request, approver: Approver, response: Response) -> None:
        keep_until = time.time() + 2 * self._sign_in.seconds  # workers' clocks differ
        which = {"person": _row_key(approver), "sign_in": request.session["id"]}
        await commit(self._log, partial(sign_outs.end, **which, keep_until=keep_until))
        request.session.clear()
        self._sign_in.signed_out(request, response, self._cookies)


def _row_key(approver: Approver) -> str:
    return fingerprint(json.dumps([approver.tenant, approver.account or approver.name]))


class Links(SignIn):
    """For one person's own machine: whoever holds an approver's link is that approver."""

    seconds = 12 * 60 * 60

    def __init__(self, *approvers: Approver) -> None:
        self.tokens = {secrets.token_urlsafe(24): approver for approver in approvers}
        self.realm = secrets.token_hex()  # so no cookie outlives the command

    async def begin(self, request: Request, cookies: Cookies) -> Response:
        raise HTTPException(401, "Open the link that the command printed.")

    async def finish(self, request: Request, cookies: Cookies) -> tuple[Approver, Response]:
        given = fingerprint(request.query_params.get("token", ""))  # hashes, so that timing tells nothing
        for token, approver in self.tokens.items():
            if fingerprint(token) == given and self.serves(request):
                return approver, RedirectResponse(_home(request) + "/", 303)
        raise HTTPException(403, "This link is not valid here. Open the one that the command printed.")

    def serves(self, request: Request) -> bool:
        proxied = "forwarded" in request.headers or "x-forwarded-for" in request.headers
        return request.client is not None and request.client.host in LOOPBACK and not proxied


def _home(request: Request) -> str:
    return f"{origin_of(request)}{request.scope.get('root_path', '')}"


class _Begun(NamedTuple):
    """What one tab needs when it is back from the provider. Tabs share no cookie, so none undoes another."""

    address: str
    nonce: str
    code_verifier: str


class OIDC(SignIn):
    """Sign-in at an OpenID Connect provider, by authorisation code with PKCE.

    Register `<the inbox's URL>/sign-in` as the redirect URI. The claims' defaults are Entra ID's.

    Args:
        issuer: Such as `https://login.microsoftonline.com/<tenant ID>/v2.0`.
        name_claim: What pages and records call a person. Their account is `oid`, or else `sub`.
        roles_claim: Someone with no role at all is turned away.
        tenant_claim: None if the agents run with no tenant.
    """

    seconds = 60 * 60  # a role that was taken away lasts this long

    def __init__(
        self,
        issuer: str,
        client_id: str,
        client_secret: str | None = None,
        *,
        name_claim: str = "preferred_username",
        roles_claim: str = "roles",
        tenant_claim: str | None = "tid",
    ) -> None:
        with needs_extra("inbox"):
            from authlib.integrations.starlette_client import OAuth

        parts = urlsplit(issuer)
        if parts.scheme != "https" and not (parts.scheme == "http" and parts.hostname in LOOPBACK):
            raise ValueError(f"The issuer must start with https://, and is {issuer[:100]!r}")
        self._issuer = issuer
        self._claims = name_claim, roles_claim, tenant_claim
        self.realm = json.dumps([issuer, client_id, *self._claims])
        self._provider: Any = OAuth().register(
            "provider",
            client_id=client_id,
            client_secret=client_secret,
            server_metadata_url=issuer.rstrip("/") + "/.well-known/openid-configuration",
            client_kwargs={"scope": "openid profile email", "code_challenge_method": "S256", "timeout": 10},
        )

    async def begin(self, request: Request, cookies: Cookies) -> Response:
        await self._discover()
        # A provider that remembers the browser would otherwise sign it straight back in.
        again = {}
        if cookies.get(request, "out", _SIGNED_OUT_SECONDS):
            again = {"prompt": "login"}
        made = await self._provider.create_authorization_url(f"{_home(request)}/sign-in", **again)
        response = RedirectResponse(made["url"], 302)
        cookies.drop(response, *cookies.names(request, "in.")[: 1 - _MAX_BEGUN])
        begun = _Begun(_address_of(request), made["nonce"], made["code_verifier"])
        cookies.put(response, f"in.{made['state']}", begun, _BEGUN_SECONDS)
        return response

    async def finish(self, request: Request, cookies: Cookies) -> tuple[Approver, Response]:
        query = request.query_params
        cookie = f"in.{query.get('state')}"
        kept = cookies.get(request, cookie, _BEGUN_SECONDS)
        if not (kept and "code" in query):
            logger.warning(
                "A sign-in to the inbox failed: %r", query.get("error", "not begun in this browser")
            )
            raise HTTPException(403, "The sign-in did not succeed. Start again.")
        begun = _Begun(*kept)
        try:
            token = await self._provider.fetch_access_token(
                f"{_home(request)}/sign-in", code=query["code"], code_verifier=begun.code_verifier
            )
            claims = dict(await self._provider.parse_id_token(token, begun.nonce))
        except Exception as error:  # whatever went wrong, nobody is signed in
            logger.warning("A sign-in to the inbox failed: %r", error)
            raise HTTPException(403, "The sign-in did not succeed. Start again.") from None
        response = RedirectResponse(origin_of(request) + begun.address, 303)
        cookies.drop(response, cookie, "out")
        return self._approver_of(claims), response

    def signed_out(self, request: Request, response: Response, cookies: Cookies) -> None:
        cookies.drop(response, *cookies.names(request, "in."))  # they asked for no new sign-in
        cookies.put(response, "out", True, _SIGNED_OUT_SECONDS)

    async def _discover(self) -> None:
        """Raises `HTTPException`. An answer that is no provider's will not mend itself, as an outage does."""
        import httpx2
        from authlib.common.errors import AuthlibBaseError

        try:
            await self._provider.load_server_metadata()
            return
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            is_down, cause = (
                status >= 500 or status in (408, 429),
                f"its discovery document gives HTTP {status}",
            )
        except httpx2.HTTPError as error:
            is_down, cause = True, repr(error)
        except AuthlibBaseError as error:
            is_down, cause = False, str(error.description).partition(". If ")[0]
        except (ValueError, AttributeError):
            is_down, cause = False, "it has no discovery document"
        if is_down:
            logger.warning("The inbox cannot reach its OpenID provider: %s", cause)
            raise HTTPException(502, "The sign-in provider does not answer. Try again later.")
        logger.error("The inbox's issuer, %s, is wrong: %s", self._issuer, cause)
        raise HTTPException(500, f"This inbox is set up with a wrong issuer. Tell whoever runs it: {cause}.")

    def _approver_of(self, claims: Mapping[str, Any]) -> Approver:
        name, roles, tenant = self._claims
        for claim in filter(None, self._claims):
            if not claims.get(claim):
                raise HTTPException(403, f'Your account has no "{claim}" claim. Ask whoever runs this inbox.')
        if isinstance(claims[roles], str):
            held = [claims[roles]]
        else:
            held = claims[roles]
        account = claims.get("oid") or claims["sub"]
        try:
            return Approver(claims[name], held, claims[tenant] if tenant else None, account, claims["iss"])
        except (TypeError, ValueError) as error:
            raise HTTPException(403, f"Your account's claims are not usable: {error}.") from None


def _address_of(request: Request) -> str:
    """The page that they asked for, if it is ours and fits in a cookie."""
    root = str(request.scope.get("root_path", ""))
    path = request.scope.get("raw_path", b"").decode("latin-1")
    query = request.scope["query_string"].decode("latin-1")
    address = f"{path}?{query}" if query else str(path)
    if address.startswith(root + "/") and len(address) < _MAX_ADDRESS:
        return address
    return root + "/"
