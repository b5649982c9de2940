"""The one loop by which state changes: read, plan, and write on condition that nothing has changed."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Link
from maf_audit.evidence.record import Record
from maf_audit.evidence.site import Site
from maf_audit.log.change import Change, Condition, Effect, PutRow, RowIs
from maf_audit.log.schema import Table
from maf_audit.log.store import Store

T = TypeVar("T")


class StepLike(Protocol):
    """The span of a record. See `telemetry.live.Step`."""

    site: Site

    def end(self, *records: Record, answers: Record | None = None) -> None: ...

    def end_unrecorded(self) -> None: ...


class Log(Protocol):
    """A run, a worker or a command. See `state.logs`."""

    async def read(self, query: Callable[[Store], T]) -> T: ...

    async def write(self, change: Change) -> bool: ...

    def queue(self, change: Change) -> None: ...

    def step(self, about: Record | None = None) -> StepLike: ...


class Attempt:
    """One pass of a plan. It lands whole, and only if each row that it has read is still the same."""

    __slots__ = ("_own_steps", "_rows", "_spans", "conditions", "effects", "is_first", "log", "records")

    def __init__(self, log: Log, *, is_first: bool) -> None:
        self.log = log
        self.is_first = is_first
        self.records: list[Record] = []
        self.effects: list[Effect] = []
        self.conditions: list[Condition] = []
        self._rows: dict[tuple[Table, str], bytes | None] = {}
        self._own_steps: list[StepLike] = []
        self._spans: list[tuple[StepLike, Record, Record | None]] = []

    def guess(self, table: Table, key: str, body: bytes | None) -> None:
        """Spare the first attempt a read. If the guess is wrong, the write fails and the next one reads."""
        if self.is_first and (table, key) not in self._rows:
            self._rows[table, key] = body
            self.conditions.append(RowIs(table, key, body))

    async def fetch(self, table: Table, keys: Sequence[str]) -> None:
        """Read these rows in one trip."""
        unread = [key for key in keys if (table, key) not in self._rows]
        if not unread:
            return
        bodies = await self.log.read(lambda store: store.bodies(table, unread))
        for key in unread:
            self._rows[table, key] = bodies.get(key)
            self.conditions.append(RowIs(table, key, bodies.get(key)))

    async def row(self, table: Table, key: str) -> bytes | None:
        """The row, with what this attempt has put there."""
        if (table, key) not in self._rows:
            await self.fetch(table, [key])
        return self._rows[table, key]

    def put(self, table: Table, key: str, state: str, body: bytes) -> None:
        assert (table, key) in self._rows, "a row is read before it is written"
        self._rows[table, key] = body
        self.effects.append(PutRow(table, key, state, body))

    def new_step(self, about: Record | None = None) -> StepLike:
        """A span that ends with this attempt, whether or not a record comes of it."""
        step = self.log.step(about)
        self._own_steps.append(step)
        return step

    def add(self, record: Record, step: StepLike, about: Record | None = None) -> None:
        """Add a record that is the whole of its span. `about` is the request that it answers."""
        self.records.append(record)
        self._spans.append((step, record, about))

    def note(
        self,
        event: Event,
        facts: Facts,
        links: tuple[Link, ...] = (),
        step: StepLike | None = None,
        about: Record | None = None,
    ) -> Record:
        """Make a record, and `add` it."""
        step = step or self.new_step(about)
        record = step.site.record(event, facts, links)
        self.add(record, step, about)
        return record


async def commit(log: Log, plan: Callable[[Attempt], Awaitable[T]]) -> T:
    """Run `plan` until its attempt lands, and return what it then said. If it raises, nothing is written.

    An attempt fails only because another has landed, so the log as a whole always gets on.
    """
    is_first = True
    while True:
        attempt = Attempt(log, is_first=is_first)
        try:
            result = await plan(attempt)
            change = Change(attempt.records, attempt.effects, attempt.conditions)
            if not (change.records or change.effects):
                return result
            if not change.conditions:  # it cannot fail, so nobody has to wait
                log.queue(change)
            elif not await log.write(change):
                is_first = False
                continue
            for step, record, about in attempt._spans:
                step.end(record, answers=about)
            return result
        finally:
            for step in attempt._own_steps:
                step.end_unrecorded()


def commit_blocking(log: Log, plan: Callable[[Attempt], Awaitable[T]]) -> T:
    """`commit` with no event loop, for a log whose reads and writes block."""
    steps: Coroutine[Any, Any, T] = commit(log, plan)
    try:
        steps.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    steps.close()
    raise AssertionError("a blocking commit may await nothing but its log")
