"""Getting spans acknowledged: requests of a size that receivers take, and retries with back-off."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from maf_audit.export.settings import Settings
from maf_audit.export.spans import Shipped, request_for
from maf_audit.export.transport import TooLarge, Unavailable, send

REQUEST_BYTES = 2**20 - 2**16
"""Under nginx's default limit. With a larger span, a request is still under gRPC's 4 MiB."""
FIRST_WAIT, LONGEST_WAIT = 0.25, 30


@dataclass(frozen=True)
class Delivery:
    settings: Settings
    patience: float
    """Seconds for which one request is retried."""
    report: Callable[[str], None]

    def deliver(self, spans: Iterable[Shipped]) -> int:
        """Return the number of spans, once every one has been acknowledged."""
        batch: list[Shipped] = []
        size = count = 0
        for shipped in spans:
            added = shipped.span.ByteSize()
            if batch and size + added > REQUEST_BYTES:
                self._send_or_split(batch)
                batch, size = [], 0
            batch.append(shipped)
            size, count = size + added, count + 1
        if batch:
            self._send_or_split(batch)
        return count

    def _send_or_split(self, batch: Sequence[Shipped]) -> None:
        try:
            self._retry(batch)
        except TooLarge:
            if len(batch) == 1:
                raise
            self._send_or_split(batch[: len(batch) // 2])
            self._send_or_split(batch[len(batch) // 2 :])

    def _retry(self, batch: Sequence[Shipped]) -> None:
        request, deadline, ceiling = request_for(batch), time.monotonic() + self.patience, FIRST_WAIT
        while True:
            try:
                return send(self.settings, request)
            except Unavailable as error:
                wait = max(random.uniform(ceiling / 2, ceiling), min(error.retry_after, 10 * LONGEST_WAIT))
                if time.monotonic() + wait > deadline:
                    raise
                self.report(f"{error}. Trying again in {wait:.1f} s.")
            time.sleep(wait)
            ceiling = min(2 * ceiling, LONGEST_WAIT)
