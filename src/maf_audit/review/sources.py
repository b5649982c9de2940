"""Opening whatever `--log` names: a database, an export file, a sink or a proof."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maf_audit.evidence.errors import AuditError
from maf_audit.export.export_file import ExportFile
from maf_audit.export.sink import is_sink, open_sink
from maf_audit.log.database import Location, resolve
from maf_audit.log.source import Source
from maf_audit.log.store import read_store
from maf_audit.log.store_source import StoreSource
from maf_audit.review.proof_file import Proof, is_proof

_SQLITE = b"SQLite format 3\0"


@contextmanager
def open_source(location: Location) -> Iterator[Source]:
    """Open a log for reading, by what it holds and not by its name. A database is read as one snapshot."""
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
        yield ExportFile(path)
    else:
        with read_store(location) as store:
            yield StoreSource(store)


def _is_sqlite(path: Path) -> bool:
    # Closing a file drops every POSIX lock that this process holds on it, so a database in use stays shut.
    if Path(f"{path.resolve()}-wal").exists():
        return True
    with path.open("rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE
