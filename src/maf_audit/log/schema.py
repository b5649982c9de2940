"""The store's tables, and what each format changed. The SQL is the same for both databases.

`{bytes}`, `{index}`, `{key}` and `{clustered}` stand for what each database calls them. SQLite skips a
statement marked `{if_postgres}`.
"""

from enum import StrEnum

from maf_audit.evidence.record import FORMAT as FORMAT
from maf_audit.evidence.record import Lookup


class Table(StrEnum):
    """The tables beside the tree."""

    APPROVALS = "maf_audit_approvals"
    POLICIES = "maf_audit_policy_versions"
    HALTS = "maf_audit_halts"
    PASSKEYS = "maf_audit_passkeys"
    MEMORY = "maf_audit_memory"
    TOTALS = "maf_audit_shares"
    FORMER_TOTALS = "maf_audit_former_shares"
    TOOLS = "maf_audit_tools"
    LAGS = "maf_audit_lags"
    RESTORES = "maf_audit_restores"
    SEALED = "maf_audit_sealed"
    SIGN_OUTS = "maf_audit_sign_outs"
    REQUEST_INDEX = "maf_audit_requests"


ID_COLUMNS = ("id", "run_id", "trace_id", "session_id", "call_id", "occurrence_id", "request_id")
LOOKUP_COLUMNS = ", ".join(Lookup._fields)

STORED_LEVEL = 6
"""Subtrees from this level up are stored. Smaller ones are cheaper to rebuild from their leaves."""

BLOCK = 512
"""IDs are indexed for this many records at a time, by the commit that completes the block.

So most commits touch no index, an ID that recurs in a block has one entry, and a lookup reads the
blocks that the index names and the newest, unfinished one.
"""

RECORD_KEY = 12
"""A record's own ID is indexed by this much of its start. Neighbours share that: it is the time to 16 ms."""


def _state_table(table: Table) -> str:
    return f"CREATE TABLE {table} (key TEXT PRIMARY KEY, state TEXT NOT NULL, body {{bytes}} NOT NULL)"


SINCE_1 = (
    """CREATE TABLE maf_audit_head (
        format INTEGER NOT NULL, verifier TEXT NOT NULL, secret_id TEXT NOT NULL,
        size {index} NOT NULL, frontier {bytes} NOT NULL)""",
    # A pruned record keeps its index and hash alone.
    "CREATE TABLE maf_audit_records (idx {index} PRIMARY KEY, hash {bytes} NOT NULL, "
    + "".join(f"{column} TEXT, " for column in Lookup._fields)
    + "body {bytes})",
    """CREATE TABLE maf_audit_subtrees (
        level INTEGER, idx {index}, hash {bytes} NOT NULL, PRIMARY KEY (level, idx))""",
    "CREATE TABLE maf_audit_checkpoints (size {index} PRIMARY KEY, time TEXT NOT NULL, note TEXT NOT NULL)",
    # Rows are never deleted: a spent approval must stay spent.
    _state_table(Table.APPROVALS),
    "CREATE INDEX maf_audit_open ON maf_audit_approvals (key) WHERE state IN ('pending', 'granted')",
)

SINCE_2 = (
    # Which blocks have which IDs.
    "CREATE TABLE maf_audit_ids (key {key}, block {index}, PRIMARY KEY (key, block)) {clustered}",
    _state_table(Table.POLICIES),
    _state_table(Table.HALTS),
    _state_table(Table.PASSKEYS),
    # See `totals`.
    """CREATE TABLE maf_audit_shares (
        key {key}, taken {index}, lasts {index} NOT NULL, start_id TEXT NOT NULL,
        opening TEXT NOT NULL, closing TEXT NOT NULL, PRIMARY KEY (key, taken)) {clustered}""",
    """CREATE TABLE maf_audit_sealed (
        key {key} PRIMARY KEY, record_id {key} NOT NULL, user_digest TEXT, session_digest TEXT,
        body {bytes} NOT NULL)""",
    "CREATE INDEX maf_audit_sealed_by_record ON maf_audit_sealed (record_id)",
    # The planner's statistics would keep samples of the values, past their erasure.
    "{if_postgres} ALTER TABLE maf_audit_sealed ALTER body SET STATISTICS 0",
    # See `request_index`.
    """CREATE TABLE maf_audit_requests (
        key {key}, audience {key}, stage {key} NOT NULL, tenant {key} NOT NULL, asked {key} NOT NULL,
        state TEXT NOT NULL, tool TEXT, requester TEXT, session TEXT, due {key},
        PRIMARY KEY (key, audience)) {clustered}""",
    "CREATE INDEX maf_audit_requests_by_tenant ON maf_audit_requests (stage, audience, tenant, asked, key)",
    "CREATE INDEX maf_audit_requests_by_time ON maf_audit_requests (stage, audience, asked, key)",
    "CREATE INDEX maf_audit_requests_by_due ON maf_audit_requests (due) WHERE due IS NOT NULL",
)

# A new log and a migrated one both run these, so a table that starts empty needs only its line here.
SINCE_3 = (
    _state_table(Table.TOOLS),
    # See `request_index`.
    "ALTER TABLE maf_audit_requests ADD COLUMN audiences {key}",
    "ALTER TABLE maf_audit_requests ADD COLUMN settled {key}",
    "ALTER TABLE maf_audit_requests ADD COLUMN answerers TEXT",
    "CREATE INDEX maf_audit_requests_to_count ON maf_audit_requests (stage, audience, tenant, audiences)",
    """CREATE INDEX maf_audit_requests_by_answer ON maf_audit_requests (stage, audience, tenant, settled, key)
        WHERE settled IS NOT NULL""",
    # The last share that format 2 took under each key. See `totals.total_before_format_3`.
    "CREATE TABLE maf_audit_former_shares (key {key} PRIMARY KEY, taken {index} NOT NULL)",
    _state_table(Table.MEMORY),
    # See `lags`.
    """CREATE TABLE maf_audit_lags (
        key {key}, dated {index}, taken {index} NOT NULL, record_id TEXT NOT NULL,
        PRIMARY KEY (key, dated)) {clustered}""",
    _state_table(Table.RESTORES),
    _state_table(Table.SIGN_OUTS),
)

_CREATED = (SINCE_1, SINCE_2, SINCE_3)

ONLY_IN_1 = (
    *(f"DROP INDEX IF EXISTS maf_audit_by_{column}" for column in ID_COLUMNS),
    "DROP TABLE maf_audit_policies",
)


def has_table(form: int, table: Table) -> bool:
    """Whether a store of this format has `table`."""
    return any(f"CREATE TABLE {table} (" in statement for added in _CREATED[:form] for statement in added)


def index_block(block: int) -> str:
    return f"INSERT INTO maf_audit_ids SELECT DISTINCT key, {block:d} FROM ({mentions(block)}) AS mentions"


def mentions(block: int) -> str:
    """A query for the `idx` of each record in a block, with each `key` that should lead a lookup to it."""
    # The limit keeps a planner that has no statistics from taking this for a large job.
    records = (
        f"SELECT idx, substr(id, 1, {RECORD_KEY}) AS id, {', '.join(ID_COLUMNS[1:])} FROM maf_audit_records"
        f" WHERE idx >= {block * BLOCK:d} AND idx < {(block + 1) * BLOCK:d} ORDER BY idx LIMIT {BLOCK}"
    )
    return f"WITH records AS MATERIALIZED ({records}) " + " UNION ALL ".join(
        f"SELECT {column} AS key, idx FROM records WHERE {column} IS NOT NULL" for column in ID_COLUMNS
    )
