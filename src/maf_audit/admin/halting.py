"""An operator's halt, and what it comes too late for. It needs no key, so that it works in an emergency."""

import logging
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import TERMINALS, Event, Facts, Halt, Record, untraced
from maf_audit.log.change import HALTS_KEY, Table
from maf_audit.log.database import Location
from maf_audit.log.journal import Journal
from maf_audit.log.signing import open_existing
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store
from maf_audit.log.transaction import transaction
from maf_audit.review.sources import find_records
from maf_audit.state.halts import InForce, covers

logger = logging.getLogger("maf_audit")


class Survey(NamedTuple):
    running: tuple[Record, ...]
    """The starts that the halt covers and that have no end: they are under way, or their worker died."""
    warnings: tuple[str, ...]


class HaltId(str):
    """What `Governance.halt` returns: the halt's ID, which also tells what was already running."""

    running: tuple[Record, ...] | None = None
    """The `tool.started` records that it covers and that have no end. None if they could not be read."""


def halt(location: Location, terms: Halt, actor: str, reason: str) -> str:
    facts = Facts(halt=terms, actor=actor, reason=reason, gaps={})
    return _change(location, Event.LOG_HALTED, lambda _: facts).id


def lift(location: Location, halt_id: str, actor: str) -> InForce:
    """Returns the halts that are still in force."""
    _change(location, Event.LOG_LIFTED, lambda current: current.lifting(halt_id, actor))
    with open_existing(location) as store:
        return in_force(store)


def in_force(store: Store) -> InForce:
    return InForce.decode(store.row(Table.HALTS, HALTS_KEY) if store.head().format > 1 else None)


def survey(store: Store, terms: Halt) -> Survey:
    """It reads the whole log's lookup columns, so put the halt in force first."""
    known = store.tools()
    warnings = tuple(
        f"No tool that the log knows matches {pattern}. Check its spelling and its case."
        for pattern in terms.tools
        if not any(fnmatchcase(tool, pattern) for tool in known)
    )
    return Survey(tuple(start for start in _unfinished(store) if covers(terms, start.data)), warnings)


def surveyed(journal: Journal, halt_id: str, terms: Halt) -> HaltId:
    """The survey for an application, which must get the halt's ID whatever else fails."""
    result = HaltId(halt_id)
    try:
        result.running, warnings = journal.query(lambda store: survey(store, terms))
    except AuditError as error:
        warnings = (f"The halt is in force, but the calls that were running could not be read: {error}",)
    for warning in warnings:
        logger.warning("%s", warning)
    return result


def _unfinished(store: Store) -> Iterator[Record]:
    source = StoreSource(store)
    for run_id in store.runs_with_open_calls():
        records = [step.record for step in find_records(source, Query(equal={"run_id": run_id}))]
        ended = {record.data.start_id for record in records if record.event in TERMINALS}
        yield from (each for each in records if each.event == Event.TOOL_STARTED and each.id not in ended)


def _change(location: Location, event: Event, facts: Callable[[InForce], Facts]) -> Record:
    with open_existing(location) as store, transaction(store) as txn:
        if txn.head.format == 1:
            raise AuditError(
                f"Nothing was changed: {store.database.name} has format 1, whose workers know no halts. "
                "Stop them, or upgrade them."
            )
        current = InForce.decode(txn.row(Table.HALTS, HALTS_KEY))
        record = txn.append(untraced(event, facts(current)))
        txn.set_row(current.after(record).row())
    return record
