"""The audit log as an application sees it."""

import atexit
import logging
import math
import os
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any, Self

import msgspec

from maf_audit.evidence.digest import MAX_DEPTH
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.identity import Gaps, checked_id
from maf_audit.evidence.record import OUR_PREFIXES, Facts, encode, untraced
from maf_audit.log.database import Location
from maf_audit.log.journal import Journal

logger = logging.getLogger("maf_audit")

_DAY = 24 * 60 * 60


class AuditLog:
    """A tamper-evident log in SQLite or PostgreSQL, safe to share between threads and processes.

    Args:
        location: A path or a `postgresql://` URL. Default: `MAF_AUDIT_LOG`, else `.maf-audit/audit.db`.
        key_file: Where the keys are. Default: `MAF_AUDIT_KEYS`, `MAF_AUDIT_KEY_FILE`, else beside the log.
        timeout: Seconds to wait for a write to become durable.
        checkpoint_interval: Seconds that a record may stay unsigned.
    """

    def __init__(
        self,
        location: Location = None,
        *,
        key_file: str | os.PathLike[str] | None = None,
        timeout: float = 10,
        checkpoint_interval: float = 60,
    ) -> None:
        if not (0 < timeout <= _DAY and 0 < checkpoint_interval <= _DAY):
            raise ValueError("timeout and checkpoint_interval must be above zero, and a day at most")
        self._journal = Journal(location, key_file, timeout, checkpoint_interval)
        atexit.register(self._close_at_exit)

    def log(
        self,
        event: str,
        *,
        data: Mapping[str, Any] | None = None,
        session_id: str | None = None,
        trace_id: str | None = None,
    ) -> str:
        """Add a record of the application's own, and return its ID once it is durable.

        `data` is stored as JSON; its key `gaps` is the log's own. This blocks: in async code, call it
        through `asyncio.to_thread`. After an `AuditError` the record may or may not be in the log.
        """
        name = checked_id("event", event, {})
        if name is None or name.startswith(OUR_PREFIXES):
            raise ValueError(
                "event must be 1 to 256 printable ASCII characters, "
                f"not starting with {', '.join(OUR_PREFIXES)}"
            )
        if trace_id is not None and not re.fullmatch(r"(?!0{32})[0-9a-f]{32}", trace_id):
            raise ValueError("trace_id must be 32 lowercase hex digits, not all zero")
        gaps: Gaps = {}
        if session_id is not None:
            session_id = checked_id("session_id", session_id, gaps)
        record = untraced(name, Facts(gaps=gaps), session_id=session_id, trace_id=trace_id)
        body = encode(record, _as_json(data or {}) | ({"gaps": gaps} if gaps else {}))
        self._journal.admit()
        return self._journal.commit_blocking(lambda txn: txn.append(record, body)).id

    def checkpoint(self) -> str:
        """Flush, sign the head, and return the signed note."""
        return str(self._journal.checkpoint())

    def close(self) -> None:
        """Flush and sign a checkpoint. This also happens at exit."""
        atexit.unregister(self._close_at_exit)
        self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _close_at_exit(self) -> None:
        if self._journal.unused:  # nothing to flush, and Python 3.12 starts no thread at exit
            return
        try:
            self._journal.close()
        except AuditError as error:
            logger.error("The audit log was not flushed and signed at exit: %s", error)


def _as_json(data: Mapping[str, Any]) -> dict[str, Any]:
    """`data` as plain JSON values. What would be stored as something else, or not read back, is refused."""
    if "gaps" in data:
        raise ValueError('data may not have the key "gaps"')
    too_deep = ValueError(f"data nests over {MAX_DEPTH} levels deep")
    try:
        plain: dict[str, Any] = msgspec.to_builtins(dict(data))
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [plain]
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(value, float) and not math.isfinite(value) for value in level):
            raise ValueError("data holds NaN or infinity, which JSON cannot")
        containers = (
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list | tuple)
        )
        if not (level := list(chain.from_iterable(containers))):
            return plain
    raise too_deep
