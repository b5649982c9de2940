"""Dropping old bodies. Their hashes stay, so every checkpoint and proof still verifies.

Whatever a later record could still name stays too: a start with no end, with the approval that it spent,
and a request that can still be answered. So the records that remain can be checked as strictly as before.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice

from maf_audit.admin import shares
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Pruning
from maf_audit.evidence.record import Record, decode
from maf_audit.evidence.stamps import timestamp
from maf_audit.log import signing
from maf_audit.log.change import Change
from maf_audit.log.schema import Table
from maf_audit.log.signing import append_endorsed
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store, pages
from maf_audit.log.transaction import make_current, transaction
from maf_audit.review.check.verifier import Watch
from maf_audit.review.tell.story import tell
from maf_audit.review.verify import verify
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.request import Request
from maf_audit.state.commit import Attempt, commit_blocking
from maf_audit.state.kinds import Replays
from maf_audit.state.logs import CommandLog
from maf_audit.state.memory_rows import Addition, after_erasure
from maf_audit.tlog.ranges import Ranges

RETENTION = timedelta(days=184)
"""The longest that six calendar months can be."""

_KEPT = (
    Event.KEY_ROTATED,
    Event.KEY_ENROLLED,
    Event.KEY_WITHDRAWN,
    Event.LOG_PRUNED,
    Event.LOG_RESTORED,
    Event.POLICY_LOADED,
    Event.LOG_HALTED,
    Event.LOG_LIFTED,
)
_CLOCK_SKEW = timedelta(hours=1)
_IDS_PER_STORY = 200
_RANGES_PER_RECORD = 10_000
_REQUESTS_PER_TRANSACTION = 200
_ROWS_PER_TRANSACTION = 2_000


@dataclass(frozen=True)
class Plan:
    before: datetime
    forced: bool
    size: int
    root: bytes
    """With `size`, the tree that was verified."""
    new: Ranges
    left_over: Ranges
    """Listed by an earlier pruning that was interrupted."""
    kept: int
    """Old records that stay."""
    misdated: tuple[str, ...]
    """In words, each wrong date that kept old records."""
    made: datetime

    @property
    def count(self) -> int:
        return len(self.new) + len(self.left_over)


def plan(store: Store, before: datetime, *, force: bool = False, watch: Watch = iter) -> Plan:
    """What pruning would drop: records up to the first that is dated from `before` to now."""
    now = datetime.now(UTC)
    before = min(before, now)
    forced = before > now - RETENTION
    if forced and not force:
        raise AuditError(
            f"Refusing to prune records that are under {RETENTION.days} days old. "
            f"Give {(now - RETENTION).date()} or an earlier date, or add --force."
        )
    with store.database.reading():
        source = StoreSource(store)
        verification = verify(source, watch=watch)
        if not verification.ok:  # pruning would destroy the traces
            raise signing.Contradiction(
                f"Nothing was pruned, because the log fails verification: {verification.findings[0].message}."
            )
        listed = Ranges(_listed(source, (pruning.index for pruning in verification.prunings)))
        left_over = Ranges()
        for first, end in listed:
            for index in store.unpruned(first, end):
                left_over.add(index)
        entries = watch(source.entries())
        records = ((index, decode(body)) for index, body, _, _ in entries if body and index not in listed)
        old, kept, misdated = _select(source, records, before, now)
        tree = store.head().tree
    new = Ranges(old.without(kept))
    return Plan(before, forced, tree.size, tree.root(), new, left_over, len(old) - len(new), misdated, now)


def record(store: Store, plan: Plan, actor: str, key_file: str | os.PathLike[str] | None) -> None:
    """Say in the log what will be dropped, and who asked."""
    if not plan.new:
        return
    with transaction(store) as txn:
        signer = signing.load_signer(store, key_file)
        signing.require_extension(store, txn.head, plan.size, plan.root)
        ranges = iter(plan.new)
        while some := tuple(islice(ranges, _RANGES_PER_RECORD)):
            terms = Pruning(timestamp(plan.before), some, plan.forced)
            append_endorsed(txn, Event.LOG_PRUNED, Facts(actor=actor, pruning=terms, gaps={}), signer)
        signing.add_checkpoint(txn, signer)


def drop(store: Store, plan: Plan) -> Iterator[int]:
    """Drop what `record` listed, in transactions short enough for writers to get between. Yields each index.

    The newest go first, so a reader never meets an end whose start is gone.
    """
    make_current(store)
    if plan.new:
        shares.drop_uncounted(store, shares.windows_in(store), plan.made, plan.before)
    for first, end in reversed(list(Ranges([*plan.new, *plan.left_over]))):
        for stop in range(end, first, -_ROWS_PER_TRANSACTION):
            start = max(first, stop - _ROWS_PER_TRANSACTION)
            with store.database.writing():
                store.drop_bodies(start, stop)
            yield from reversed(range(start, stop))
    _prune_requests(store, timestamp(plan.before))
    _prune_memory(store)


def _prune_requests(store: Store, before: str) -> None:
    """A request's row has a copy of its records. It goes with them, also if they went long ago."""
    requests = (Request.decode(key, body) for key, _, body in store.state_rows(Table.APPROVALS))
    old = (request for request in requests if request.asked.time < before and not request.is_pruned)
    while batch := list(islice(old, _REQUESTS_PER_TRANSACTION)):
        kept = _unpruned(store, [request.asked.id for request in batch])
        gone = [request for request in batch if request.asked.id not in kept]
        commit_blocking(CommandLog(store), partial(_empty_rows, requests=gone))
        for marks, keys in pages([request.key for request in gone]):
            with store.database.writing():
                store.database.repack(Table.APPROVALS, f"key IN ({marks})", keys)


