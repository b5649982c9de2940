"""Posting a message as Standard Webhooks 1.0 specifies: signed, and retried until it is acknowledged."""

import base64
import hmac
import re
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import requests

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.retry import Unavailable, retry, retry_after, root_cause
from maf_audit.log.source import Report

TIMEOUT = 20
_SECRET_BYTES = range(24, 65)
_MAX_REASON = 300
_BAD_MESSAGE = (400, 413, 422)


class Undeliverable(MafAuditError):
    """The receiver will never take this message, though it may take others."""


class Service(NamedTuple):
    """What is known of a kind of receiver."""

    final: tuple[int, ...] = (410,)
    """The answers after which it takes no message at this URL."""
    rates: tuple[tuple[int, float], ...] = ()
    """It takes so many posts in so many seconds."""


SERVICES = {
    "json": Service(),
    "slack": Service((401, 403, 404, 410), ((1, 1),)),
    "teams": Service((401, 403, 404, 410), ((4, 1), (25, 300))),
}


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
    def __init__(
        self, url: str, service: Service, secrets: Sequence[bytes], retry_for: float, report: Report
    ) -> None:
        self.url = checked_url(url, "--url")
        parts = urlsplit(self.url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        """Safe to print. For Slack and Teams, the rest of the URL is the password."""
        self._secrets, self._retry_for, self._report = secrets, retry_for, report
        self._service = service
        self._posted_at = deque[float](maxlen=max((count for count, _ in service.rates), default=0))

    def post(self, message_id: str, body: bytes, about: str) -> None:
        """Return once the receiver has answered 2xx. A failure says what the message is `about`."""
        retry(lambda: self._try(message_id, body, about), self._retry_for, self._report)

    def _try(self, message_id: str, body: bytes, about: str) -> None:
        self._wait_for_rate_limit()
        sent = str(int(time.time()))  # of this try: receivers refuse an old one as a replay
        headers = {"content-type": "application/json", "webhook-id": message_id, "webhook-timestamp": sent}
        if self._secrets:
            signed = f"{message_id}.{sent}.".encode() + body
            digests = (base64.b64encode(hmac.digest(secret, signed, "sha256")) for secret in self._secrets)
            headers["webhook-signature"] = " ".join(f"v1,{digest.decode()}" for digest in digests)
        try:
            # As a stream, so that no more of the answer is read than its start.
            answer = requests.post(
                self.url, body, headers=headers, timeout=TIMEOUT, allow_redirects=False, stream=True
            )
        except requests.RequestException as error:
            raise Unavailable(f"{self.name} did not answer: {root_cause(error)}") from None
        self._posted_at.append(time.monotonic())
        with answer:
            status = answer.status_code
            if 200 <= status < 300:
                return
            failure = f"{self.name} answered {status} {answer.reason}{self._reason(answer)} to {about}"
        if status in _BAD_MESSAGE:
            raise Undeliverable(failure)
        if status in self._service.final:
            raise MafAuditError(f"{failure}, so it takes no more messages at this URL.")
        raise Unavailable(failure, retry_after(answer.headers.get("retry-after", "")))

    def _wait_for_rate_limit(self) -> None:
        for count, seconds in self._service.rates:
            if len(self._posted_at) >= count:
                time.sleep(max(0, self._posted_at[-count] + seconds - time.monotonic()))

    def _reason(self, answer: requests.Response) -> str:
        """The start of its body, without the secret parts of the URL, which an error page may repeat."""
        text = ""
        with suppress(requests.RequestException):
            text = next(answer.iter_content(2**12), b"").decode(errors="replace")
        parts = urlsplit(self.url)
        words = [word for word in re.split("[/&=]", f"{parts.path}/{parts.query}") if len(word) >= 12]
        for secret in filter(None, (parts.path.strip("/"), parts.query, parts.password, *words)):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
        text = " ".join(text.split())[:_MAX_REASON]
        return f" ({text})" if text else ""
