"""A vote that its approver signed: what a passkey signs, and the check that workers and `verify` share.

There is no I/O here, and no secret. WebAuthn itself is the `webauthn` package's work.
"""

import base64
import hashlib
import json
from urllib.parse import urlsplit

from maf_audit.evidence.errors import needs_extra
from maf_audit.evidence.record import Approval, Assertion, Facts, Passkey

MAX_RESPONSE = 16 * 1024
"""Characters of JSON from a browser. An assertion takes under 1,000."""


def challenge(origin: str, vote: Facts, *, approved: bool) -> bytes:
    """What an approver signs to cast `vote` in the log named `origin`.

    No field can hold a line break, so no two votes have one text. The name is there so that one signature
    cannot count as two people's.
    """
    approval, digest = vote.approval or Approval(), vote.correlation and vote.correlation.enforced_identity
    verdict = "approve" if approved else "reject"
    lines = "maf-audit/vote/v1", origin, approval.request_record, digest, verdict, approval.approver
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).digest()


def key_fingerprint(key: Passkey) -> str:
    """What an approver reads out to an auditor: 128 bits of the public key's SHA-256."""
    return hashlib.sha256(key.public_key.encode()).digest()[:16].hex(" ", 2)


def signed(assertion: Assertion, key: Passkey, challenge: bytes) -> bool:
    """Whether `key` signed `challenge` at its own site, after the authenticator had verified its user."""
    with needs_extra("inbox"):
        from webauthn import verify_authentication_response

    response = {
        "authenticatorData": assertion.authenticator_data,
        "clientDataJSON": assertion.client_data,
        "signature": assertion.signature,
    }
    try:
        verify_authentication_response(
            credential={"id": key.id, "rawId": key.id, "type": "public-key", "response": response},
            expected_challenge=challenge,
            expected_rp_id=relying_party(key.site),
            expected_origin=key.site,
            credential_public_key=from_base64url(key.public_key),
            credential_current_sign_count=0,  # synced passkeys keep no count, and a challenge counts once
            require_user_verification=True,
        )
    except Exception:  # damaged CBOR, keys and signatures each raise their own library's errors
        return False
    return True


def read_assertion(response: str, origin: str, keys: dict[str, str]) -> Assertion | None:
    """What to keep of a browser's answer to `credentials.get`. `keys` has each credential's enrolment."""
    try:
        credential = json.loads(response[:MAX_RESPONSE])
        parts = (
            credential["response"][name] for name in ("authenticatorData", "clientDataJSON", "signature")
        )
        # Encoded again, so that the record holds nothing but what was signed.
        return Assertion(origin, keys[credential["id"]], *(base64url(from_base64url(each)) for each in parts))
    except (ValueError, TypeError, LookupError, RecursionError):
        return None


def read_registration(
    response: str, challenge: bytes, site: str, approver: str, tenant: str | None
) -> Passkey | None:
    """The key in a browser's answer to `credentials.create`, if it was made at `site` for `challenge`."""
    with needs_extra("inbox"):
        from webauthn import verify_registration_response

    try:
        made = verify_registration_response(
            credential=response[:MAX_RESPONSE],
            expected_challenge=challenge,
            expected_rp_id=relying_party(site),
            expected_origin=site,
            require_user_verification=True,
        )
    except Exception:  # as in `signed`
        return None
    return Passkey(
        approver, site, base64url(made.credential_id), base64url(made.credential_public_key), tenant
    )


def relying_party(site: str) -> str:
    return urlsplit(site).hostname or ""


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def from_base64url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")
