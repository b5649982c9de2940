"""Trying again after an outage of whoever receives from us."""

import random
import time
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar

from maf_audit.evidence.errors import MafAuditError
from maf_audit.log.source import Report

T = TypeVar("T")

FIRST_WAIT, LONGEST_WAIT = 0.25, 30
LONGEST_RETRY_AFTER = 3600


class Unavailable(MafAuditError):
    """The receiver did not acknowledge a request, and may do so later."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def retry(send: Callable[[], T], seconds: float, report: Report) -> T:
    """Call `send` while it raises `Unavailable`, with growing and jittered waits, for up to `seconds`."""
    deadline, ceiling = time.monotonic() + seconds, FIRST_WAIT
    while True:
        try:
            return send()
        except Unavailable as error:
            wait = max(random.uniform(ceiling / 2, ceiling), min(error.retry_after, LONGEST_RETRY_AFTER))
            if time.monotonic() + wait > deadline:
                raise
            report(f"{error}. Trying again in {wait:.1f} s.")
        time.sleep(wait)
        ceiling = min(2 * ceiling, LONGEST_WAIT)


def retry_after(header: str) -> float:
    """The seconds in HTTP's Retry-After, which is a number or a date in UTC."""
    header = header.strip()
    if header.isdecimal():
        return float(header)
    try:
        moment = parsedate_to_datetime(header)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    except (ValueError, OverflowError):
        return 0


def root_cause(error: BaseException) -> str:
    """Why an HTTP request failed. The outer messages quote the URL, which may hold a token."""
    import requests

    while cause := error.__cause__ or error.__context__:
        error = cause
    is_plain = isinstance(error, OSError) and not isinstance(error, requests.RequestException)
    if is_plain:
        return str(error)
    return type(error).__name__
