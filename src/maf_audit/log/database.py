"""The little that the store needs from a database, and how a log is named."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Protocol

from maf_audit.evidence.errors import AuditError

DEFAULT_LOG = Path(".maf-audit", "audit.db")

Access = Literal["read", "write", "append", "create"]
"""`write` is an operator's. The last two are a worker's, and only `create` may start a log."""
Statement = tuple[str, Sequence[Any]]
Rows = Sequence[Sequence[Any]]
Location = str | os.PathLike[str] | None
Password = Callable[[], str]


class StoreError(AuditError):
    """A database failed. If it is `transient`, as a held lock or a lost connection is, waiting may help."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class Rejected(StoreError):
    """The database will never take these values, though it may take others."""


class NotScrubbed(StoreError):
    def __init__(self, keeper: str) -> None:
        super().__init__(
            f"The old bytes may still be in the database's files, because of {keeper}. "
            "Once that ends, run this again."
        )


class Diverged(StoreError):
    """The log is no longer the one that this process knew, so it may have forgotten what was spent."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} This process writes no more until it is restarted. The next worker to start "
            "records any loss, and closes the open requests. Run `maf-audit verify`."
        )


class Database(Protocol):
    """One connection, made on demand. Statements take `?` parameters; failures are `StoreError`."""

    name: str
    """Safe to print: it holds no password."""
    default_key_file: Path

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    def defer(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        """A statement of a transaction, whose result is not needed. It may wait to travel with the next."""

    def insert(self, table: str, rows: Rows) -> None:
        """Add rows in a transaction, perhaps ahead of what is deferred. `table` may list its columns."""

    def tables(self) -> set[str]:
        """The tables that could be this log's."""

    def create(self, statements: Sequence[str]) -> None:
        """Run the schema's statements, with this database's words for its placeholders."""

    def writing(self, *queries: Statement) -> AbstractContextManager[list[list[Any]]]:
        """A durable transaction that excludes every other writer. It starts with the rows of `queries`."""

    def insert_if(self, update: Statement, table: str, rows: Rows) -> bool:
        """A whole write transaction, if the lock is free and `update` finds its row. Else nothing changes."""

    def reading(self) -> AbstractContextManager[None]:
        """One snapshot for all the reads inside."""

    def tidy(self) -> None:
        """Do any upkeep that commits have made due. It is called when nobody waits for them any more."""

    def scrub(self, table: str) -> None:
        """Rid the database's files of the rows that were deleted from `table`.

        Raises `NotScrubbed` if something that keeps them, such as an older snapshot, outlasts the timeout.
        """

    def repack(self, table: str, where: str, parameters: Sequence[Any]) -> None:
        """In a transaction, free the room that these rows have given up, if the database does not."""

    def is_copy(self) -> bool:
        """Whether the database was made from a backup since it was last claimed."""

    def claim(self) -> None:
        """In a transaction, note that this database is the log itself."""

    def add_mark(self, mark: str) -> None:
        """Keep a word for the next writer, without touching the records. See `restores`."""

    def marks(self) -> list[str]: ...

    def drop_marks(self, marks: Sequence[str]) -> None: ...

    def disconnect(self) -> None: ...


def is_postgres(location: Location) -> bool:
    return isinstance(location, str) and location.startswith(("postgresql://", "postgres://"))


def resolve(location: Location) -> str:
    return os.fspath(location or os.environ.get("MAF_AUDIT_LOG") or DEFAULT_LOG).strip()
