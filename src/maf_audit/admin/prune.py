"""Dropping old bodies. Their hashes stay, so every checkpoint and proof still verifies.

Whatever a later record could still name stays too: a start with no end, with the approval that it spent,
and a request that can still be answered. So the records that remain can be checked as strictly as before.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import Event, Facts, Pruning, decode, timestamp
from maf_audit.log import signing
from maf_audit.log.signing import append_endorsed
from maf_audit.log.source import Entry
from maf_audit.log.store import Store
from maf_audit.log.store_source import StoreSource
from maf_audit.log.transaction import transaction
from maf_audit.review.checks import Replay
from maf_audit.review.verify import Watch, verify
from maf_audit.tlog.ranges import Ranges

RETENTION = timedelta(days=184)
"""The longest that six calendar months can be."""

_KEPT = (Event.KEY_ROTATED, Event.LOG_PRUNED, Event.POLICY_LOADED)
_CLOCK_SKEW = timedelta(hours=1)
_RANGES_PER_RECORD = 10_000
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

    @property
    def count(self) -> int:
        return len(self.new) + len(self.left_over)


def plan(store: Store, before: datetime, *, force: bool = False, watch: Watch = iter) -> Plan:
    """What pruning would drop: records up to the first that is dated `before` or later."""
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
        old, kept = _old(watch(source.entries()), listed, before)
        tree = store.head().tree
    return Plan(before, forced, tree.size, tree.root(), Ranges(old.without(kept)), left_over, len(kept))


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
    for first, end in reversed(list(Ranges([*plan.new, *plan.left_over]))):
        for stop in range(end, first, -_ROWS_PER_TRANSACTION):
            start = max(first, stop - _ROWS_PER_TRANSACTION)
            with store.database.writing():
                store.drop_bodies(start, stop)
            yield from reversed(range(start, stop))


def _listed(source: StoreSource, prunings: Iterable[int]) -> Iterator[tuple[int, int]]:
    for index in prunings:
        terms = decode(source.body(index)).data.pruning
        assert terms  # it was verified
        yield from terms.ranges


def _old(entries: Iterable[Entry], listed: Ranges, before: datetime) -> tuple[Ranges, Ranges]:
    """The old records that no pruning has listed, and those of them that must stay."""
    old, kept = Ranges(), []
    replay = Replay(lambda message, index: None)
    records = ((index, decode(body)) for index, body, _, _ in entries if body and index not in listed)
    cutoff = timestamp(before)
    for index, record in takewhile(lambda pair: pair[1].time < cutoff, records):
        old.add(index)
        replay.read(index, record)
        if record.event in _KEPT:
            kept.append(index)
    if old:
        kept += replay.open_indexes(timestamp(before - _CLOCK_SKEW))
    return old, Ranges((index, index + 1) for index in kept)
