"""`seen` in a replay.

What an entry takes from a call's arguments can be worked out again. Results and inputs are never on record.
So an entry that reads those is known only where the policy in force, or its shadow, had the same entry.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import ANY_TOOL, UNCHECKED, Recalled, Remembered
from maf_audit.evidence.record import Record
from maf_audit.log.scratch import SpillMap
from maf_audit.log.sealed import Unsealed
from maf_audit.policy.conditions import Expression
from maf_audit.policy.remember import RememberEntry, find
from maf_audit.policy.rules import Rules
from maf_audit.state.memory import Seen, encode, sealed_name
from maf_audit.trial.logged_policies import LoggedPolicies
from maf_audit.trial.partial import Partial
from maf_audit.trial.possible import Fate
from maf_audit.trial.recorded_call import SEALED, RecordedCall, Undecided

_NOT_HERE = "may hold something from records that are not here"
_MAY_HAVE_RUN = "depends on an earlier call that may or may not have run"
_LOG_WAS_DOWN = "may lack what came while the log was down"
_IN_HISTORY = "may have been set by a result in a run's input. Run these rules as a shadow first"
_NOT_KEPT = "reads a result or an input, and those are not on record. Run these rules as a shadow first"


class _Held(msgspec.Struct, array_like=True, gc=False):
    """Of one entry in one conversation, or of one addition to it."""

    is_set: bool = False
    values: list[bytes] = []
    doubt: str | None = None
    """Why it may hold more than that."""

    def joined(self, other: "_Held") -> "_Held":
        values = list(dict.fromkeys((*self.values, *other.values)))
        return _Held(self.is_set or other.is_set, values, self.doubt or other.doubt)


def with_partial_reads(entries: Sequence[RememberEntry]) -> list[RememberEntry]:
    def partial(expression: Expression | None) -> Expression | None:
        if not expression:
            return None
        return cast(Expression, Partial(expression))

    return [replace(entry, when=partial(entry.when), values=partial(entry.values)) for entry in entries]


def problem_at_start(entries: Sequence[RememberEntry], call: RecordedCall) -> str | None:
    """Why a flag's `when` fails on `call`, for which the gate denies it."""
    for entry in entries:
        try:
            if entry.when and (problem := find([entry], "start", call).problem):
                return problem
        except Undecided:  # its flag is then in doubt
            continue
    return None


class RecordedMemory:
    """The additions that were really made."""

    def __init__(self) -> None:
        self._additions = SpillMap(_Held)

    def add(self, record: Record, unsealed: Unsealed | None) -> None:
        for each in record.data.remembered:
            self._additions.put(f"{each.key}/{each.place}", _added(record, each, unsealed))

    def held(self, recalled: Recalled) -> _Held:
        held = _Held(is_set=recalled.count > 0)
        for place in range(recalled.count):
            addition = self._additions.get(f"{recalled.key}/{place}")
            if addition is None:
                return _Held(is_set=True, doubt=_NOT_HERE)
            held.values += addition.values
            held.doubt = held.doubt or addition.doubt
        return held

    def shown(self, record: Record, entries: Sequence[RememberEntry], call: RecordedCall) -> RecordedCall:
        """`call` with what its own decision says that it read."""
        read = {each.id: self.held(each) for each in record.data.recalled}
        return _with_seen(call, {entry: read[entry.id] for entry in entries if entry.id in read})


