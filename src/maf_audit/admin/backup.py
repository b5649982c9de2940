"""Copying a SQLite log while its workers run."""

import os
import tempfile
from pathlib import Path

from maf_audit.evidence.errors import AuditError
from maf_audit.log.database import Location, is_postgres, resolve
from maf_audit.log.files import sync_folder
from maf_audit.log.sqlite import SQLite
from maf_audit.log.store import read_store


def backup(location: Location, file: Path) -> int:
    """Write one snapshot of the log to the new `file`, whole or not at all. Returns its number of records."""
    if is_postgres(resolve(location)):
        raise AuditError("This command backs up a SQLite log. For PostgreSQL, use pg_dump.")
    file = file.expanduser()
    for taken in (file, Path(f"{file}-wal")):  # SQLite would lay a leftover WAL over the copy
        if os.path.lexists(taken):
            raise AuditError(f"{taken} exists. A backup overwrites nothing: name a new file.")
    if not file.parent.is_dir():
        raise AuditError(f"There is no folder {file.parent}.")
    with tempfile.TemporaryDirectory(prefix=".maf-audit-", dir=file.parent) as folder:
        draft = Path(folder, "backup.db")
        draft.touch(0o600)  # whatever the log's own mode: a backup goes elsewhere, among other users
        with read_store(location) as store:
            assert isinstance(store.database, SQLite)
            size = store.head().tree.size
            store.database.copy_to(draft)
        draft.rename(file)
    sync_folder(file.parent)
    return size
