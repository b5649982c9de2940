"""What a page asks of the browser's WebAuthn: to make a passkey, or to sign a vote with one."""

import hashlib
import json
from collections.abc import Iterable

from maf_audit.evidence.assertion import base64url, relying_party
from maf_audit.evidence.facts import Passkey
from maf_audit.evidence.identity import person
from maf_audit.inbox.sign_in import Approver

_ALGORITHMS = (-8, -7, -257)
"""Ed25519, ES256 and RS256, by their COSE numbers."""


def enrolment_challenge(form_token: str) -> bytes:
    """The form's token is fresh, secret and one person's, so the server need remember no challenge."""
    return hashlib.sha256(b"maf-audit/enrol/v1\n" + form_token.encode()).digest()


def to_enrol(site: str, log_origin: str, me: Approver, keys: Iterable[Passkey], form_token: str) -> str:
    # An authenticator overwrites its passkey for the same site and user ID, so the ID names the log too.
    owner = [person(me.name)] if me.account is None else [me._issuer, me.account]
    user = hashlib.sha256(json.dumps([log_origin, me.tenant, *owner]).encode()).digest()
    options = {
        "challenge": base64url(enrolment_challenge(form_token)),
        "rp": {"id": relying_party(site), "name": "Approvals"},
        "user": {"id": base64url(user), "name": me.name, "displayName": me.name},
        "pubKeyCredParams": [{"type": "public-key", "alg": each} for each in _ALGORITHMS],
        "authenticatorSelection": {"userVerification": "required", "residentKey": "preferred"},
        "excludeCredentials": _credentials(site, keys),
    }
    return json.dumps({"create": options})


def to_sign(site: str, challenge: bytes, keys: Iterable[Passkey]) -> str | None:
    """None if none of `keys` is for this site."""
    allowed = _credentials(site, keys)
    options = {
        "challenge": base64url(challenge),
        "rpId": relying_party(site),
        "allowCredentials": allowed,
        "userVerification": "required",
    }
    if not allowed:
        return None
    return json.dumps({"get": options})


def _credentials(site: str, keys: Iterable[Passkey]) -> list[dict[str, str]]:
    return [{"type": "public-key", "id": key.id} for key in keys if key.site == site]
