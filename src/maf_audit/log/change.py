"""What crosses to the log's writer: records and their effects on state, which land whole or not at all.

The log knows rows, running totals and sealed values. What they mean is for `state` to say.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from maf_audit.evidence.record import Record

# Conditions.


class RowIs(NamedTuple):
    table: str
    key: str
    body: bytes | None
    """None if there must be no such row."""


class HasRecord(NamedTuple):
    """The log has this record, such as one whose commit nobody saw end."""

    id: str


class Window(NamedTuple):
    """The amounts that were added under `key` from a time on. Times are microseconds since 1970."""

    key: str
    since: int
    lasts: int
    """The longest that such a window can be."""


class TotalAtMost(NamedTuple):
    window: Window
    most: Decimal


Condition = RowIs | HasRecord | TotalAtMost

# Effects.


class PutRow(NamedTuple):
    table: str
    key: str
    state: str
    """A word by which rows can be found. The log does not look inside `body`."""
    body: bytes


class AddAmount(NamedTuple):
    key: str
    record_id: str
    at: int
    lasts: int
    """For how long it may count, and so must be kept."""
    amount: Decimal


class CancelAmount(NamedTuple):
    """Undoes the `AddAmount` with the same fields."""

    key: str
    record_id: str
    at: int


class NoteClock(NamedTuple):
    """What a writer's clock read at a call that added nothing. See `lags`."""

    key: str
    record_id: str
    at: int


class SealedRow(NamedTuple):
    """An encrypted value to keep. `log.sealed` makes and reads them."""

    key: str
    """The commitment by which records refer to it."""
    record_id: str
    user_digest: str | None
    session_digest: str | None
    """Like `user_digest`, it is several with spaces between them if the call was made for several."""
    body: bytes


class Erase(NamedTuple):
    """Deletes a sealed value. One that is gone already is no error."""

    commitment: str


Effect = PutRow | AddAmount | CancelAmount | NoteClock | SealedRow | Erase


class Change(NamedTuple):
    records: Sequence[Record] = ()
    effects: Sequence[Effect] = ()
    conditions: Sequence[Condition] = ()
    """Nothing is written unless all of these hold."""
    otherwise: "Change | None" = None
    """Tried in this one's place if they do not."""
