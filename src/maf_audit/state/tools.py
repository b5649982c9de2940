"""The tools that agents were offered. They ride on the end of the first run that had them.

The row keeps a second worker, or a restart, from recording them again. It also outlasts pruning.
"""

import hashlib
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.record import OfferedTool, Record
from maf_audit.log.change import Change, PutRow, RowIs
from maf_audit.log.schema import Table
from maf_audit.log.store import Store


def with_tools(end: Record, tools: Sequence[OfferedTool]) -> Change:
    """Writes a run's `end`, with `tools` unless the log has them."""
    ordered = tuple(sorted(tools, key=msgspec.json.encode))
    body = msgspec.json.encode(ordered)
    key = hashlib.sha256(body).hexdigest()
    first = replace(end, data=replace(end.data, offered=ordered))
    row = PutRow(Table.TOOLS, key, "offered", body)
    return Change([first], [row], [RowIs(Table.TOOLS, key, None)], otherwise=Change([end]))


def stored_tools(store: Store) -> Iterator[OfferedTool]:
    if store.has(Table.TOOLS):
        for _, _, body in store.state_rows(Table.TOOLS):
            yield from msgspec.json.decode(body, type=list[OfferedTool])
