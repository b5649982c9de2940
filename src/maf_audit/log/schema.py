"""The store's tables, format 1. The SQL is the same for both databases."""

from maf_audit.evidence.record import Lookup

ID_COLUMNS = ("id", "run_id", "trace_id", "session_id", "call_id", "occurrence_id", "request_id")
LOOKUP_COLUMNS = ", ".join(Lookup._fields)

STORED_LEVEL = 6
"""Subtrees from this level up are stored. Smaller ones are cheaper to rebuild from their leaves."""

SCHEMA = (
    """CREATE TABLE maf_audit_head (
        format INTEGER NOT NULL, verifier TEXT NOT NULL, secret_id TEXT NOT NULL,
        size {index} NOT NULL, frontier {bytes} NOT NULL)""",
    # A pruned record keeps its index and hash alone.
    "CREATE TABLE maf_audit_records (idx {index} PRIMARY KEY, hash {bytes} NOT NULL, "
    + "".join(f"{column} TEXT, " for column in Lookup._fields)
    + "body {bytes})",
    *(
        f"CREATE INDEX maf_audit_by_{column} ON maf_audit_records ({column}) WHERE {column} IS NOT NULL"
        for column in ID_COLUMNS
    ),
    """CREATE TABLE maf_audit_subtrees (
        level INTEGER, idx {index}, hash {bytes} NOT NULL, PRIMARY KEY (level, idx))""",
    "CREATE TABLE maf_audit_checkpoints (size {index} PRIMARY KEY, time TEXT NOT NULL, note TEXT NOT NULL)",
    "CREATE TABLE maf_audit_policies (version TEXT PRIMARY KEY, record_id TEXT NOT NULL)",
    # Rows are never deleted: a spent approval must stay spent.
    "CREATE TABLE maf_audit_approvals (key TEXT PRIMARY KEY, state TEXT NOT NULL, body {bytes} NOT NULL)",
    "CREATE INDEX maf_audit_open ON maf_audit_approvals (key) WHERE state IN ('pending', 'granted')",
)
