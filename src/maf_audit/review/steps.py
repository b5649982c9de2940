"""Records as the reading commands see them: decoded, and with their place in the log."""

from collections.abc import Iterator
from typing import NamedTuple

from maf_audit.evidence.identity import fingerprint, id_gap
from maf_audit.evidence.record import FORMAT, Lookup, Record, decode, lookup
from maf_audit.log.source import Query, Source, note_problem
from maf_audit.tlog.merkle import leaf_hash


class Step(NamedTuple):
    position: int
    record: Record
    columns: Lookup
    """Taken from the record itself, not from the store's copy of them."""
    body: bytes


def find_steps(source: Source, query: Query) -> Iterator[Step]:
    """The records that match. Damage that shows on the way goes to `source.problems`."""
    for position, body, stored_hash, stored_columns in source.find(query):
        assert body is not None
        place = f"{source.name}: record {position}"
        try:
            record = decode(body)
        except (ValueError, RecursionError):
            note_problem(source.problems, f"{place} cannot be read")
            continue
        columns = lookup(record)
        if record.v != FORMAT:
            note_problem(source.problems, f"{place} has format {record.v}, which needs a newer maf-audit")
            continue
        if stored_hash not in (None, leaf_hash(body)) or stored_columns not in (None, columns):
            note_problem(source.problems, f"{place} was edited. Run `maf-audit verify`")
        if query.matches(columns):
            yield Step(position, record, columns, body)


def lookup_value(value: str) -> str:
    """An ID as the lookup columns hold it: itself, or its digest if it was left out."""
    return "sha256:" + fingerprint(value) if id_gap(value) else value
