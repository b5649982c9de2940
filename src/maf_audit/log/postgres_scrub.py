"""Ridding PostgreSQL's files of deleted rows, while workers go on.

Only a rewrite does that: a vacuum leaves the bytes where they were. A rewrite locks the table, so the rows
of a large one first move aside, a few at a time, into a table that inherits from it. Every query finds them
there, with the same privileges and under any snapshot, so an interruption loses nothing.
"""

import time
from itertools import accumulate

from maf_audit.log.database import Database, NotScrubbed

SMALL_TABLE = 8 * 2**20
"""Bytes. Up to this size it is rewritten as it is."""
STEP = 2**20
"""The bytes that move while workers wait."""

_IMPATIENT = "SET LOCAL lock_timeout = 1000"  # a newer reader must not stop the fleet
# A scan would read all of the table's pages, however empty they are.
_BY_INDEX = "SET LOCAL enable_seqscan = off"
# Whatever may still see a row that was deleted before this transaction ID. A rewrite would copy it along.
_KEEPERS = """
    SELECT CASE WHEN datname IS NULL THEN 'a reader on a standby' ELSE 'a long transaction' END
        || ' (process ' || pid || ')'
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
        AND (age(backend_xid) > age(?::xid)
            OR age(backend_xmin) > age(?::xid) AND coalesce(datname = current_database(), true))
    UNION ALL SELECT 'a standby or its reader (replication slot ' || slot_name || ')'
    FROM pg_replication_slots WHERE age(xmin) > age(?::xid)
    UNION ALL SELECT 'the prepared transaction ' || gid
    FROM pg_prepared_xacts WHERE age(transaction) > age(?::xid)
    UNION ALL SELECT 'the setting vacuum_defer_cleanup_age'
    WHERE current_setting('vacuum_defer_cleanup_age', true)::int >= greatest(1, age(?::xid))
"""


class Scrubber:
    def __init__(self, database: Database, table: str, timeout: float) -> None:
        """`table` has a primary `key` and a `body`."""
        self._database, self._table, self._timeout = database, table, timeout
        self._aside = f"{table}_aside"

    def scrub(self, second: Database) -> None:
        """`second` is another connection to the database."""
        self._wait_for_older_snapshots()
        sql = "SELECT pg_total_relation_size(?::regclass) <= ? AND to_regclass(?) IS NULL"
        if self._database.execute(sql, (self._table, SMALL_TABLE, self._aside)) == [(True,)]:
            self._rewrite()
            return
        try:
            self._keep_others_out(second)
            self._rewrite_in_steps()
        finally:
            second.disconnect()

    def _keep_others_out(self, second: Database) -> None:
        """Or one could drop the table that another has filled. A pooler would lose a session's lock."""
        second.defer("BEGIN ISOLATION LEVEL READ COMMITTED")
        second.defer("SET LOCAL idle_in_transaction_session_timeout = 0")
        sql = f"SELECT pg_try_advisory_xact_lock({0x6D6167}, hashtext(current_schema()))"
        if second.execute(sql) != [(True,)]:
            raise NotScrubbed("another `forget`")

    def _rewrite_in_steps(self) -> None:
        table, aside, execute = self._table, self._aside, self._database.execute
        execute(
            f"CREATE TABLE IF NOT EXISTS {aside} (LIKE {table} INCLUDING INDEXES) INHERITS ({table})"
            " WITH (autovacuum_enabled = false);"  # it would keep the table from being dropped
            f" ALTER TABLE {aside} ALTER body SET STATISTICS 0"
        )
        self._wait_for_older_snapshots()  # so that no statement is under way that was planned without it
        for _ in range(2):  # the second time for what workers added meanwhile
            self._move(table, aside)
        self._wait_for_older_snapshots()
        # After this the index, by which the rewrite reads, leads to no row that has moved.
        execute(f"VACUUM (TRUNCATE false, INDEX_CLEANUP true) {table}")
        self._rewrite()
        self._move(aside, table)
        self._wait_for_older_snapshots()
        with self._database.writing():
            self._database.defer(_IMPATIENT)
            self._database.defer(f"LOCK ONLY {table}")  # first, as every query does
            if execute(f"SELECT 1 FROM {aside} LIMIT 1"):
                raise NotScrubbed("another `forget`")
            execute(f"DROP TABLE {aside}")

    def _move(self, source: str, target: str) -> None:
        """Under the write lock, or a worker's erasure could miss a row that is on its way."""
        sizes = f"SELECT key, octet_length(body) FROM ONLY {source} WHERE key > ? ORDER BY key LIMIT 500"
        move = (
            f"WITH moved AS (DELETE FROM ONLY {source} WHERE key > ? AND key <= ? RETURNING *)"
            f" INSERT INTO {target} SELECT * FROM moved ON CONFLICT DO NOTHING"
        )
        after = ""
        while rows := self._database.execute(sizes, (after,)):
            fitting = sum(total <= STEP for total in accumulate(size for _, size in rows))
            last = rows[max(1, fitting) - 1][0]
            with self._database.writing():
                self._database.defer(_BY_INDEX)
                self._database.defer(move, (after, last))
            after = last

    def _rewrite(self) -> None:
        with self._database.writing():
            self._database.defer(_IMPATIENT)
            self._database.defer(_BY_INDEX)
            # Like VACUUM FULL, which would skip a table that is not ours, with only a warning.
            self._database.execute(f"CLUSTER {self._table} USING {self._table}_pkey")

    def _wait_for_older_snapshots(self) -> None:
        [(now,)] = self._database.execute("SELECT pg_current_xact_id()::xid::text")
        deadline = time.monotonic() + self._timeout
        while keepers := self._database.execute(_KEEPERS, [now] * _KEEPERS.count("?")):
            if time.monotonic() > deadline:
                raise NotScrubbed(keepers[0][0])
            time.sleep(0.1)
