"""Posting a message as Standard Webhooks 1.0 specifies: signed, and retried until it is acknowledged."""

import base64
import hmac
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

import requests

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.retry import Unavailable, retry, retry_after, root_cause
from maf_audit.log.source import Report

TIMEOUT = 20
_SECRET_BYTES = range(24, 65)
_GONE = 410


def read_secrets(text: str, where: str) -> list[bytes]:
    """Each is `whsec_` and base64. While one is being replaced there are two, and both sign."""
    try:
        secrets = [base64.b64decode(word.removeprefix("whsec_"), validate=True) for word in text.split()]
    except ValueError:
        secrets = []
    if not secrets or any(len(secret) not in _SECRET_BYTES for secret in secrets):
        raise MafAuditError(
            f"{where} must hold whsec_ and 24 to 64 random bytes in base64. "
            'To make one: echo "whsec_$(openssl rand -base64 32)"'
        )
    return secrets


def checked_url(url: str, option: str) -> str:
    url = url.strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise MafAuditError(f"{option} must be a URL that starts with https:// or http://.")
    return url


class Webhook:
    def __init__(self, url: str, secrets: Sequence[bytes], retry_for: float, report: Report) -> None:
        self.url = checked_url(url, "--url")
        parts = urlsplit(self.url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        """Safe to print. For Slack and Teams, the rest of the URL is the password."""
        self._secrets, self._retry_for, self._report = secrets, retry_for, report

    def post(self, message_id: str, body: bytes) -> None:
        """Return once the receiver has answered 2xx."""
        retry(lambda: self._try(message_id, body), self._retry_for, self._report)

    def _try(self, message_id: str, body: bytes) -> None:
        sent = str(int(time.time()))  # of this try: receivers refuse an old one as a replay
        headers = {"content-type": "application/json", "webhook-id": message_id, "webhook-timestamp": sent}
        if self._secrets:
            signed = f"{message_id}.{sent}.".encode() + body
            digests = (base64.b64encode(hmac.digest(secret, signed, "sha256")) for secret in self._secrets)
            headers["webhook-signature"] = " ".join(f"v1,{digest.decode()}" for digest in digests)
        try:
            # As a stream, so that the answer's body is never read.
            answer = requests.post(
                self.url, body, headers=headers, timeout=TIMEOUT, allow_redirects=False, stream=True
            )
        except requests.RequestException as error:
            raise Unavailable(f"{self.name} did not answer: {root_cause(error)}") from None
        answer.close()
        failure = f"{self.name} answered {answer.status_code} {answer.reason}".strip()
        if answer.status_code == _GONE:
            raise MafAuditError(f"{failure}, which asks for no more messages.")
        if not 200 <= answer.status_code < 300:
            raise Unavailable(failure, retry_after(answer.headers.get("retry-after", "")))
