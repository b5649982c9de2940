"""The ways to the log on which `commit` runs outside a run: a worker's, a thread's and a command's."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from maf_audit.evidence.facts import Link
from maf_audit.evidence.record import Record
from maf_audit.evidence.site import Site
from maf_audit.evidence.stamps import now
from maf_audit.log.change import Change
from maf_audit.log.store import Store
from maf_audit.log.transaction import encoded, make_current, transaction
from maf_audit.state.commit import StepLike

if TYPE_CHECKING:
    from maf_audit.log.journal import Journal
    from maf_audit.telemetry.live import Telemetry

T = TypeVar("T")


class WorkerLog:
    def __init__(self, journal: "Journal", telemetry: "Telemetry") -> None:
        self.journal = journal
        self._telemetry = telemetry

    async def read(self, query: Callable[[Store], T]) -> T:
        return await self.journal.read(query)

    async def write(self, change: Change) -> bool:
        return await self.journal.write(change)

    def queue(self, change: Change) -> None:
        self.journal.queue(change)

    def step(self, about: Record | None = None) -> StepLike:
        return self._telemetry.step()


class ThreadLog(WorkerLog):
    """For `commit_blocking`."""

    async def read(self, query: Callable[[Store], T]) -> T:
        return self.journal.query(query)

    async def write(self, change: Change) -> bool:
        return self.journal.write_blocking(change)


class CommandLog:
    """For `commit_blocking`. It needs no key and no telemetry, so that it works in an emergency."""

    def __init__(self, store: Store) -> None:
        make_current(store)
        self._store = store

    async def read(self, query: Callable[[Store], T]) -> T:
        with self._store.database.reading():
            return query(self._store)

    async def write(self, change: Change) -> bool:
        return self._apply(change)

    def queue(self, change: Change) -> None:
        self._apply(change)

    def step(self, about: Record | None = None) -> StepLike:
        return _Untraced(about)

    def _apply(self, change: Change) -> bool:
        with transaction(self._store, conditions=change.conditions) as txn:
            return txn.apply(encoded(change))


class _Untraced:
    """A span that `ship` makes later, in the service of the record that it is `about`."""

    def __init__(self, about: Record | None) -> None:
        link = Link(os.urandom(16).hex(), os.urandom(8).hex())
        if about:
            service = about.service, about.environment
        else:
            service = None, None
        self.site = Site(None, link, now(), None, False, *service)

    def end(self, *records: Record, answers: Record | None = None) -> None:
        pass

    def end_unrecorded(self) -> None:
        pass