class ReplayedMemory:
    """What the entries of other rules would have held."""

    def __init__(self, rules: Rules, policies: LoggedPolicies) -> None:
        self._rules, self._policies = rules, policies
        self.entries = with_partial_reads(rules.remember)
        self._recorded = RecordedMemory()
        self._held = SpillMap(_Held)
        self._conversations = SpillMap(tuple[str, int])
        """By the ID of an outermost run: its conversation, and `_holes` when it began."""
        self._starts = SpillMap(Fate)
        self._holes = 0

    def lack_records(self) -> None:
        self._holes += 1

    def shown(self, record: Record, call: RecordedCall) -> RecordedCall:
        conversation = self._conversation(record)
        if conversation is None:  # as in the gate, a read fails
            call.on_record.whole.add(("seen",))
            return replace(call, seen=Seen(self.entries, None))
        return _with_seen(call, {entry: self._entry(record, conversation, entry) for entry in self.entries})

    def start(self, record: Record, call: RecordedCall, fate: Fate) -> None:
        """Take in the replay's decision on a call."""
        really_runs = record.event == Event.TOOL_STARTED
        if really_runs and self.waits_for_result(record):
            self._starts.put(record.id, fate)
        if fate in (Fate.DENIED, Fate.WAITS):
            return
        for entry in self._covering(record):
            if entry.moment == "start":
                self._add(record, entry, _computed_from(entry, call), is_sure=fate is Fate.RUNS)
            elif not really_runs:
                self._add(record, entry, _Held(doubt="depends on a call that did not run, and has no result"))

    def waits_for_result(self, record: Record) -> bool:
        return any(entry.moment == "result" for entry in self._covering(record))

    def end(self, record: Record, call: RecordedCall, unsealed: Unsealed | None) -> None:
        fate = self._starts.pop(record.data.start_id or "") or Fate.RUNS
        for entry in self._covering(record) if record.data.ran != "no" else ():
            if entry.moment != "result":
                continue
            if fate is Fate.RUNS:
                self._add(record, entry, self._from_result(record, entry, call, unsealed))
            elif fate is Fate.OPEN:
                self._add(record, entry, _Held(doubt=_MAY_HAVE_RUN))
            elif entry.reads_result and any(each.id == entry.id for each in record.data.remembered):
                # A value is on record only the first time, so a later call may have returned it again.
                self._add(record, entry, _Held(doubt="holds what a call returned that would not have run"))

    def read(self, record: Record, unsealed: Unsealed | None) -> None:
        """Take in any record, after `start` or `end`."""
        if record.event == Event.RUN_STARTED and not record.data.conversation:
            self._conversations.put(record.run_id or "", (self._conversation(record) or "", self._holes))
        self._recorded.add(record, unsealed)
        if record.event == Event.RUN_STARTED:
            self._read_input(record)
        reached_model = []
        if record.event == Event.TOOL_OBSERVED:
            reached_model = [record.data.tool]
        for each in record.data.remembered:
            if each.via == "input":
                self._join(
                    f"{self._conversation(record)} {each.shadow} {each.id}", _added(record, each, unsealed)
                )
            elif each.via == "history":
                reached_model.append(each.tool)
        for tool in filter(None, reached_model):
            for entry in self.entries:
                if entry.is_flag and entry.covers(tool):
                    self._add(record, entry, _Held(is_set=True))

    def _read_input(self, start: Record) -> None:
        """Note what it may have added, beyond what is on record."""
        history = start.data.history
        for entry in self.entries:
            if entry.moment == "input":
                if _log_was_down(start):
                    self._add(start, entry, _Held(doubt=_LOG_WAS_DOWN))
            elif entry.is_flag and (ANY_TOOL in history or any(map(entry.covers, history))):
                self._join(f"{self._conversation(start)} history {entry.id}", _Held(doubt=_IN_HISTORY))

    def _entry(self, record: Record, conversation: str, entry: RememberEntry) -> _Held:
        in_shadow = self._was_in_shadow(record, entry)
        held = self._held.get(f"{conversation} {entry.id}") or _Held()
        if entry.moment == "input":
            if in_shadow is None:
                return _Held(doubt=_NOT_KEPT)
            held = held.joined(self._held.get(f"{conversation} {in_shadow} {entry.id}") or _Held())
        elif entry.is_flag and not held.is_set and (in_shadow is None or _log_was_down(record)):
            held = held.joined(self._held.get(f"{conversation} history {entry.id}") or _Held())
        if self._holes and not self._is_whole(record, entry, in_shadow):
            return held.joined(_Held(doubt=_NOT_HERE))
        return held

    def _is_whole(self, record: Record, entry: RememberEntry, in_shadow: bool | None) -> bool:
        """Whether no missing record can have added to it. A session may have begun at any time."""
        run_id = record.data.conversation.run_id if record.data.conversation else record.run_id
        conversation, holes = self._conversations.get(run_id or "") or ("", -1)
        if holes == self._holes and conversation.endswith(f'"{run_id}"]'):
            return True
        recalled = next((each for each in record.data.recalled if each.id == entry.id), None)
        return (
            in_shadow is False and recalled is not None and self._recorded.held(recalled).doubt != _NOT_HERE
        )

    def _from_result(
        self, end: Record, entry: RememberEntry, call: RecordedCall, unsealed: Unsealed | None
    ) -> _Held:
        if end.event == Event.TOOL_FAILED:
            return _Held(is_set=entry.is_flag)
        is_in_force = (
            end.data.decision is not None and end.data.decision.policy_version == self._rules.version
        )
        may_be_withheld = any(
            rule.covers(call.tool, call.mcp_names) and (rule.when or rule.decision == "deny")
            for rule in self._rules.result_rules
        )
        was_withheld = any(each.action == "withheld" for each in end.data.result_rules)
        if not (is_in_force or entry.is_flag) and (may_be_withheld or was_withheld):
            return _Held(doubt="depends on whether a rule would have withheld a result")
        if not (entry.reads_result or was_withheld):
            return _computed_from(entry, call)
        in_shadow = self._was_in_shadow(end, entry)
        if in_shadow is None:
            return _Held(doubt=_NOT_KEPT)
        if _log_was_down(end):
            return _Held(doubt=_LOG_WAS_DOWN)
        added = (each for each in end.data.remembered if (each.id, each.shadow) == (entry.id, in_shadow))
        return next((_added(end, each, unsealed) for each in added), _Held())

    def _was_in_shadow(self, record: Record, entry: RememberEntry) -> bool | None:
        """False if the policy in force had this very entry, True if its shadow had, and else None."""
        for is_shadow, verdict in ((False, record.data.decision), (True, record.data.shadow)):
            members = []
            if verdict:
                members = self._policies.members(verdict.policy_version)
            if any(rules and entry in rules.remember for rules in members):
                return is_shadow
        return None

    def _covering(self, record: Record) -> Iterator[RememberEntry]:
        return (each for each in self.entries if each.covers(record.data.tool or "", record.data.mcp_names))

    def _add(self, record: Record, entry: RememberEntry, added: _Held, *, is_sure: bool = True) -> None:
        if added != _Held():
            self._join(
                f"{self._conversation(record)} {entry.id}", added if is_sure else _Held(doubt=_MAY_HAVE_RUN)
            )

    def _join(self, key: str, added: _Held) -> None:
        self._held.put(key, (self._held.get(key) or _Held()).joined(added))

    def _conversation(self, record: Record) -> str | None:
        """As `Caller.conversation_name`. A sub-agent's is that of the outermost run."""
        facts = record.data
        host, gaps = facts.host, facts.gaps
        if facts.conversation:
            outermost = self._conversations.get(facts.conversation.run_id)
            if outermost:
                return outermost[0] or None
        if "host" in gaps and not (host and host.user and host.tenant):
            return None
        unfit = {name: gap.sha256 for name, gap in gaps.items() if gap.sha256}
        run_id, session_id = record.run_id, record.session_id
        if facts.conversation:
            run_id, session_id = facts.conversation.run_id, facts.conversation.session_id
        tenant, user = (host.tenant, host.user) if host else (None, None)
        names = [tenant or unfit.get("host.tenant"), user or unfit.get("host.user")]
        return encode([*names, session_id or unfit.get("session_id") or run_id]).decode()


