"""An operator's halt, and what it comes too late for. It needs no key, so that it works in an emergency."""

import difflib
import logging
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import TERMINALS, Event
from maf_audit.evidence.facts import Halt
from maf_audit.evidence.record import Record
from maf_audit.log.database import Location
from maf_audit.log.journal import Journal
from maf_audit.log.signing import open_existing
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store
from maf_audit.review.sources import find_records
from maf_audit.state import halts
from maf_audit.state.commit import commit_blocking
from maf_audit.state.logs import CommandLog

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
    with open_existing(location) as store:
        return commit_blocking(
            CommandLog(store), partial(halts.halt, terms=terms, actor=actor, reason=reason)
        )


def lift(location: Location, halt_id: str, actor: str) -> halts.Halts:
    """Returns the halts that are still in force."""
    with open_existing(location) as store:
        return commit_blocking(CommandLog(store), partial(halts.lift, halt_id=halt_id, actor=actor))


def survey(store: Store, terms: Halt) -> Survey:
    """It reads the whole log's lookup columns, so put the halt in force first."""
    warnings = (*_unknown_tools(store, terms), *_unknown_callers(store, terms))
    return Survey(tuple(start for start in _unfinished(store) if halts.covers(terms, start.data)), warnings)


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


def _unknown_tools(store: Store, terms: Halt) -> Iterator[str]:
    known = store.tools() if terms.tools else []
    for pattern in terms.tools:
        if not any(fnmatchcase(tool, pattern) for tool in known):
            yield _unknown("tool", pattern, known)


def _unknown_callers(store: Store, terms: Halt) -> Iterator[str]:
    """No column holds these, so it reads the starts of runs until it has met both."""
    unmet = {kind: name for kind, name in (("agent", terms.agent), ("tenant", terms.tenant)) if name}
    known: dict[str, set[str]] = {"agent": set(), "tenant": set()}
    if not unmet:
        return
    for step in find_records(StoreSource(store), Query(equal={"event": Event.RUN_STARTED})):
        agent, host = step.record.data.agent, step.record.data.host
        if agent and agent.name:
            known["agent"].add(agent.name)
        if agent and agent.id == terms.agent:  # the others are not kept: MAF makes one for each instance
            unmet.pop("agent", None)
        if host and host.tenant:
            known["tenant"].add(host.tenant)
        if all(name in known[kind] for kind, name in unmet.items()):
            return
    yield from (_unknown(kind, name, known[kind]) for kind, name in unmet.items() if name not in known[kind])


def _unknown(kind: str, name: str, known: Iterable[str]) -> str:
    folded = {each.casefold(): each for each in sorted(known)}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    advice = "Check its spelling and its case."
    if nearest:
        advice = f"The nearest is {folded[nearest[0]]}."
    return f"No {kind} that the log knows matches {name}. {advice}"


def _unfinished(store: Store) -> Iterator[Record]:
    source = StoreSource(store)
    for run_id in store.runs_with_open_calls():
        records = [step.record for step in find_records(source, Query(equal={"run_id": run_id}))]
        ended = {record.data.start_id for record in records if record.event in TERMINALS}
        yield from (each for each in records if each.event == Event.TOOL_STARTED and each.id not in ended)
