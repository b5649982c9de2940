"""A run's use of what its conversation remembers: `seen` for the policy, and additions for the records."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.decision import RunInput, ToolResult
from maf_audit.evidence.facts import Facts, Recalled, Remembered, Via
from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.record import Record
from maf_audit.gate.caller import Caller
from maf_audit.gate.outage import Unreachable
from maf_audit.log.sealed import Opening, Owner, row_of
from maf_audit.log.signing import Keys
from maf_audit.policy.judge import Judge, Ruling
from maf_audit.policy.remember import Found, Moment, RememberEntry, find
from maf_audit.policy.values import Unjudgeable
from maf_audit.state import memory_rows
from maf_audit.state.commit import Attempt, Log
from maf_audit.state.memory import NO_ENTRIES, Seen, after_additions, encode, origin_of, sealed_name
from maf_audit.state.memory_rows import Copies, Copy


class Outdated(Exception):
    """The policy was shown an old `seen`, so it must be asked again."""


class EntryKeys(NamedTuple):
    """How the log names one policy's entries in one conversation."""

    conversation: str
    by_id: dict[str, str]
    """Empty if we cannot tell whose conversation it is."""

    @staticmethod
    def of(keys: Keys, judge: Judge, conversation: str | None, *, shadow: bool) -> "EntryKeys":
        if conversation is None:
            return EntryKeys("", {})
        digest = keys.derive("shadow memory" if shadow else "memory", conversation)[:16].hex()
        return EntryKeys(digest, {entry.id: f"{digest}/{entry.digest}" for entry in judge.remember})


class Memory:
    """One policy's entries in one conversation, for one call or input."""

    def __init__(self, copies: Copies, keys: EntryKeys, judge: Judge, *, shadow: bool) -> None:
        self.copies, self.entries, self.is_shadow = copies, judge.remember, shadow
        self._conversation, self.keys = keys
        self._judge = judge
        self._shown: dict[str, Copy] = {}
        self.seen = NO_ENTRIES

    def name_of(self, entry_id: str) -> str:
        return sealed_name(entry_id, shadow=self.is_shadow)

    async def refresh(self, log: Log) -> dict[str, Copy]:
        """The entries as the log has them, by their keys."""
        try:
            return await self.copies.refresh(
                log, {key: self.name_of(name) for name, key in self.keys.items()}
            )
        except Unreachable:  # nothing is enforced, and the run goes on with what this worker knows
            return {}

    async def look(self, log: Log, *, may_guess: bool) -> None:
        """Make `seen`. A guess is this worker's last copy, and `require_current` finds a wrong one."""
        fresh = {} if may_guess else await self.refresh(log)
        self._shown = {name: fresh.get(key) or self.copies.get(key) for name, key in self.keys.items()}
        kept = {name: copy.kept for name, copy in self._shown.items()}
        self.seen = Seen(self.entries, kept if self.keys else None)

    def checked(self, ruling: Ruling) -> Ruling:
        """`ruling`, unless the policy has read what it could not be given."""
        if self.seen.problem is None:
            return ruling
        failed_rule = ruling.source == "policy_error" and ruling.decision.rule
        what = "The policy"
        if failed_rule:
            what = f"Rule {failed_rule}"
        return ruling.overruled("policy_error", f"{what} could not be evaluated: {self.seen.problem}")

    def recalled(self, arguments: object) -> tuple[Recalled, ...]:
        return self.seen.recalled(self.keys, arguments)

    async def require_current(self, attempt: Attempt) -> None:
        """Let `attempt` land only if what the policy has read still holds. Raises `Outdated`."""
        for name in self.seen.read:
            if not await memory_rows.is_current(attempt, self.keys[name], self._shown[name]):
                raise Outdated

    def find(
        self, moment: Moment, question: ToolResult | RunInput, entries: Sequence[RememberEntry] | None = None
    ) -> Found:
        found = find(self.entries if entries is None else entries, moment, question)
        if found.additions and not self.keys:  # the next turn may know its user, and find nothing of this one
            name = next(iter(found.additions))
            return found._replace(
                problem=f"{name} could not be remembered, since the user or tenant is not known"
            )
        return found

    def find_in_input(self, whole: RunInput, said: RunInput | None) -> Found:
        """Values come only from what a person has just `said`. The problem may be that a list is full."""
        flags = self.find("input", whole, [entry for entry in self.entries if entry.is_flag])
        lists = Found({}, [])
        if said:
            lists = self.find("input", said, [entry for entry in self.entries if not entry.is_flag])
        found = Found(flags.additions | lists.additions, [], flags.problem or lists.problem)
        try:
            after_additions(
                {name: copy.kept for name, copy in self._shown.items()}, self.entries, found.additions
            )
        except Unjudgeable as error:
            return found._replace(problem=str(error))
        return found

    # A history holds the same results turn after turn, so a worker notes the calls that it has dealt with.

    def unset_flags(self) -> list[RememberEntry]:
        """Of tools, as far as this worker knows."""
        flags = self._judge.flags if self.keys else ()
        return [entry for entry in flags if not self.copies.get(self.keys[entry.id]).kept.origins]

    def settle(self, call: str) -> None:
        if self._judge.flags:
            self.copies.settle((self._conversation, self._judge.version, call))

    def is_settled(self, call: str) -> bool:
        return (self._conversation, self._judge.version, call) in self.copies.settled


