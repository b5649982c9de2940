"""PostgreSQL as the database: one log for a fleet."""

import math
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from maf_audit.log.database import DEFAULT_LOG, Access, StoreError

_WRITE_LOCK = 0x6D6166  # with the schema, names the advisory lock; it works before any table exists
_TRANSIENT = ("08", "40", "55P03", "57")  # SQLSTATEs: connection, rollback, lock timeout, shutdown or cancel
# No idle timeout covers a host that vanishes halfway through a statement. By default the server would
# keep its lock, and so stop the fleet, for two hours.
_PROBE_CLIENT = "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 5"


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


class Postgres:
    def __init__(self, url: str, access: Access, timeout: float) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            given = None
        # An unescaped character shifts part of the password into a field that errors would quote.
        address = f"{given.get('host', '')}{given.get('dbname', '')}" if given else ""
        if given is None or "@" in address or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
            raise StoreError("The PostgreSQL URL is malformed. Percent-encode any @ : / ? % in its password.")
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.default_key_file = DEFAULT_LOG.with_name("postgres.key")
        self._timeout = timeout
        self._connection: _Connection | None = None
        seconds = max(2, math.ceil(timeout))
        # An operator's query or pruning may take long. A worker's statement waits for the lock at most.
        self._patience = seconds + 1 if access == "create" else math.inf
        # Under a worker's default timeout, so that the others' runs outlast one that froze.
        self._idle_limit = 5000 if access == "create" else max(5, seconds) * 1000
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
        try:
            connection = self._connection or self._connect()
            cursor = connection.execute(sql.replace("?", "%s"), parameters or None)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            lost = isinstance(error, psycopg.OperationalError) and error.sqlstate is None
            broken = self._connection is not None and self._connection.broken
            transient = lost or broken or (error.sqlstate or "").startswith(_TRANSIENT)
            cause = str(error).strip().partition("\n")[0]
            raise StoreError(f"{self.name}: {cause}", transient=transient) from None

    def tables(self) -> set[str]:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return {name for (name,) in self.execute(sql) if name.startswith("maf_audit_")}

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.execute(statement.format(bytes="BYTEA", index="BIGINT"))

    @contextmanager
    def writing(self) -> Iterator[None]:
        milliseconds = max(1, round(self._timeout * 1000))
        with self._transaction(
            # Each statement must see what the lock's last holder committed, whatever the server's default.
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = {milliseconds};"
            # A worker that freezes while it holds the lock must not stop the fleet.
            f"SET LOCAL idle_in_transaction_session_timeout = {self._idle_limit};"
            "SELECT set_config('synchronous_commit', 'on', true)"
            " WHERE current_setting('synchronous_commit') = 'off';"
            f"SELECT pg_advisory_xact_lock({_WRITE_LOCK}, hashtext(coalesce(current_schema(), '')))"
        ):
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"):
            yield

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        try:
            self.execute(begin)
            yield
            self.execute("COMMIT")
        except BaseException:
            self.disconnect()  # rolls back, and cannot hang as ROLLBACK on a dead server would
            raise

    def _connect(self) -> _Connection:
        self._connection = _Connection.connect(autocommit=True, **self._settings)
        self._connection.patience = self._patience
        self._connection.execute(_PROBE_CLIENT)
        return self._connection
