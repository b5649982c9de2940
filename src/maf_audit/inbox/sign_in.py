"""Who is at the page: the host application says, or an OpenID provider, or the command's link."""

import inspect
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from maf_audit.evidence.errors import needs_extra
from maf_audit.evidence.identity import fingerprint, require_name
from maf_audit.inbox.guards import LOOPBACK, origin_of

logger = logging.getLogger("maf_audit")

_MAX_SESSION = 2500
"""Bytes of JSON. Encoded and signed, more would not fit in a cookie, which browsers then drop in silence."""


@dataclass(frozen=True)
class Approver:
    """Someone whom the application has authenticated. With no `tenant`, they see only requests with none."""

    name: str
    roles: Collection[str] = ()
    tenant: str | None = None

    def __post_init__(self) -> None:
        require_name("name", self.name)
        if self.tenant is not None:
            require_name("tenant", self.tenant)
        if isinstance(self.roles, str) or not all(isinstance(role, str) for role in self.roles):
            raise TypeError('roles must be a list of names, such as ["manager"]')
        object.__setattr__(self, "roles", tuple(self.roles))


Authenticate = Callable[[Request], Approver | Awaitable[Approver | None] | None]


async def ask_host(authenticate: Authenticate, request: Request) -> Approver | None:
    found = await run_in_threadpool(authenticate, request)  # a plain function may block
    if inspect.isawaitable(found):
        found = await found
    if not isinstance(found, Approver | None):
        raise TypeError(f"authenticate must return an Approver or None, not {type(found).__name__}")
    return found


class SignIn:
    """A way to sign in that the inbox runs itself. It keeps the approver in a signed cookie."""

    seconds: int
    """How long a sign-in lasts."""
    realm: str
    """Goes into the cookie's key, so that an inbox which signs people in another way refuses the cookie."""

    async def begin(self, request: Request) -> Response:
        """The answer to a visitor who is not signed in."""
        raise NotImplementedError

    async def finish(self, request: Request) -> Approver:
        """Who has come back to /sign-in. Raises `HTTPException` if that is nobody."""
        raise NotImplementedError

    async def admit(self, request: Request) -> Response:
        approver = await self.finish(request)
        person = [approver.name, approver.roles, approver.tenant]
        if len(json.dumps(person)) > _MAX_SESSION:
            raise HTTPException(403, "Your account has more roles than the inbox can keep. Use app roles.")
        wanted = request.session.get("wanted") or request.scope.get("root_path", "") + "/"
        request.session.clear()
        request.session.update(approver=person, until=time.time() + self.seconds)
        return RedirectResponse(origin_of(request) + wanted, 303)

    def approver(self, request: Request) -> Approver | None:
        session = request.session
        return Approver(*session["approver"]) if session.get("until", 0) > time.time() else None


class Links(SignIn):
    """For one person's own machine: whoever holds an approver's link is that approver."""

    seconds = 12 * 60 * 60

    def __init__(self, *approvers: Approver) -> None:
        self.tokens = {secrets.token_urlsafe(24): approver for approver in approvers}
        self.realm = secrets.token_hex()  # so no cookie outlives the command

    async def begin(self, request: Request) -> Response:
        raise HTTPException(401, "Open the link that the command printed.")

    async def finish(self, request: Request) -> Approver:
        given = fingerprint(request.query_params.get("token", ""))  # hashes, so that timing tells nothing
        for token, approver in self.tokens.items():
            if fingerprint(token) == given and _is_local(request):
                return approver
        raise HTTPException(403, "This link is not valid here. Open the one that the command printed.")

    def approver(self, request: Request) -> Approver | None:
        return super().approver(request) if _is_local(request) else None


def _is_local(request: Request) -> bool:
    proxied = "forwarded" in request.headers or "x-forwarded-for" in request.headers
    return request.client is not None and request.client.host in LOOPBACK and not proxied


class OIDC(SignIn):
    """Sign-in at an OpenID Connect provider, by authorisation code with PKCE.

    Register `<the inbox's URL>/sign-in` as the redirect URI. The claims' defaults are Entra ID's.

    Args:
        issuer: Such as `https://login.microsoftonline.com/<tenant ID>/v2.0`.
        name_claim: It must name people as `scope(user=...)` does, or `not_requester` cannot tell them.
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
        self._claims = name_claim, roles_claim, tenant_claim
        self.realm = json.dumps([issuer, client_id, *self._claims])
        self._provider: Any = OAuth().register(
            "provider",
            client_id=client_id,
            client_secret=client_secret,
            server_metadata_url=issuer.rstrip("/") + "/.well-known/openid-configuration",
            client_kwargs={"scope": "openid profile email", "code_challenge_method": "S256", "timeout": 10},
        )

    async def begin(self, request: Request) -> Response:
        root = request.scope.get("root_path", "")
        wanted = request.scope.get("raw_path", b"").decode("latin-1")
        request.session["wanted"] = wanted if wanted.startswith(root + "/") and len(wanted) < 1000 else None
        try:
            response: Response = await self._provider.authorize_redirect(
                request, f"{origin_of(request)}{root}/sign-in"
            )
        except Exception as error:
            logger.warning("The inbox cannot reach its OpenID provider: %r", error)
            raise HTTPException(502, "The sign-in provider does not answer. Try again later.") from None
        return response

    async def finish(self, request: Request) -> Approver:
        try:
            claims = (await self._provider.authorize_access_token(request))["userinfo"]
        except Exception as error:  # whatever went wrong, nobody is signed in
            logger.warning("A sign-in to the inbox failed: %r", error)
            raise HTTPException(403, "The sign-in did not succeed. Start again.") from None
        return self._approver_of(claims)

    def _approver_of(self, claims: Mapping[str, Any]) -> Approver:
        name, roles, tenant = self._claims
        for claim in filter(None, self._claims):
            if not claims.get(claim):
                raise HTTPException(403, f'Your account has no "{claim}" claim. Ask whoever runs this inbox.')
        held = [claims[roles]] if isinstance(claims[roles], str) else claims[roles]
        try:
            return Approver(claims[name], held, claims[tenant] if tenant else None)
        except (TypeError, ValueError) as error:
            raise HTTPException(403, f"Your account's claims are not usable: {error}.") from None
