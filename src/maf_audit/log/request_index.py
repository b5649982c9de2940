"""The index by which approval requests are listed. It is derived from their rows, in the same transaction.

It only says where to look: nothing is allowed on its word. People, tenants and sessions are there as digests.
"""

from collections.abc import Collection
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.identity import fingerprint, person
from maf_audit.evidence.record import Record
from maf_audit.log.database import Database
from maf_audit.log.schema import Table

NO_TENANT = ""

_TABLE = Table.REQUEST_INDEX
# A request has an entry for each audience, so that every page is read from the start of a few ranges.
_ALL, _ANY_ROLE, _ROLE, _UNLISTED = "all", "any role", "role:", "unlisted"
_PAGE = 200
_COLUMNS_IN_FORMAT_2 = 10


class Stage(StrEnum):
    PENDING = "pending"
    ANSWERED = "answered"
    """It takes no more votes, and no run has heard so yet."""
    DONE = "done"


class Selection(NamedTuple):
    """None matches all."""

    stages: Collection[Stage] = tuple(Stage)
    state: str | None = None
    roles: Collection[str] | None = None
    tenant: str | None = None
    """Its fingerprint, or `NO_TENANT`."""
    tool: str | None = None
    user: str | None = None
    session_id: str | None = None
    answered_by: str | None = None
    since: str | None = None
    until: str | None = None
    """With `since`, the times between which it was settled. `until` is exclusive."""
    by_answer: bool = False
    """Whether positions go by when a request was settled, and not by when it was made."""


Position = tuple[str, str]
"""When a request was made or settled, and its key."""


class _Closed(msgspec.Struct):
    at: str
    keeps_call_until: str | None = None


class _Row(msgspec.Struct):
    """What the index reads of a `state.approvals.request.Request`."""

    request: Record
    tenant: str | None = None
    state: str = "pending"
    session_still_waits: bool = msgspec.field(name="unheard", default=False)
    answer: Record | None = None
    votes: tuple[Record, ...] = ()
    closed: _Closed | None = None

    @property
    def settled(self) -> str | None:
        """When it got its answer, or closed with none. Older formats did not keep the latter."""
        if self.state == "pending":
            return None
        if self.answer:
            return self.answer.time
        if self.closed:
            return self.closed.at
        return self.request.time

    @property
    def answerers(self) -> str | None:
        approvals = [record.data.approval for record in (*self.votes, self.answer) if record]
        names = {person(approval.approver) for approval in approvals if approval and approval.approver}
        return " ".join(sorted(map(fingerprint, names))) or None


_decode = msgspec.json.Decoder(_Row).decode


def update(database: Database, key: str, body: bytes) -> None:
    database.defer(f"DELETE FROM {_TABLE} WHERE key = ?", (key,))
    _insert(database, _entries(key, body))


def _insert(database: Database, entries: list[tuple[str | None, ...]]) -> None:
    if entries:
        values = ", ".join([f"({', '.join('?' * len(entries[0]))})"] * len(entries))
        database.defer(f"INSERT INTO {_TABLE} VALUES {values}", list(chain.from_iterable(entries)))


def build(database: Database) -> None:
    """Index a store's requests anew."""
    database.execute(f"DELETE FROM {_TABLE}")
    sql = f"SELECT key, body FROM {Table.APPROVALS} WHERE key > ? ORDER BY key LIMIT {_PAGE}"
    after = ""
    while rows := database.execute(sql, (after,)):
        _insert(database, [entry for key, body in rows for entry in _entries(key, body)])
        after = rows[-1][0]


def first_difference(database: Database, store_format: int) -> str | None:
    """The key of a request whose entries are not what its row makes them, if there is one."""
    rows_sql = f"SELECT key, body FROM {Table.APPROVALS} WHERE key > ? ORDER BY key LIMIT {_PAGE}"
    entries_sql = f"SELECT * FROM {_TABLE} WHERE key > ? AND key <= ?"
    width = _COLUMNS_IN_FORMAT_2 if store_format == 2 else None
    after = ""
    while rows := database.execute(rows_sql, (after,)):
        last = rows[-1][0]
        expected = {entry[:width] for key, body in rows for entry in _entries(key, body)}
        differing = expected.symmetric_difference(database.execute(entries_sql, (after, last)))
        if differing:
            return min(str(entry[0]) for entry in differing)
        after = last
    [(stray,)] = database.execute(f"SELECT min(key) FROM {_TABLE} WHERE key > ?", (after,))
    if stray is None:
        return None
    return str(stray)


