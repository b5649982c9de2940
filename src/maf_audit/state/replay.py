"""What each kind of state gives `verify`: its rules over the records, and a comparison with its table."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from maf_audit.evidence.record import Record
from maf_audit.log.sealed import Unsealed
from maf_audit.log.source import StoreSource
from maf_audit.tlog.ranges import Ranges

Fail = Callable[[str, int], None]
"""Takes what is wrong, and the index of the record."""
Rule = Callable[[int, Record], object]

DAMAGE = (ValueError, TypeError, ArithmeticError, RecursionError)
"""What reading a row can raise. Whoever edits the database can put anything in it."""


class TableMismatch(NamedTuple):
    """How a table differs from what the records make it."""

    message: str
    at: int | None = None
    """The index of the record that it should agree with."""


class Replay:
    """Reads the records in order."""

    unseal: Callable[[Record], Unsealed] | None = None
    """Set if the verifier may read sealed values."""
    since: str | None = None
    """Set for the file of one period, which lacks most records from before this time."""

    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        """Unless it `rebuilds` its table, for `differences`, it remembers only what is open."""
        self._fail = fail
        self._rebuilds = rebuilds

    def rules(self) -> Mapping[str, Rule]:
        """What to do with a record, by its event."""
        raise NotImplementedError

    def skip(self) -> None:
        """The next record was pruned."""

    def forget(self, pruned: Ranges) -> None:
        """A pruning lists these records. Some may still be there, and those that ended them gone."""

    def open_indexes(self, at: str) -> Iterable[int]:
        """The records that one written after the time `at` could still depend on."""
        return ()

    def caveats(self) -> Iterable[str]:
        """In sentences, what could not be checked. It is asked once every record has been read."""
        return ()

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterable[TableMismatch]:
        """Compare with the store, once every record has been read."""
        return ()

    def wrong(self, index: int, record: Record, what: str) -> None:
        self._fail(f"record {index} ({record.event}) {what}", index)

    # For the export of one period. Both are asked just before `record` is read.

    def continues(self, record: Record) -> Iterable[int]:
        """The earlier records that `record` goes on from, as an end does from its start.

        A file has all of these and `record`, or none of them.
        """
        return ()

    def needs(self, record: Record) -> Iterable[int]:
        """The other earlier records that it takes to check `record`, such as the text of its policy."""
        return ()
