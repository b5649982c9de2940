"""Flags for results that reach the model by another way than the gate: in a history, or from a provider.

Whoever sends a history can write anything in it. So it sets flags, which tighten, and never adds values.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import ANY_TOOL, Facts
from maf_audit.evidence.identity import checked_name, id_gap
from maf_audit.evidence.record import Record, decode, lookup
from maf_audit.gate.caller import Caller
from maf_audit.gate.memory import Additions, Memory
from maf_audit.gate.outage import Unreachable
from maf_audit.gate.run import Run
from maf_audit.log.store import Store, pages
from maf_audit.policy.remember import Found
from maf_audit.state.commit import Attempt

_MOST_NAMES = 32
_BLOCKS_FOR_AN_ID = 4
"""Some providers give every call the same few IDs. Not to find a call only ever sets a flag."""


class HeldResult(NamedTuple):
    """A result in what the model is sent, or in what it has answered."""

    tool: str | None
    """None if its call is not there, as when the provider keeps the history."""
    call_id: str | None = None
    occurrence_id: str | None = None
    reads_as_refusal: bool = False
    mcp_names: tuple[str, ...] = ()

    @property
    def id(self) -> str | None:
        """As the log's lookup columns have it."""
        name = self.occurrence_id or self.call_id
        gap = id_gap(name)
        if gap is None:
            return name
        return gap.sha256 and f"sha256:{gap.sha256}"


def tools_behind(results: Iterable[HeldResult]) -> tuple[str, ...]:
    """For a run's record. A replay must know that they may have set a flag."""
    names = {checked_name("tool", each.tool, {}) or ANY_TOOL for each in results}
    if len(names) > _MOST_NAMES:
        return (ANY_TOOL,)
    return tuple(sorted(names))


async def set_flags(run: Run, caller: Caller, held: Callable[[], Iterable[HeldResult]]) -> None:
    for memory in run.memories(run.services.judge, caller):
        if not memory.unset_flags():
            continue
        results = [
            each for each in held() if _may_set_a_flag(memory, each) and not _is_settled(run, memory, each)
        ]
        if not results:
            continue
        with suppress(Unreachable):  # the next turn tries again
            await _set_flags(run, caller, memory, results)


def _may_set_a_flag(memory: Memory, result: HeldResult) -> bool:
    return result.tool is None or any(
        entry.covers(result.tool, result.mcp_names) for entry in memory.unset_flags()
    )


def _name_of(run: Run, result: HeldResult) -> str:
    """A call ID may stand for another call in the next run's history."""
    return result.occurrence_id or f"{run.id} {result.call_id} {result.tool}"


def _is_settled(run: Run, memory: Memory, result: HeldResult) -> bool:
    return memory.is_settled(_name_of(run, result))


async def _set_flags(run: Run, caller: Caller, memory: Memory, results: Sequence[HeldResult]) -> None:
    await run.flush()  # a denial may still be in the queue
    ids = list({each.id for each in results if each.id})
    on_record = await run.log_if_able().read(partial(_records_with, ids=ids))

    tools: dict[str, str | None] = {}
    for result in results:
        records = _of_the_same_call(on_record.get(result.id, []), result, caller)
        tool = result.tool or (records[-1].data.tool if records else None)
        mcp_names = result.mcp_names or (records[-1].data.mcp_names if records else ())
        for entry in memory.unset_flags():
            if not (tool and entry.covers(tool, mcp_names)):
                continue
            if not _sets_nothing(result, records, memory.name_of(entry.id)):
                tools.setdefault(entry.id, checked_name("tool", tool, {}))
    if tools:
        plan = partial(_record, run=run, caller=caller, memory=memory, tools=tools)
        run.keep(await run.commit_if_able(plan))
    for result in results:
        memory.settle(_name_of(run, result))


async def _record(
    attempt: Attempt, run: Run, caller: Caller, memory: Memory, tools: dict[str, str | None]
) -> Additions:
    additions = Additions(attempt, run.keys, caller)
    await additions.prepare(memory, Found({name: [] for name in tools}, []), "history", tools)
    if additions:
        additions.put(attempt.note(Event.POLICY_REMEMBERED, additions.said_in(caller.facts)))
    return additions


def _records_with(store: Store, ids: Sequence[str]) -> dict[str | None, list[Record]]:
    found: defaultdict[str | None, list[Record]] = defaultdict(list)
    positions = store.positions(["occurrence_id", "call_id"], ids, _BLOCKS_FOR_AN_ID * (len(ids) + 1))
    for marks, some in pages(positions):
        for _, body in store.rows("body", f"idx IN ({marks})", some):
            record = decode(body)
            columns = lookup(record)
            for name in {columns.occurrence_id, columns.call_id} - {None}:
                found[name].append(record)
    return found


def _of_the_same_call(records: Sequence[Record], result: HeldResult, caller: Caller) -> list[Record]:
    """Providers reuse call IDs. So only this user's records count, and this session's if it has any."""
    same = [record for record in records if result.tool in (None, record.data.tool)]
    if result.occurrence_id:
        return same
    same = [record for record in same if _owner(record.data) == _owner(caller.facts)]
    session_id = None
    if caller.facts.correlation:
        session_id = caller.facts.correlation.session_id
    return [record for record in same if record.session_id == session_id] or same


def _owner(facts: Facts) -> tuple[str | None, str | None]:
    if facts.host:
        return facts.host.tenant, facts.host.user
    return None, None


def _sets_nothing(result: HeldResult, records: Sequence[Record], flag: str) -> bool:
    """Whether the log shows that the call did not run, or that the flag's `when` was false for it."""
    releases = (Event.TOOL_STARTED, Event.TOOL_OBSERVED, Event.APPROVAL_FORWARDED)
    started = {record.id for record in records if record.event in releases}
    started -= {record.data.start_id for record in records if record.data.ran == "no"}
    if not started:
        return bool(records) and (bool(result.occurrence_id) or result.reads_as_refusal)
    return started <= {
        record.data.start_id or record.id for record in records if flag in record.data.unmatched
    }
