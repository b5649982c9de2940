"""Halts: which calls one stops, and the records that put it in force and end it."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import msgspec

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import UNCHECKED, Facts, Halt
from maf_audit.evidence.identity import MAX_ID, is_persons_name, is_tool_pattern
from maf_audit.evidence.record import Record
from maf_audit.log.schema import Table
from maf_audit.log.source import StoreSource
from maf_audit.log.store import Store
from maf_audit.state.commit import Attempt, Log, commit
from maf_audit.state.replay import DAMAGE, Fail, Replay, Rule, TableMismatch

T = TypeVar("T")

MAX_REASON = 1000

_KEY = "all"
"""The log keeps all that are in force in one row, which every start expects."""
_decode = msgspec.json.Decoder(tuple[Record, ...]).decode


class NotInForce(MafAuditError):
    def __init__(self) -> None:
        super().__init__("No halt in force has that ID. `maf-audit halts` lists them.")


class Halts(NamedTuple):
    """Those that have not been lifted."""

    records: tuple[Record, ...] = ()
    """Their `log.halted` records, oldest first. A record's ID is its halt's."""

    @staticmethod
    def decode(body: bytes | None) -> "Halts":
        if body:
            return Halts(_decode(body))
        return NO_HALTS

    def get(self, halt_id: str | None) -> Record | None:
        return next((record for record in self.records if record.id == halt_id), None)

    def after(self, record: Record) -> "Halts":
        if record.event == Event.LOG_HALTED:
            return Halts((*self.records, record))
        assert record.event == Event.LOG_LIFTED
        return Halts(tuple(each for each in self.records if each.id != record.data.halt_id))

    def stopping(self, call: Facts) -> Record | None:
        """The oldest halt that covers `call`."""
        for record in self.records:
            if covers(record.data.halt or Halt(), call):
                return record
        return None


NO_HALTS = Halts()


class LastSeen:
    """A worker's memory of the halts, so that a start need not read them. The log checks it."""

    def __init__(self) -> None:
        self._seen: tuple[bytes | None, Halts] = None, NO_HALTS

    @property
    def halts(self) -> Halts:
        return self._seen[1]

    async def change(self, log: Log, plan: Callable[[Attempt], Awaitable[T]]) -> T:
        """Commit this worker's own halt or lift. It then holds here even if the log goes down."""

        async def whole_plan(attempt: Attempt) -> tuple[T, bytes | None]:
            return await plan(attempt), await attempt.row(Table.HALTS, _KEY)

        result, body = await commit(log, whole_plan)
        self._seen = body, Halts.decode(body)
        return result

    async def read(self, attempt: Attempt) -> Halts:
        """Whatever `attempt` writes lands only if these are the halts in force."""
        body, halts = self._seen
        attempt.guess(Table.HALTS, _KEY, body)
        if attempt.is_first:
            return halts
        body = await attempt.row(Table.HALTS, _KEY)
        halts = Halts.decode(body)
        self._seen = body, halts
        return halts


def in_force(store: Store) -> Halts:
    if store.has(Table.HALTS):
        return Halts.decode(store.row(Table.HALTS, _KEY))
    return NO_HALTS


async def halt(attempt: Attempt, terms: Halt, actor: str, reason: str) -> str:
    """Returns the halt's ID."""
    halts = Halts.decode(await attempt.row(Table.HALTS, _KEY))
    record = attempt.note(Event.LOG_HALTED, Facts(halt=terms, actor=actor, reason=reason, gaps={}))
    _put(attempt, halts.after(record))
    return record.id


async def lift(attempt: Attempt, halt_id: str, actor: str) -> Halts:
    """Returns the halts that are still in force."""
    halts = Halts.decode(await attempt.row(Table.HALTS, _KEY))
    halted = halts.get(halt_id)
    if halted is None:
        raise NotInForce
    facts = Facts(halt=halted.data.halt, halt_id=halted.id, actor=actor, gaps={})
    left = halts.after(attempt.note(Event.LOG_LIFTED, facts))
    _put(attempt, left)
    return left


def _put(attempt: Attempt, halts: Halts) -> None:
    attempt.put(Table.HALTS, _KEY, "in_force", msgspec.json.encode(halts.records))


class HaltsReplay(Replay):
    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self._halts = NO_HALTS
        self._indexes: dict[str | None, int] = {}
        """Of those that are in force, by ID."""

    def rules(self) -> Mapping[str, Rule]:
        starts = (Event.TOOL_STARTED, Event.TOOL_OBSERVED, Event.APPROVAL_FORWARDED)
        return {Event.LOG_HALTED: self._move, Event.LOG_LIFTED: self._move} | dict.fromkeys(
            starts, self._start
        )

    def continues(self, record: Record) -> Iterator[int]:
        if record.event == Event.LOG_LIFTED and record.data.halt_id in self._indexes:
            yield self._indexes[record.data.halt_id]

    def needs(self, record: Record) -> Iterable[int]:
        if record.data.halt_id or releases(record):
            return self._indexes.values()
        return ()

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[TableMismatch]:
        """Workers go by the table, so a halt that it lacks would stop nothing."""
        try:
            agrees = in_force(source.store) == self._halts
        except DAMAGE:
            agrees = False
        if not agrees:
            yield TableMismatch("the table of halts differs from the halts that the log has in force")

    def _move(self, index: int, record: Record) -> None:
        if record.event == Event.LOG_LIFTED and not self._halts.get(record.data.halt_id):
            self.wrong(index, record, "lifts a halt that is not in force")
        self._halts = self._halts.after(record)
        if record.event == Event.LOG_HALTED:
            self._indexes[record.id] = index
        else:
            self._indexes.pop(record.data.halt_id, None)

    def _start(self, index: int, record: Record) -> None:
        if not self._halts.records or not releases(record):
            return
        decision = record.data.decision
        is_enforced = decision and decision.enforced and decision.source != "no_policy"
        if UNCHECKED.items() <= record.data.gaps.items() and not (is_enforced or record.data.approval):
            return  # it started while the log was down, and says so
        stopping = self._halts.stopping(record.data)
        if stopping:
            self.wrong(index, record, f"starts a tool while the halt {stopping.id} covers it")


def releases(record: Record) -> bool:
    """Whether a tool starts because of `record`. A hosted call is only observed once it has run."""
    if record.event == Event.TOOL_OBSERVED:
        return not record.data.hosted
    return record.event in (Event.TOOL_STARTED, Event.APPROVAL_FORWARDED)


def covers(halt: Halt, call: Facts) -> bool:
    """A name that the call had and its record lacks could be the halted one, so it counts as that."""
    names = (call.tool or "", *call.mcp_names)
    is_named = any(fnmatchcase(name, pattern) for name in names for pattern in halt.tools)
    tool = not halt.tools or call.tool is None or is_named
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
    text = ""
    if isinstance(reason, str):
        text = " ".join(reason.split())
    if not (0 < len(text) <= MAX_REASON and text.isprintable()):
        raise ValueError(f"reason must say why, in 1 to {MAX_REASON:,} printable characters")
    return text
