"""The tools that agents were offered. They ride on the end of the first run that had them.

The row keeps a second worker, or a restart, from recording them again. It also outlasts pruning.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import OfferedTool
from maf_audit.evidence.record import Record
from maf_audit.log.change import Change, PutRow, RowIs
from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.state.replay import Fail, Replay, Rule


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


class ToolsReplay(Replay):
    """No decision rests on the descriptions, so it checks nothing. It finds them for a period."""

    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self._indexes: dict[str | None, set[int]] = {}
        """By an agent's name, the records that describe its tools."""

    def rules(self) -> Mapping[str, Rule]:
        return {Event.RUN_FINISHED: self._describe}

    def needs(self, record: Record) -> Iterator[int]:
        setup, agent = record.data.setup, record.data.agent
        if setup and setup.tools:
            yield from self._indexes.get(agent.name if agent else None, ())

    def _describe(self, index: int, record: Record) -> None:
        for tool in record.data.offered:
            self._indexes.setdefault(tool.agent, set()).add(index)