def _prune_memory(store: Store) -> None:
    """A row stays, since it may be a flag. What it says of its record, such as who approved, goes."""
    log = CommandLog(store)
    stored = ((key, Addition.decode(body)) for key, _, body in store.state_rows(Table.MEMORY))
    named = ((key, addition, addition.origin.record) for key, addition in stored if addition.origin)
    while batch := list(islice(named, _REQUESTS_PER_TRANSACTION)):
        kept = _unpruned(store, [record_id for _, _, record_id in batch])
        gone = [addition.pruned(key) for key, addition, record_id in batch if record_id not in kept]
        if gone:
            log.queue(Change((), [*gone, after_erasure()]))


def _unpruned(store: Store, ids: list[str]) -> set[str]:
    positions = store.positions(["id"], ids)
    return {row[1] for marks, some in pages(positions) for row in store.rows("id", f"idx IN ({marks})", some)}


async def _empty_rows(attempt: Attempt, requests: list[Request]) -> None:
    await attempt.fetch(Table.APPROVALS, [request.key for request in requests])
    for request in requests:
        current = await rows.stored(attempt, request.key)
        if current and current.asked.id == request.asked.id:
            rows.put(attempt, current.pruned(), current)


def _listed(source: StoreSource, prunings: Iterable[int]) -> Iterator[tuple[int, int]]:
    for index in prunings:
        terms = decode(source.body(index)).data.pruning
        assert terms  # it was verified
        yield from terms.ranges


def _select(
    source: StoreSource, records: Iterator[tuple[int, Record]], before: datetime, now: datetime
) -> tuple[Ranges, Ranges, tuple[str, ...]]:
    """The old records, the records that must stay, and what to say about wrong dates.

    A date in the future is certainly wrong, so pruning goes on past it. Any other new record ends the old
    part: if older ones follow, either clock may have been wrong, and dropping a body cannot be undone.
    """
    old, kept, misdated = Ranges(), [], []
    future: list[tuple[int, str, str]] = []
    replay = Replays(lambda message, index: None)
    cutoff, clearly_old = timestamp(before), timestamp(before - _CLOCK_SKEW)
    latest_possible = timestamp(now + _CLOCK_SKEW)
    for index, record in records:
        if record.time > latest_possible:
            future.append((index, record.id, record.time))
        elif record.time >= cutoff:
            behind = [later for later, each in records if each.time < clearly_old]
            if behind:
                misdated.append(
                    f"Pruning stopped at record {index}, dated {record.time}, though {len(behind):,} later "
                    f"ones, from record {behind[0]}, have old dates. A worker's clock was wrong."
                )
            break
        else:
            old.add(index)
        replay.read(index, record)
        if record.event in _KEPT:
            kept.append(index)
    if old:
        kept += replay.open_indexes(clearly_old)
    if future:
        kept += _with_their_calls_and_runs(source, [record_id for _, record_id, _ in future])
        index, _, time = future[0]
        more = ""
        if len(future) > 1:
            more = f" So do {len(future) - 1:,} more."
        misdated.append(
            f"Record {index} is dated {time}, in the future: it stays, with its call or run.{more}"
        )
    return old, Ranges((index, index + 1) for index in kept), tuple(misdated)


def _with_their_calls_and_runs(source: StoreSource, ids: list[str]) -> Iterator[int]:
    """Left alone, a start would look unfinished, and an end or a grant forged."""
    for offset in range(0, len(ids), _IDS_PER_STORY):
        story = tell(source, Query(any_id=tuple(ids[offset : offset + _IDS_PER_STORY])))
        yield from (step.position for call in story.calls for step in call.steps)
        yield from (step.position for run in story.runs for step in run.steps)
