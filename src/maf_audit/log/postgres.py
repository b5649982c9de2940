"""PostgreSQL as the database: one log for a fleet.

Small statements travel several to a message, with their values quoted by libpq, and records as one array for
each column. The server reads all of a message before it runs any of it, so the idle timeout covers a worker
that freezes as it sends, which it would not in a pipeline or a COPY. No setting that matters outlives its
transaction, so a pooler may give each transaction another connection.
"""

import math
import re
import struct
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg.adapt import Dumper, Transformer
from psycopg.conninfo import conninfo_to_dict

from maf_audit.log.database import (
    DEFAULT_LOG,
    Access,
    NotScrubbed,
    Password,
    Rejected,
    Rows,
    Statement,
    StoreError,
)
from maf_audit.log.postgres_scrub import Scrubber
from maf_audit.log.schema import Table

# An advisory lock for each schema. It works before any table exists.
_WRITE_LOCK = f"{0x6D6166}, hashtext(coalesce(current_schema(), ''))"
# Each statement must see what the lock's last holder committed, whatever the server's default.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_DURABLE = (
    "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"
)
_REJECTED = ("22", "23514", "54", "P0001")  # SQLSTATEs: bad data, a check, a size limit, a trigger
_TRANSIENT = ("08", "40", "55P03", "57")  # SQLSTATEs: connection, rollback, lock timeout, shutdown or cancel
# No idle timeout covers a host that vanishes halfway through a statement. By default the server would
# keep its lock, and so stop the fleet, for two hours.
_PROBE_CLIENT = "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 5"

# A row that names its own transaction, table and database. A restored dump gives it others. A physical
# copy, such as a standby, keeps them.
_HOME = (
    f"convert_to(concat_ws(' ', {{transaction}}, '{Table.RESTORES}'::regclass::oid,"
    " (SELECT oid FROM pg_database WHERE datname = current_database())), 'UTF8')"
)

_length = struct.Struct(">i").pack
_NULL = _length(-1)


class _Connection(psycopg.Connection[Any]):
    """Gives up on a silent server. TCP never would, since a frozen server's kernel still acknowledges."""

    patience = math.inf

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until(gen, time.monotonic() + self.patience), *args, **kwargs)

    @staticmethod
    def _until(steps: Generator[Any, Any, Any], deadline: float) -> Generator[Any, Any, Any]:
        try:
            awaited = next(steps)
            while time.monotonic() < deadline:
                awaited = steps.send((yield awaited))
        except StopIteration as done:
            return done.value
        raise psycopg.errors.ConnectionTimeout("the server does not answer")


class _Array(bytes):
    """An array in PostgreSQL's binary form. psycopg makes the same of a list, at three times the cost."""


class _ArrayDumper(Dumper):
    format = psycopg.pq.Format.BINARY

    def dump(self, obj: _Array) -> bytes:
        return obj


def _unnest(rows: Rows) -> Statement:
    """`rows` as a table. A column holds integers, or bytes, or else text and nulls."""
    arrays, casts = [], []
    for column in zip(*rows, strict=True):
        if type(column[0]) is int:
            kind, items = "int8", [struct.pack(">iq", 8, value) for value in column]
        elif type(column[0]) is bytes:
            kind, items = "bytea", [_length(len(value)) + value for value in column]
        else:
            kind = "text"
            items = [_NULL if text is None else _length(len(data := text.encode())) + data for text in column]
        # One dimension, which may hold nulls, of this type and length, counted from 1.
        header = struct.pack(">5i", 1, 1, psycopg.postgres.types[kind].oid, len(column), 1)
        arrays.append(_Array(b"".join([header, *items])))
        casts.append(f"%b::{kind}[]")
    return f"unnest({', '.join(casts)})", arrays


