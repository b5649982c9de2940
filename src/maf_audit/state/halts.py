"""Which calls a halt stops, and the events that put it in force and end it. `verify` shares this table."""

from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.identity import MAX_ID, is_persons_name, is_tool_pattern
from maf_audit.evidence.record import Event, Facts, Halt, Record
from maf_audit.log.change import HALTS_KEY, Row, Table

MAX_REASON = 1000

_decode = msgspec.json.Decoder(tuple[Record, ...]).decode


class NotInForce(MafAuditError):
    def __init__(self) -> None:
        super().__init__("No halt in force has that ID. `maf-audit halts` lists them.")


class InForce(NamedTuple):
    """The halts that have not been lifted. The log keeps them in one row, which every start must expect."""

    records: tuple[Record, ...] = ()
    """Their `log.halted` records, oldest first. A record's ID is its halt's."""
    stored: bytes = b""
    """The row as it was read. Empty if nothing was ever halted."""

    @staticmethod
    def decode(body: bytes | None) -> "InForce":
        return InForce(_decode(body), body) if body else InForce()

    def row(self) -> Row:
        return Row(Table.HALTS, HALTS_KEY, self.stored or None, "in_force", msgspec.json.encode(self.records))

    def get(self, halt_id: str | None) -> Record | None:
        return next((record for record in self.records if record.id == halt_id), None)

    def after(self, record: Record) -> "InForce":
        if record.event == Event.LOG_HALTED:
            return self._replace(records=(*self.records, record))
        assert record.event == Event.LOG_LIFTED
        return self._replace(records=tuple(each for each in self.records if each.id != record.data.halt_id))

    def lifting(self, halt_id: str, actor: str) -> Facts:
        """The data of the record that lifts a halt."""
        if (halted := self.get(halt_id)) is None:
            raise NotInForce
        return Facts(halt=halted.data.halt, halt_id=halted.id, actor=actor, gaps={})

    def stopping(self, call: Facts) -> Record | None:
        """The oldest halt that covers `call`."""
        for record in self.records:
            if covers(record.data.halt or Halt(), call):
                return record
        return None


def releases(record: Record) -> bool:
    """Whether a tool starts because of `record`. A hosted call is only observed once it has run."""
    if record.event == Event.TOOL_OBSERVED:
        return not record.data.hosted
    return record.event in (Event.TOOL_STARTED, Event.APPROVAL_FORWARDED)


def covers(halt: Halt, call: Facts) -> bool:
    """A name that the call had and its record lacks could be the halted one, so it counts as that."""
    tool = not halt.tools or call.tool is None or any(fnmatchcase(call.tool, each) for each in halt.tools)
    agents = (call.agent.name, call.agent.id) if call.agent else ()
    agent = halt.agent is None or halt.agent in agents or _lost(call, "agent.name")
    named = call.host.tenant if call.host else None
    unknown = named is None and (_lost(call, "host.tenant") or "host" in call.gaps)
    return tool and agent and (halt.tenant in (None, named) or unknown)


def _lost(call: Facts, field: str) -> bool:
    return field in call.gaps and call.gaps[field].reason not in ("absent", "empty")


def checked_halt(tools: object, agent: str | None, tenant: str | None) -> Halt:
    """Raises ValueError for what could match nothing, since such a halt would only seem to stop things."""
    patterns = (tools,) if isinstance(tools, str) else tools
    if patterns is not None and not (isinstance(patterns, list | tuple | set | frozenset) and patterns):
        raise ValueError("tools must be a name, a glob, or a list of those. Leave it out to halt every tool")
    for pattern in patterns or ():
        if not (isinstance(pattern, str) and len(pattern) <= MAX_ID and is_tool_pattern(pattern)):
            raise ValueError(f"{str(pattern)[:60]!r} is no tool name or glob. Give several one by one")
    for field, name in (("agent", agent), ("tenant", tenant)):
        if name is not None and not (is_persons_name(name) and name.strip()):
            raise ValueError(f"{field} must be a name of 1 to {MAX_ID} printable characters")
    return Halt(tuple(dict.fromkeys(patterns or ())), agent, tenant)


def checked_reason(reason: object) -> str:
    text = " ".join(reason.split()) if isinstance(reason, str) else ""
    if not (0 < len(text) <= MAX_REASON and text.isprintable()):
        raise ValueError(f"reason must say why, in 1 to {MAX_REASON:,} printable characters")
    return text