def in_force(memories: Sequence[Memory]) -> Memory | None:
    return next((memory for memory in memories if not memory.is_shadow), None)


def seen_in(memories: Sequence[Memory], *, shadow: bool) -> Seen:
    """For the policy in force, or for the shadow."""
    return next((memory.seen for memory in memories if memory.is_shadow == shadow), NO_ENTRIES)


class _Pending(NamedTuple):
    memory: Memory
    remembered: Remembered
    before: Copy
    values: list[Any]
    opening: Opening | None


class Additions:
    """What one attempt adds. `prepare` comes before its record is made, `put` after, and then `landed`."""

    def __init__(self, attempt: Attempt, keys: Keys, caller: Caller) -> None:
        self._attempt, self._keys, self._caller = attempt, keys, caller
        self._pending: list[_Pending] = []
        self._unmatched: list[str] = []
        self._record: Record | None = None

    def __bool__(self) -> bool:
        return bool(self._pending)

    async def prepare(
        self, memory: Memory, found: Found, via: Via = "call", tools: Mapping[str, str | None] | None = None
    ) -> str | None:
        """Take in what is new. Returns why a list has no room, and then takes in only the flags.

        `tools` has the tool behind each entry, for a record that is not that call's own.
        """
        self._unmatched += map(memory.name_of, found.unmatched)
        may_guess = self._attempt.is_first or not found.additions
        fresh = {}
        if not may_guess:
            fresh = await memory.refresh(self._attempt.log)
        pending, problem = [], None
        for entry in memory.entries:
            if entry.id not in found.additions or not memory.keys:
                continue
            key = memory.keys[entry.id]
            before = fresh.get(key) or memory.copies.get(key)
            try:
                values = before.kept.news(entry, found.additions[entry.id])
            except Unjudgeable as error:
                problem = str(error)
                continue
            if values is not None:
                place, tool = len(before.kept.origins), tools and tools[entry.id]
                added = Remembered(entry.id, key, place, via, tool or None, memory.is_shadow)
                opening = Opening.of(encode(values)) if values else None
                pending.append(_Pending(memory, added, before, values, opening))
        self._pending += (each for each in pending if not (problem and each.values))
        return problem

    def said_in(self, facts: Facts) -> Facts:
        """`facts` with these additions, and the commitments to their values."""
        sealed = dict(facts.sealed or {})
        for memory, remembered, _, _, opening in self._pending:
            if opening:
                sealed[memory.name_of(remembered.id)] = opening.commitment
        return replace(
            facts,
            remembered=tuple(each.remembered for each in self._pending),
            unmatched=(*facts.unmatched, *self._unmatched),
            sealed=sealed or None,
        )

    def put(self, record: Record) -> None:
        self._record = record
        for memory, remembered, _, _, opening in self._pending:
            memory_rows.put(self._attempt, record, remembered)
            if opening:
                name = memory.name_of(remembered.id)
                self._attempt.effects.append(row_of(self._keys, record, name, opening, self._owners(record)))

    def _owners(self, record: Record) -> list[Owner]:
        """By whom `forget` finds the values: whoever has the call, a run around it, or the conversation."""
        caller = self._caller
        owners = [owner for facts in (record.data, *caller.around) for owner in Owner.all_of(facts)]
        session_id = caller.conversation.session_id
        return [*owners, Owner((caller.outermost or caller).user, session_id and fingerprint(session_id))]

    def landed(self) -> None:
        if self._record is None:
            return
        for memory, remembered, before, values, _ in self._pending:
            kept = before.kept.after(origin_of(self._record, remembered), values)
            memory.copies.keep(remembered.key, before._replace(kept=kept))