def page(
    database: Database, wanted: Selection, after: Position | None, limit: int, *, newest_first: bool
) -> list[Position]:
    where, ranges = _ranges(wanted, after, newest_first=newest_first)
    time, way = _time_column(wanted), "DESC" if newest_first else "ASC"
    if wanted.by_answer:
        where += " AND settled IS NOT NULL"  # only these are in its index
    sql = f"SELECT {time}, key FROM {_TABLE} WHERE {where} ORDER BY {time} {way}, key {way} LIMIT {limit:d}"
    found = {(at, key) for values in ranges for at, key in database.execute(sql, values)}
    return sorted(found, reverse=newest_first)[:limit]


def count(database: Database, wanted: Selection, after: Position | None, *, newest_first: bool) -> int:
    """How many requests `page` would give with no limit."""
    where, ranges = _ranges(wanted, after, newest_first=newest_first)
    sql = f"SELECT audiences, count(*) FROM {_TABLE} WHERE {where} GROUP BY audiences"
    # A request for two of the roles is in two ranges, but in the same group, and each group counts once.
    groups = {}
    for stage, *values in ranges:
        for audiences, size in database.execute(sql, [stage, *values]):
            groups[stage, audiences] = size
    return sum(groups.values())


def _time_column(wanted: Selection) -> str:
    if wanted.by_answer:
        return "settled"
    return "asked"


def _ranges(wanted: Selection, after: Position | None, *, newest_first: bool) -> tuple[str, list[list[str]]]:
    """A condition, and its values for each stage and audience."""
    conditions = {
        "tenant = ?": wanted.tenant,
        "state = ?": wanted.state,
        "tool = ?": wanted.tool,
        "requester = ?": None if wanted.user is None else fingerprint(person(wanted.user)),
        "session = ?": None if wanted.session_id is None else fingerprint(wanted.session_id),
        "answerers LIKE ?": wanted.answered_by and f"%{fingerprint(person(wanted.answered_by))}%",
        "settled >= ?": wanted.since,
        "settled < ?": wanted.until,
    }
    where = ["stage = ?", "audience = ?", *(sql for sql, value in conditions.items() if value is not None)]
    values = [value for value in conditions.values() if value is not None]
    if after:
        where.append(f"({_time_column(wanted)}, key) {'<' if newest_first else '>'} (?, ?)")
        values += after
    if wanted.roles is None:
        audiences = [_ALL]
    else:
        audiences = [_ANY_ROLE, *{_ROLE + role for role in wanted.roles}]
    ranges = [[stage.value, audience, *values] for stage in wanted.stages for audience in audiences]
    return " AND ".join(where), ranges


def next_due(database: Database, limit: int) -> list[tuple[str, str]]:
    """The time and the key of the requests that are next to expire, or to have their call erased."""
    return database.execute(
        f"SELECT due, key FROM {_TABLE} WHERE due IS NOT NULL ORDER BY due LIMIT {limit:d}"
    )


def _entries(key: str, body: bytes) -> list[tuple[str | None, ...]]:
    try:
        row = _decode(body)
    except (ValueError, TypeError, RecursionError):  # `verify` reports a damaged row
        return []
    record, facts = row.request, row.request.data
    if record.event != Event.APPROVAL_REQUESTED or facts.approval is None:
        return []
    is_open, terms = row.state in ("pending", "granted"), facts.approval
    if row.state == "pending":
        stage = Stage.PENDING
    elif (is_open and not terms.waits) or row.session_still_waits:
        stage = Stage.ANSWERED
    else:
        stage = Stage.DONE
    roles = {_ROLE + each.role if each.role else _ANY_ROLE for each in terms.approvers} or {_ANY_ROLE}
    if terms.request_id:
        audiences = [_ALL, *sorted(roles)]
    else:
        audiences = [_UNLISTED]
    user, gap = terms.requester or (facts.host and facts.host.user), facts.gaps.get("session_id")
    session = gap.sha256 if gap else None
    if record.session_id:
        session = fingerprint(record.session_id)
    shared = (
        *(stage.value, row.tenant or NO_TENANT, record.time, row.state, facts.tool),
        fingerprint(person(user)) if user else None,
        session,
    )
    due = terms.expires if is_open else None
    if row.closed:
        due = row.closed.keeps_call_until
    since_format_3 = ("\n".join(audiences), row.settled, row.answerers)
    return [
        (key, audience, *shared, due if audience == audiences[0] else None, *since_format_3)
        for audience in audiences
    ]