class Postgres:
    def __init__(self, url: str, access: Access, timeout: float, password: Password | None = None) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            given = None
        # An unescaped character shifts part of the password into a field that errors would quote.
        address = ""
        if given:
            address = f"{given.get('host', '')}{given.get('dbname', '')}"
        if given is None or "@" in address or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
            raise StoreError("The PostgreSQL URL is malformed. Percent-encode any @ : / ? % in its password.")
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.default_key_file = DEFAULT_LOG.with_name("postgres.key")
        self._timeout, self._password = timeout, password
        self._another = partial(Postgres, url, access, timeout, password)
        self._connection: _Connection | None = None
        self._quoting = Transformer()
        self._deferred: list[Statement] = []
        self._access = access
        is_worker = access in ("append", "create")
        seconds = max(2, math.ceil(timeout))
        # An operator's query or pruning may take long. A worker's statement waits for the lock at most.
        self._patience = seconds + 1 if is_worker else math.inf
        # Under a worker's default timeout, so that the others' runs outlast one that froze.
        self._idle_limit = 5000 if is_worker else max(5, seconds) * 1000
        self._settings: dict[str, Any] = {
            "application_name": "maf-audit",
            "client_encoding": "utf8",
            "connect_timeout": seconds,
            "keepalives_idle": seconds,
            "keepalives_interval": 1,
            "tcp_user_timeout": seconds * 1000,
            # A writer is refused by a standby at once, and finds the primary among several hosts.
            "target_session_attrs": "any" if access == "read" else "read-write",
            **given,
        }

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._send([(sql, parameters)])[0]

    def defer(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self._deferred.append((sql, parameters))

    def insert(self, table: str, rows: Rows) -> None:
        source, arrays = _unnest(rows)
        with self._connected() as connection:
            connection.execute(f"INSERT INTO {table} SELECT * FROM {source}", arrays)

    def tables(self) -> set[str]:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return {name for (name,) in self.execute(sql) if name.startswith("maf_audit_")}

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.execute(
                statement.format(
                    bytes="BYTEA", index="BIGINT", key='TEXT COLLATE "C"', clustered="", if_postgres=""
                )
            )

    @contextmanager
    def writing(self, *queries: Statement) -> Iterator[list[list[Any]]]:
        with self._closing_on_error():
            self.defer(_BEGIN)
            self.defer(f"SET LOCAL lock_timeout = {max(1, round(self._timeout * 1000))}")
            # A worker that freezes while it holds the lock must not stop the fleet.
            self.defer(f"SET LOCAL idle_in_transaction_session_timeout = {self._idle_limit}")
            self.defer(f"SELECT {_DURABLE}, pg_advisory_xact_lock({_WRITE_LOCK})")
            yield self._send(queries)
            self.execute("COMMIT")

    def insert_if(self, update: Statement, table: str, rows: Rows) -> bool:
        source, arrays = _unnest(rows)
        sql = (
            f"WITH moved AS ({update[0].replace('?', '%s')} AND pg_try_advisory_xact_lock({_WRITE_LOCK})"
            f" RETURNING {_DURABLE}) INSERT INTO {table} SELECT new.* FROM {source} AS new, moved"
        )
        with self._closing_on_error(), self._connected() as connection:
            return connection.execute(sql, [*update[1], *arrays]).rowcount > 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._closing_on_error():
            self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield
            self.execute("COMMIT")

    def tidy(self) -> None:
        """The server does its own."""

    def scrub(self, table: str) -> None:
        try:
            Scrubber(self, table, self._timeout).scrub(self._another())
        except StoreError as error:
            if error.transient:  # most likely the wait for the table's lock
                raise NotScrubbed(f"a reader or an outage ({error})") from None
            raise

    def repack(self, table: str, where: str, parameters: Sequence[Any]) -> None:
        """An update writes a new row, and the server's vacuum frees the old one."""

    def is_copy(self) -> bool:
        return self._is_original_database() == [(False,)]

    def claim(self) -> None:
        if self._is_original_database() != [(True,)]:
            stamp = _HOME.format(transaction="pg_current_xact_id()::xid")
            self.execute(
                f"INSERT INTO {Table.RESTORES} VALUES ('home', 'home', {stamp})"
                " ON CONFLICT (key) DO UPDATE SET body = excluded.body"
            )

    def _is_original_database(self) -> list[Any]:
        stamp = _HOME.format(transaction="xmin")
        return self.execute(f"SELECT body = {stamp} FROM {Table.RESTORES} WHERE key = 'home'")

    def add_mark(self, mark: str) -> None:
        """As a row, since a worker's own disk may not outlive it."""
        with self.writing():
            self.defer(f"INSERT INTO {Table.RESTORES} VALUES (?, 'seen', '') ON CONFLICT DO NOTHING", (mark,))

    def marks(self) -> list[str]:
        return [key for (key,) in self.execute(f"SELECT key FROM {Table.RESTORES} WHERE state = 'seen'")]

    def drop_marks(self, marks: Sequence[str]) -> None:
        """A mark's row has taken another state by now."""

    def disconnect(self) -> None:
        connection, self._connection, self._deferred = self._connection, None, []
        if connection:
            connection.close()

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.disconnect()  # rolls back, and cannot hang as ROLLBACK on a dead server would
            raise

    def _send(self, statements: Sequence[Statement]) -> list[list[Any]]:
        """The rows of each statement, after one trip that also carries what was deferred."""
        deferred, self._deferred = self._deferred, []
        with self._connected() as connection:
            cursor = connection.execute(
                b";".join(map(self._fill_in, (*deferred, *statements))), prepare=False
            )
            for _ in deferred:
                cursor.nextset()
            results = []
            for _ in statements:
                results.append(cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else [])
                cursor.nextset()
            return results

    @contextmanager
    def _connected(self) -> Iterator[_Connection]:
        try:
            yield self._connection or self._connect()
        except psycopg.Error as error:
            state = error.sqlstate or ""
            cause = f"{self.name}: " + str(error).strip().partition("\n")[0]
            if state.startswith(_REJECTED) or isinstance(error, psycopg.DataError):
                raise Rejected(cause) from None
            lost = isinstance(error, psycopg.OperationalError) and not state
            broken = self._connection is not None and self._connection.broken
            raise StoreError(cause, transient=lost or broken or state.startswith(_TRANSIENT)) from None

    def _fill_in(self, statement: Statement) -> bytes:
        sql, parameters = statement
        if not parameters:
            return sql.encode()
        quote = self._quoting.as_literal
        values = [b"NULL" if value is None else quote(value) for value in parameters]
        return sql.encode().replace(b"%", b"%%").replace(b"?", b"%b") % tuple(values)

    def _fresh_password(self) -> dict[str, Any]:
        if self._password is None:
            return {}
        try:
            password = self._password()
        except Exception as error:  # its text may hold a secret
            cause = f"{self.name}: the password function raised {type(error).__name__}"
            raise StoreError(cause, transient=True) from error
        if not isinstance(password, str):
            raise StoreError(
                f"{self.name}: the password function returned {type(password).__name__}, not str"
            )
        return {"password": password}

    def _connect(self) -> _Connection:
        settings = self._settings | self._fresh_password()
        self._connection = _Connection.connect(autocommit=True, **settings)
        self._connection.patience = self._patience
        self._connection.adapters.register_dumper(_Array, _ArrayDumper)
        self._quoting = Transformer(self._connection)
        encoding = self._connection.info.parameter_status("server_encoding")
        if self._access in ("append", "create") and encoding not in ("UTF8", "SQL_ASCII"):
            self.disconnect()
            raise StoreError(
                f"{self.name} has the encoding {encoding}, which cannot hold every name of a tool. "
                "Use a database that was created with ENCODING 'UTF8'; pg_dump can move a log there."
            )
        # A pooler greets with a process ID of its own making. Behind one, a prepared statement would be lost.
        [(pid,)] = self._connection.execute(f"SELECT pg_backend_pid(); {_PROBE_CLIENT}").fetchall()
        if pid != self._connection.info.backend_pid:
            self._connection.prepare_threshold = None
        return self._connection
