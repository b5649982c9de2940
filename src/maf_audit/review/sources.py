"""Reading what a command is pointed at: a log in any of its forms, checkpoints, a key and a witness file."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.identity import fingerprint, id_gap
from maf_audit.evidence.record import VERSIONS, Lookup, Record, decode, lookup
from maf_audit.export.objects import Objects, open_objects
from maf_audit.export.period_file import PeriodFile, open_export
from maf_audit.export.sink import is_sink, open_sink
from maf_audit.log.database import Location, resolve
from maf_audit.log.sealed import Unsealed, unseal
from maf_audit.log.signing import load_keys
from maf_audit.log.source import Entry, Query, Source, StoreSource, note_problem
from maf_audit.log.store import read_store
from maf_audit.log.text import as_text, read_text
from maf_audit.review.check.proof import Proof, is_proof
from maf_audit.review.whose import is_of
from maf_audit.tlog.merkle import leaf_hash
from maf_audit.tlog.note import Checkpoint, Verifier
from maf_audit.tlog.witnesses import WitnessPolicy

CHECKPOINT_SUFFIX = ".checkpoint"
_MAX_NOTE = 2**20  # an ML-DSA-44 cosignature takes over 3 KB
_SQLITE = b"SQLite format 3\0"


@contextmanager
def open_source(location: Location, *, snapshot: bool = True) -> Iterator[Source]:
    """Open a log for reading, by what it holds and not by its name. `read_store` explains `snapshot`."""
    location = resolve(location)
    path = Path(location).expanduser()
    if "://" not in location and path.exists() and not (path.is_file() or path.is_dir()):
        raise AuditError(f"{path} is a pipe or a device. A log is read more than once: save it to a file.")
    is_file = "://" not in location and path.is_file()
    is_database = is_file and _is_sqlite(path)
    if is_file and not is_database and is_proof(path):
        yield Proof.read(path)
    elif not is_database and is_sink(location):
        with open_sink(location) as sink:
            yield sink
    elif is_file and not is_database:
        yield open_export(path)
    else:
        with read_store(location, snapshot=snapshot) as store:
            yield StoreSource(store)


def _is_sqlite(path: Path) -> bool:
    # Closing a file drops every POSIX lock that this process holds on it, so a database in use stays shut.
    if Path(f"{path.resolve()}-wal").exists():
        return True
    with path.open("rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


def unsealer(source: Source, key_file: str | os.PathLike[str] | None) -> Callable[[Record], Unsealed]:
    """What reads the sealed values of a record of `source`."""
    if not isinstance(source, StoreSource):
        raise AuditError(f"Only the log's database has the sealed values, and {source.name} is not one.")
    return partial(unseal, load_keys(source.store, key_file), source.store)


def within_period(source: Source, query: Query) -> Query:
    """`query`, with the bounds of the period that `source` holds wherever it has none of its own."""
    if not isinstance(source, PeriodFile):
        return query
    return replace(
        query, since=query.since or source.heading.since, until=query.until or source.heading.until
    )


class LoggedRecord(NamedTuple):
    """A decoded record, with its place in the log."""

    position: int
    record: Record
    columns: Lookup
    """Taken from the record itself, not from the store's copy of them."""
    body: bytes

    @property
    def parent_start(self) -> str | None:
        """The start record of the call inside which this record was made."""
        parent = self.record.data.parent
        if not parent:
            return None
        return parent.start_id

    def as_json(self) -> msgspec.Raw:
        """The stored text with its index, and not a parsed copy, in which a long number would be rounded."""
        return msgspec.Raw(b'{"index":%d,%b' % (self.position, self.body.lstrip()[1:]))


def find_records(source: Source, query: Query) -> Iterator[LoggedRecord]:
    """The records that match. Damage that shows on the way goes to `source.problems`."""
    return decode_entries(source.find(query), query, source.name, source.problems)


def decode_entries(
    entries: Iterable[Entry], query: Query, log_name: str, problems: list[str]
) -> Iterator[LoggedRecord]:
    """`find_records`, among unpruned `entries` that were read already."""
    for position, body, stored_hash, stored_columns in entries:
        assert body is not None
        place = f"{log_name}: record {position}"
        try:
            record = decode(body)
        except (ValueError, RecursionError):
            note_problem(problems, f"{place} cannot be read")
            continue
        columns = lookup(record)
        if record.v not in VERSIONS:
            note_problem(problems, f"{place} has format {record.v}, which needs a newer maf-audit")
            continue
        if stored_hash not in (None, leaf_hash(body)) or stored_columns not in (None, columns):
            note_problem(problems, f"{place} was edited. Run `maf-audit verify`")
        if query.matches(columns) and (not query.whose or is_of(record.data, query.whose)):
            yield LoggedRecord(position, record, columns, body)


def lookup_value(value: str) -> str:
    """An ID as the lookup columns hold it: itself, or its digest if it was left out."""
    if id_gap(value):
        return "sha256:" + fingerprint(value)
    return value


def read_key(path: Path) -> Verifier:
    text = read_text(path, _MAX_NOTE)
    try:
        return Verifier.parse(text)
    except ValueError as error:
        if text.startswith("maf-audit-keys"):
            raise AuditError(
                f"{path} holds the secret keys, which a verifier never needs. "
                "`maf-audit key` prints the public one."
            ) from None
        raise AuditError(f"{path} is {error}") from None


def read_witnesses(path: Path) -> WitnessPolicy:
    try:
        text = read_text(path, _MAX_NOTE + 1, "surrogateescape")
        if len(text) > _MAX_NOTE:
            raise AuditError(f"{path} is over 1 MiB, which is more than any witness file")
        return WitnessPolicy.parse(text)
    except ValueError as error:
        raise AuditError(f"{path} {error}") from None


def read_checkpoints(location: str) -> list[Checkpoint]:
    """The checkpoint in a file, or those that were published to a folder or a bucket."""
    objects = open_objects(location)
    names = list(objects.names())
    if len(names) != 1:
        names = [name for name in names if name.endswith(CHECKPOINT_SUFFIX)]
    if not names:
        raise AuditError(f"{objects.name} holds no {CHECKPOINT_SUFFIX} files")
    return [read_checkpoint(objects, name) for name in names]


def read_checkpoint(objects: Objects, name: str) -> Checkpoint:
    with objects.open(name) as file, as_text(file) as saved:
        lines = saved.read(_MAX_NOTE).removesuffix("\n").split("\n")
    # As pasted from a terminal or a mail, lines may have gained spaces.
    text = "\n".join(line.strip() for line in lines)
    try:
        return Checkpoint.parse(text)
    except ValueError as error:
        raise AuditError(
            f"{name} is {error}, as `maf-audit checkpoint` prints. "
            "If a shell garbled the dash before its signature, write it with --output."
        ) from None
