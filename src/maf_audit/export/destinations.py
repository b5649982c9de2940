"""Where spans are shipped: an OTLP endpoint, or storage. Both get batches, retried with back-off."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from maf_audit.evidence.stamps import new_id
from maf_audit.export.objects import StorageError, open_objects
from maf_audit.export.otlp import OtlpSettings, TooLarge, send
from maf_audit.export.retry import Unavailable, retry
from maf_audit.export.spans import ShippedSpan, json_line, request_for
from maf_audit.log.source import Report


class Destination(ABC):
    name: str
    """Safe to print."""
    address: str
    """Tells destinations apart, for each has a cursor of its own."""
    tenant = ""
    """Tells apart those at one address. Never print it."""
    least_bytes: int
    """A backlog is gathered up to this size before any of it is sent."""
    most_bytes: int
    """The size of a batch, unless one span is larger."""
    poll_seconds: float
    """How often `ship --follow` looks for new records."""
    last_object = ""
    """The name of the last that this process wrote to storage."""

    def __init__(self, retry_for: float, report: Report) -> None:
        self._retry_for, self.report = retry_for, report

    @abstractmethod
    def _send(self, batch: Sequence[ShippedSpan]) -> None:
        """Make one try, and return only if all of `batch` was acknowledged."""

    def lacks(self, name: str) -> bool:
        """See `Objects.lacks`. An endpoint cannot be asked."""
        return False

    def deliver(self, spans: Iterable[ShippedSpan]) -> int:
        """Return the number of spans, once every one has been acknowledged."""
        batch: list[ShippedSpan] = []
        size = count = 0
        for shipped in spans:
            added = shipped.span.ByteSize()
            if batch and size + added > self.most_bytes:
                self._send_or_split(batch)
                batch, size = [], 0
            batch.append(shipped)
            size, count = size + added, count + 1
        if batch:
            self._send_or_split(batch)
        return count

    def _send_or_split(self, batch: Sequence[ShippedSpan]) -> None:
        try:
            retry(lambda: self._send(batch), self._retry_for, self.report)
        except TooLarge:
            if len(batch) == 1:
                raise
            self._send_or_split(batch[: len(batch) // 2])
            self._send_or_split(batch[len(batch) // 2 :])


class Endpoint(Destination):
    least_bytes = 0
    most_bytes = 2**20 - 2**16  # under nginx's default limit; with a larger span, still under gRPC's 4 MiB
    poll_seconds = 1

    def __init__(self, settings: OtlpSettings, retry_for: float, report: Report) -> None:
        super().__init__(retry_for, report)
        self.name = self.address = settings.name
        self.tenant = settings.tenant
        self._settings, self._last_warning = settings, ""

    def _send(self, batch: Sequence[ShippedSpan]) -> None:
        warning = send(self._settings, request_for(batch))
        if warning and warning != self._last_warning:
            self.report(f"{self.name} took the spans, and warns: {warning}")
            self._last_warning = warning


class Storage(Destination):
    """Writes what the Collector's S3 exporter would: a request to an object, under the hour of writing."""

    least_bytes, most_bytes = 4 * 2**20, 8 * 2**20
    poll_seconds = 10  # each object costs a request to write and two to read

    def __init__(self, location: str | os.PathLike[str], retry_for: float, report: Report) -> None:
        super().__init__(retry_for, report)
        self._objects = open_objects(location)
        self.name, self.address = self._objects.name, self._objects.address

    def lacks(self, name: str) -> bool:
        def ask() -> bool:
            with _worth_retrying():
                return self._objects.lacks(name)

        return retry(ask, self._retry_for, self.report)

    def _send(self, batch: Sequence[ShippedSpan]) -> None:
        # A new name for each try: one that seemed to fail may have been stored.
        name = f"{datetime.now(UTC):%Y/%m/%d/%H}/{new_id()}.jsonl"
        with _worth_retrying():
            self._objects.create(name, json_line(request_for(batch)))
        self.last_object = name


@contextmanager
def _worth_retrying() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise Unavailable(str(error)) if error.transient else error from None
