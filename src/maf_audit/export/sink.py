"""A sink's files, read as a log."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.record import Lookup
from maf_audit.export.objects import is_s3, open_objects
from maf_audit.export.otlp_json import BATCH_START, unzipped
from maf_audit.export.spool import MAX_PROBLEMS, Spool, spool_sink
from maf_audit.log.schema import ID_COLUMNS
from maf_audit.log.source import Entry, Query, Source
from maf_audit.tlog.note import Checkpoint, Verifier

_ORIGIN_PREFIX = "maf-audit/"


def split_origin(location: str | os.PathLike[str]) -> tuple[str, str | None]:
    """`SINK#ORIGIN` names one of several logs in a sink."""
    sink, chosen, rest = os.fspath(location).strip().partition("#" + _ORIGIN_PREFIX)
    return sink, _ORIGIN_PREFIX + rest if chosen else None


def is_sink(location: str | os.PathLike[str]) -> bool:
    """Whether `location` is a folder, an `s3://` prefix or a file of OTLP JSON."""
    sink, _ = split_origin(location)
    if "://" in sink:
        return is_s3(sink)
    path = Path(sink).expanduser()
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        try:
            start = unzipped(file).read1(2**16)
        except (OSError, EOFError, zlib.error):
            return False
    # An application's record may hold anything, but never at the start of a line.
    lines = start.splitlines()
    return not start.startswith(b"SQLite format") and any(
        BATCH_START.match(line.lstrip(b"\xef\xbb\xbf \t")) for line in lines
    )


@contextmanager
def open_sink(location: str | os.PathLike[str]) -> Iterator[Source]:
    """The log that was shipped to `location`."""
    sink, origin = split_origin(location)
    with spool_sink(open_objects(sink)) as spool:
        yield _Sink(spool, _choose(spool, origin))


def _choose(spool: Spool, wanted: str | None) -> str:
    origins = spool.origins()
    if not origins:
        if spool.live_spans:
            cause = "holds only live spans, which carry no records. Send the log with `maf-audit ship`."
        elif spool.files:
            cause = "holds no spans from `maf-audit ship`. To read a log's database, name its file."
        else:
            cause = "holds no files."
        raise MafAuditError("\n".join([f"{spool.name} {cause}", *spool.problems[:5]]))
    if wanted in origins or (wanted is None and len(origins) == 1):
        return wanted or origins[0]
    cause = f"does not hold {wanted}" if wanted else f"holds {len(origins):,} logs"
    choices = (f"  {spool.name}#{origin}" for origin in origins[:20])
    raise MafAuditError("\n".join([f"{spool.name} {cause}. Name one of:", *choices]))


class _Sink:
    """If the sink has different records for one index, all are given, and `problems` says where they are."""

    def __init__(self, spool: Spool, origin: str) -> None:
        self.name = spool.name
        self._spool = spool
        self._origin = origin
        self._indexed = False
        forks = spool.rows(
            "SELECT idx, count(*) FROM records WHERE origin = ? GROUP BY idx HAVING count(*) > 1 LIMIT ?",
            (origin, MAX_PROBLEMS),
        )
        self.problems = [*(self._fork(index, count) for index, count in forks), *spool.problems]

    def entries(self) -> Iterator[Entry]:
        return self._select("origin = ?", [self._origin])

    def find(self, query: Query) -> Iterator[Entry]:
        conditions = ["body IS NOT NULL"]
        parameters: list[str] = []
        if query.any_id:
            marks = ", ".join("?" * len(query.any_id))
            conditions.append("(" + " OR ".join(f"{column} IN ({marks})" for column in ID_COLUMNS) + ")")
            parameters += query.any_id * len(ID_COLUMNS)
        for column, value in query.equal.items():
            if column not in Lookup._fields:
                raise ValueError(f"{column!r} is not a lookup column")
            conditions.append(f"{column} = ?")
            parameters.append(value)
        for condition, bound in (("time >= ?", query.since), ("time < ?", query.until)):
            if bound is not None:
                conditions.append(condition)
                parameters.append(bound)
        by_id = bool(query.any_id or query.equal.keys() & set(ID_COLUMNS))
        if by_id and not self._indexed:  # `verify` alone never needs them
            for column in ID_COLUMNS:
                self._spool.rows(f"CREATE INDEX by_{column} ON records ({column}) WHERE {column} IS NOT NULL")
            self._indexed = True
        conditions.append("+origin = ?" if by_id else "origin = ?")  # + keeps SQLite off that index
        return self._select(" AND ".join(conditions), [*parameters, self._origin])

    def checkpoints(self) -> Iterator[Checkpoint]:
        sql = "SELECT note FROM checkpoints WHERE origin = ? ORDER BY size, note"
        return (Checkpoint.parse(note) for (note,) in self._spool.rows(sql, (self._origin,)))

    def key(self) -> Verifier | None:
        sql = "SELECT key FROM checkpoints WHERE origin = ? AND key IS NOT NULL ORDER BY size DESC LIMIT 1"
        return next((Verifier.parse(key) for (key,) in self._spool.rows(sql, (self._origin,))), None)

    def _select(self, where: str, parameters: Sequence[str]) -> Iterator[Entry]:
        sql = f"SELECT idx, body, hash FROM records WHERE {where} ORDER BY idx, hash"
        for index, body, leaf in self._spool.rows(sql, parameters):
            yield Entry(index, body, leaf if body is None else None)

    def _fork(self, index: int, count: int) -> str:
        sql = "SELECT place FROM records WHERE origin = ? AND idx = ? ORDER BY rowid LIMIT 5"
        places = ", ".join(place for (place,) in self._spool.rows(sql, (self._origin, index)))
        return f"record {index} has {count} different versions: {places}"
