"""The choice between the two databases. Each driver is imported only when a log names it."""

import re
from pathlib import Path

from maf_audit.evidence.errors import AuditError, needs_extra
from maf_audit.log.database import Access, Database, Location, Password, is_postgres, resolve

# `Path` turns a URL's "://" into ":/".
_NO_PATH = re.compile(r"://|^[\w+]{2,}:/|(^|\s)(host|dbname|password)\s*=|^:memory:$")


def open_database(
    location: Location, access: Access, timeout: float, password: Password | None = None
) -> Database:
    location = resolve(location)
    if is_postgres(location):
        with needs_extra("postgres"):
            from maf_audit.log.postgres import Postgres
        return Postgres(location, access, timeout, password)
    if password is not None:
        raise AuditError("A password needs a postgresql:// URL as the audit log.")
    if _NO_PATH.search(location):
        # Taken as a path, a mistyped URL would start a local log with a password in its name.
        raise AuditError("The audit log must be a file's path or a postgresql:// URL.")
    from maf_audit.log.sqlite import SQLite

    return SQLite(Path(location).expanduser().absolute(), access, timeout)