def _log_was_down(record: Record) -> bool:
    return UNCHECKED.items() <= record.data.gaps.items()


def _computed_from(entry: RememberEntry, call: RecordedCall) -> _Held:
    try:
        values = find([entry], entry.moment, call).additions.get(entry.id)
    except Undecided as cause:
        return _Held(doubt=f"depends on an earlier call of {call.tool}, whose {cause}")
    if values is None:
        return _Held()
    return _Held(True, list(map(encode, values)))


def _added(record: Record, remembered: Remembered, unsealed: Unsealed | None) -> _Held:
    name = sealed_name(remembered.id, shadow=remembered.shadow)
    if name not in (record.data.sealed or ()):
        return _Held(is_set=True)
    opening = unsealed.get(name) if unsealed else None
    if opening is None:
        return _Held(is_set=True, doubt=SEALED if unsealed is None else "was erased")
    return _Held(True, list(map(encode, msgspec.json.decode(opening.text))))


def _with_seen(call: RecordedCall, entries: dict[RememberEntry, _Held]) -> RecordedCall:
    seen: dict[str, Any] = {}
    for entry, held in entries.items():
        if held.doubt and not (entry.is_flag and held.is_set):
            call.on_record.holes["seen", entry.id] = held.doubt
            continue
        call.on_record.whole.add(("seen", entry.id))
        if entry.is_flag:
            seen[entry.id] = held.is_set
        else:
            seen[entry.id] = list(map(msgspec.json.decode, held.values))
    return replace(call, seen=seen)
