"""What crosses to the log's writer: records and state rows, as data that lands whole or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import NamedTuple

from maf_audit.evidence.record import Record


class Table(StrEnum):
    """The tables of state. The log stores their rows, and does not look inside a body."""

    APPROVALS = "maf_audit_approvals"
    POLICIES = "maf_audit_policy_versions"
    HALTS = "maf_audit_halts"
    PASSKEYS = "maf_audit_passkeys"
    SEALED = "maf_audit_sealed"
    """Read like the others, but written as `SealedRow`."""


HALTS_KEY = "all"
"""Names the one row of `Table.HALTS`. It changes only together with a record, and so with the head."""


class SealedRow(NamedTuple):
    """An encrypted value. `log.sealed` makes and reads them."""

    key: str
    """The commitment by which records refer to it."""
    record_id: str
    user_digest: str | None
    session_digest: str | None
    """Like `user_digest`, it is several with spaces between them if the call was made for several."""
    body: bytes


class Row(NamedTuple):
    """A compare-and-set of one row of state."""

    table: Table
    key: str
    expected: bytes | None
    """The body as it was read, or None if there must be no such row yet."""
    state: str
    body: bytes
    sealed: Sequence[SealedRow] = ()
    erase: Sequence[str] = ()
    """Like those of `Change`, for values that are kept only while the row needs them."""


class Take(NamedTuple):
    """An amount to add to a total, if it fits. Times are microseconds since 1970."""

    key: str
    start_id: str
    at: int
    since: int
    """What was taken from this time on counts against `max`."""
    lasts: int
    """For how long it may count, and so must be kept."""
    amount: Decimal
    max: Decimal | None


@dataclass(frozen=True, slots=True)
class Change:
    """It is written only if every row is as expected, and its other conditions are met."""

    records: Sequence[Record] = ()
    rows: Sequence[Row] = ()
    requires: str | None = None
    """The ID of a record that must be in the log, such as one whose commit nobody saw end."""
    otherwise: "Change | None" = None
    """Tried in this one's place if this one's conditions fail."""
    halts: bytes | None = None
    """The body that the row of halts must have. Empty if there must be no such row yet."""
    takes: Sequence[Take] = ()
    """All must fit. No two have the same key."""
    gives_back: Sequence[Take] = ()
    sealed: Sequence[SealedRow] = ()
    erase: Sequence[str] = ()
    """The commitments of the sealed values to delete. One that is gone already is no error."""

    @property
    def only_appends(self) -> bool:
        """Whether it is records alone, with no condition."""
        return not (self.rows or self.requires or self.takes or self.gives_back or self.sealed or self.erase)
