"""A vote that its approver signed: what a passkey signs, and the check that workers and `verify` share.

There is no I/O here, and no secret. WebAuthn itself is the `webauthn` package's work.
"""

import base64
import hashlib
import json
from functools import lru_cache
from urllib.parse import urlsplit

from maf_audit.evidence.errors import needs_extra
from maf_audit.evidence.facts import Approval, Assertion, Facts, Passkey
from maf_audit.evidence.identity import person

MAX_RESPONSE = 16 * 1024
"""Characters of JSON from a browser. An assertion takes under 1,000."""


def challenge(origin: str, vote: Facts, *, approved: bool) -> bytes:
    """What an approver signs to cast `vote` in the log named `origin`.

    No field can hold a line break, so no two votes have one text. The name is there so that one signature
    cannot count as two people's.
    """
    approval, digest = vote.approval or Approval(), vote.correlation and vote.correlation.enforced_identity
    verdict = "approve" if approved else "reject"
    request = approval.request_record
    if approval.changed and approval.changed.number:  # a call that is changed back needs new signatures
        request = f"{request}/{approval.changed.number}"
    lines = "maf-audit/vote/v1", origin, request, digest, verdict, approval.approver
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).digest()


def key_fingerprint(key: Passkey) -> str:
    """What an approver reads out to an auditor: 128 bits of the public key's SHA-256."""
    return hashlib.sha256(key.public_key.encode()).digest()[:16].hex(" ", 2)


def key_text(name: str | None, fingerprint: str) -> str:
    """Such as: "Work laptop" (1a2b ...)."""
    if name:
        return f'"{name}" ({fingerprint})'
    return fingerprint


def signing_key_text(assertion: Assertion) -> str:
    return key_text(assertion.key_name, assertion.key_fingerprint or f"enrolled in {assertion.key_record}")


def belongs_to(key: Passkey, voter: Approval, tenant: str | None) -> bool:
    """A key is its account's. One that was enrolled with no account goes by its owner's name."""
    if key.tenant != tenant:
        return False
    if key.account is None:
        return person(key.approver) == person(voter.approver or "")
    return (key.account, key.issuer) == (voter.account, voter.issuer)


def marks_of(key: Passkey) -> set[str | bytes]:
    """Two enrolments that share one of these are of one credential."""
    return {key.id, _bare_key(key.public_key)}


@lru_cache(maxsize=2**14)
def _bare_key(public_key: str) -> bytes:
    """One key has many spellings in COSE, and one in DER."""
    with needs_extra("inbox"):
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
        from webauthn.helpers import decode_credential_public_key, decoded_public_key_to_cryptography

    try:
        key = decoded_public_key_to_cryptography(decode_credential_public_key(from_base64url(public_key)))
    except Exception:  # as in `signed`. Such a key signs nothing
        return public_key.encode()
    return key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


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
    return not _was_in_a_frame(assertion.client_data)


def _was_in_a_frame(client_data: str) -> bool:
    """Whether another site's page was around ours. The inbox is never framed, so that was not the inbox."""
    said = json.loads(from_base64url(client_data))
    return bool(said.get("crossOrigin")) or "topOrigin" in said


def read_assertion(response: str, origin: str, keys: dict[str, Passkey]) -> Assertion | None:
    """What to keep of a browser's answer to `credentials.get`. `keys` are by their enrolment's ID."""
    enrolments = {key.id: record_id for record_id, key in keys.items()}
    try:
        credential = json.loads(response[:MAX_RESPONSE])
        record_id = enrolments[credential["id"]]
        # Encoded again, so that the record holds nothing but what was signed.
        data, client, signature = (
            base64url(from_base64url(credential["response"][name]))
            for name in ("authenticatorData", "clientDataJSON", "signature")
        )
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
    key = keys[record_id]
    return Assertion(origin, record_id, data, client, signature, key_fingerprint(key), key.name)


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
        if _was_in_a_frame(json.loads(response)["response"]["clientDataJSON"]):
            return None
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
