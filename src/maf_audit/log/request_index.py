"""The index by which approval requests are listed. It is derived from their rows, in the same transaction.

It only says where to look: nothing is allowed on its word. People, tenants and sessions are there as digests.
"""

from collections.abc import Collection
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

import msgspec

from maf_audit.evidence.identity import fingerprint, person
from maf_audit.evidence.record import Event, Record
from maf_audit.log.database import Database
from maf_audit.log.schema import Table

NO_TENANT = ""

_TABLE = Table.REQUEST_INDEX
# A request has an entry for each audience, so that every page is read from the start of a few ranges.
_ALL, _ANY_ROLE, _ROLE, _UNLISTED = "all", "any role", "role:", "unlisted"
_PAGE = 200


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


Position = tuple[str, str]
"""When a request was made, and its key."""


class _Row(msgspec.Struct):
    """What the index reads of a `state.approvals.table.Request`."""

    request: Record
    tenant: str | None = None
    state: str = "pending"
    session_still_waits: bool = msgspec.field(name="unheard", default=False)


_decode = msgspec.json.Decoder(_Row).decode


def update(database: Database, key: str, body: bytes) -> None:
    database.defer(f"DELETE FROM {_TABLE} WHERE key = ?", (key,))
    _insert(database, _entries(key, body))


def _insert(database: Database, entries: list[tuple[str | None, ...]]) -> None:
    if entries:
        values = ", ".join([f"({', '.join('?' * len(entries[0]))})"] * len(entries))
        database.defer(f"INSERT INTO {_TABLE} VALUES {values}", list(chain.from_iterable(entries)))


def build(database: Database) -> None:
    """Index the requests of a store that had no index."""
    sql = f"SELECT key, body FROM {Table.APPROVALS} WHERE key > ? ORDER BY key LIMIT {_PAGE}"
    after = ""
    while rows := database.execute(sql, (after,)):
        _insert(database, [entry for key, body in rows for entry in _entries(key, body)])
        after = rows[-1][0]


def first_difference(database: Database) -> str | None:
    """The key of a request whose entries are not what its row makes them, if there is one."""
    rows_sql = f"SELECT key, body FROM {Table.APPROVALS} WHERE key > ? ORDER BY key LIMIT {_PAGE}"
    entries_sql = f"SELECT * FROM {_TABLE} WHERE key > ? AND key <= ?"
    after = ""
    while rows := database.execute(rows_sql, (after,)):
        last = rows[-1][0]
        expected = {entry for key, body in rows for entry in _entries(key, body)}
        if differing := expected.symmetric_difference(database.execute(entries_sql, (after, last))):
            return min(str(entry[0]) for entry in differing)
        after = last
    [(stray,)] = database.execute(f"SELECT min(key) FROM {_TABLE} WHERE key > ?", (after,))
    return None if stray is None else str(stray)


def page(
    database: Database, wanted: Selection, after: Position | None, limit: int, *, newest_first: bool
) -> list[Position]:
    equal = {
        "tenant": wanted.tenant,
        "state": wanted.state,
        "tool": wanted.tool,
        "requester": None if wanted.user is None else fingerprint(person(wanted.user)),
        "session": None if wanted.session_id is None else fingerprint(wanted.session_id),
    }
    where = "".join(f" AND {column} = ?" for column, value in equal.items() if value is not None)
    values = [value for value in equal.values() if value is not None]
    if after:
        where, values = f"{where} AND (asked, key) {'<' if newest_first else '>'} (?, ?)", [*values, *after]
    order = "asked DESC, key DESC" if newest_first else "asked, key"
    sql = (
        f"SELECT asked, key FROM {_TABLE} WHERE stage = ? AND audience = ?{where}"
        f" ORDER BY {order} LIMIT {limit:d}"
    )
    audiences = [_ALL] if wanted.roles is None else [_ANY_ROLE, *{_ROLE + role for role in wanted.roles}]
    found = {
        (asked, key)
        for stage in wanted.stages
        for audience in audiences
        for asked, key in database.execute(sql, [stage.value, audience, *values])
    }
    return sorted(found, reverse=newest_first)[:limit]


def next_due(database: Database, limit: int) -> list[tuple[str, str]]:
    """The expiry and the key of the open requests that expire first."""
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
    audiences = [_ALL, *roles] if terms.request_id else [_UNLISTED]
    user, gap = terms.requester or (facts.host and facts.host.user), facts.gaps.get("session_id")
    shared = (
        *(stage.value, row.tenant or NO_TENANT, record.time, row.state, facts.tool),
        fingerprint(person(user)) if user else None,
        fingerprint(record.session_id) if record.session_id else gap.sha256 if gap else None,
    )
    return [
        (key, audience, *shared, terms.expires if is_open and audience == audiences[0] else None)
        for audience in audiences
    ]
