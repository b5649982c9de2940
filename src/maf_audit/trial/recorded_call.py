"""A call as its policy saw it, made again from its record, with a reason for each part that is missing."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from maf_audit.evidence.decision import Counters, ToolResult
from maf_audit.evidence.defaults import Default
from maf_audit.evidence.facts import ASKED, FACT, RECORDED, REST, python_value
from maf_audit.evidence.record import Record
from maf_audit.evidence.value_types import OPAQUE, Ambiguous, Unsent, restored
from maf_audit.gate.caller import Caller
from maf_audit.log.sealed import Unsealed
from maf_audit.policy.syntax import Path

Unseal = Callable[[Record], Unsealed]

SEALED = "is sealed. Pass --unseal"
_ABSENT = object()
_NO_COUNTERS = Counters()


class Undecided(Exception):
    """The answer depends on something that the log does not have. The message says what."""


@dataclass(slots=True)
class OnRecord:
    """Which of the values that a condition can read are on record."""

    whole: set[Path] = field(default_factory=lambda: {("tool",), ("identity",), ("now",), ("approvers",)})
    """These are known, or known to be absent, but for their `holes`."""
    holes: dict[Path, str] = field(default_factory=dict)
    """Each with the words that follow its name."""
    was_missed: bool = False
    """Whether anything has asked for what it lacks."""

    def lacks(self, path: Path) -> str | None:
        """Why a read of `path` cannot be answered, if it cannot."""
        cause = self._lacks(path)
        self.was_missed |= cause is not None
        return cause

    def _lacks(self, path: Path) -> str | None:
        for length in range(len(path), 0, -1):
            above = path[:length]
            if above in self.holes:
                return f"{'.'.join(above)} {self.holes[above]}"
            if above in self.whole:
                inside = next((hole for hole in self.holes if hole[: len(path)] == path), None)
                if not inside:
                    return None
                return f"{'.'.join(inside)} {self.holes[inside]}"
        return f"{'.'.join(path)} is not on record{_advice(path)}"


def _advice(path: Path) -> str:
    key = {"arguments": "sealed", "facts": "facts"}.get(path[0])
    name = ".".join(path[1:]) or '"*"'
    if not key:
        return ""
    return f". Add {key}: [{name}] to record:"


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordedCall(ToolResult):
    on_record: OnRecord

    def after_transform(self, arguments: Mapping[str, Any], names: Collection[str]) -> "RecordedCall":
        """With `arguments`, of which a rule has set `names`."""
        paths = {("arguments", name) for name in names}
        holes = {path: why for path, why in self.on_record.holes.items() if path[:2] not in paths}
        return replace(self, arguments=arguments, on_record=OnRecord(self.on_record.whole | paths, holes))


def recorded_call(record: Record, unsealed: Unsealed | None, *, as_run: bool = False) -> RecordedCall:
    """With the arguments that the policy was asked about, or `as_run`, after any transform.

    It has no counters. Whoever knows them adds those.
    """
    facts, on_record = record.data, OnRecord()
    values = _Values(record, unsealed, on_record)
    arguments = values.read("arguments", RECORDED, None if as_run else ASKED)
    who = Caller(record.run_id or "", facts).question(_NO_COUNTERS)
    who["facts"] = values.read("facts", FACT)
    if facts.gaps:
        _note_gaps(record, who, on_record)
    correlation = facts.correlation
    return RecordedCall(
        tool=facts.tool or "",
        arguments=arguments,
        call_id=correlation.call_id if correlation else None,
        occurrence_id=correlation.occurrence_id if correlation else None,
        approvers=facts.approval.names if facts.approval else (),
        mcp_names=facts.mcp_names,
        now=datetime.fromisoformat(facts.judged_at or record.time),
        _is_handoff=facts.handoff is not None,
        _defaults=tuple(values.unsent),
        on_record=on_record,
        **who,
    )


def _note_gaps(record: Record, who: dict[str, Any], on_record: OnRecord) -> None:
    gaps = record.data.gaps
    if "run" in gaps:  # as the gate treats a task that has outlived its run
        who |= {"user": None, "tenant": None, "facts": {}}
        who["dropped"] |= {"user", "tenant", "facts"}
    elif "facts" in gaps:  # only the keys' holder can tell which ones the resume had lost
        on_record.holes["facts",] = "were lost in a resume"
        on_record.whole -= {
            path
            for path in on_record.whole
            if path[0] == "facts" and who["facts"].keys().isdisjoint(path[1:2])
        }
    if "occurrence_id" in gaps and gaps["occurrence_id"].reason == "reused":
        on_record.holes["identity", "occurrence_id"] = "was used twice, and left out"


@dataclass(frozen=True, slots=True)
class _Missing:
    why: str


class _Values:
    def __init__(self, record: Record, unsealed: Unsealed | None, on_record: OnRecord) -> None:
        self._facts, self._unsealed, self._on_record = record.data, unsealed, on_record
        self.unsent: list[Default] = []

    def read(self, variable: str, prefix: str, over: str | None = None) -> dict[str, Any]:
        """The values whose names start with `prefix`. Those that start with `over` take their place."""
        found = dict(self._named(prefix))
        if over and (self._facts.asked or self._facts.sealed or self._facts.gaps or self._facts.types):
            found.update(self._named(over))
        rest = found.pop(REST, {})
        parts = {tuple(name.split(".")): value for name, value in found.items()}
        if isinstance(rest, _Missing):
            self._on_record.holes[variable,] = f"has a part that {rest.why}"
        elif rest is not _ABSENT:
            parts = {(name,): value for name, value in rest.items()} | parts
            if variable in self._facts.complete:
                self._on_record.whole.add((variable,))

        tree: dict[str, Any] = {}
        for path in sorted(parts, key=lambda path: (parts[path] is _ABSENT, len(path))):
            self._put(tree, (variable, *path), parts[path])
        return tree

    def _named(self, prefix: str) -> Iterator[tuple[str, Any]]:
        facts = self._facts
        clear = {RECORDED: facts.recorded, ASKED: facts.asked}.get(prefix)
        for name, text in (clear or {}).items():
            yield name, self._restored(prefix + name, python_value(text))
        for name in facts.sealed or ():
            if not name.startswith(prefix):
                continue
            if self._unsealed is None:
                yield name.removeprefix(prefix), _Missing(SEALED)
            elif opening := self._unsealed.get(name):
                yield name.removeprefix(prefix), self._restored(name, opening.value)
            else:
                yield name.removeprefix(prefix), _Missing("was erased")
        for name, gap in facts.gaps.items():
            if name.startswith(prefix):
                is_absent = gap.reason == "absent" and (facts.types or {}).get(name) != OPAQUE
                missing = _Missing(f"could not be recorded ({gap.reason})")
                yield name.removeprefix(prefix), _ABSENT if is_absent else missing

    def _restored(self, name: str, value: Any) -> Any:
        types = self._facts.types
        value = restored(value, types[name].split() if types and name in types else ())
        if value is Ambiguous:
            return _Missing("is not on record as the policy saw it")
        return value

    def _put(self, tree: dict[str, Any], path: Path, value: Any) -> None:
        on_record = self._on_record
        parent: Any = tree
        for name in path[1:-1]:
            if isinstance(parent, dict):
                if value is _ABSENT:
                    parent = parent.get(name)
                else:
                    parent = parent.setdefault(name, {})
        if isinstance(value, _Missing):
            if not any(path[:length] in on_record.whole for length in range(2, len(path))):
                on_record.holes[path] = value.why
        elif isinstance(parent, dict):  # else a field is absent, and so may be the object around it
            on_record.whole.add(path)
            on_record.holes.pop(path, None)
            if value is not _ABSENT:
                parent[path[-1]] = self._marked(value, path, path)

    def _marked(self, value: Any, path: tuple[Any, ...], named: Path) -> Any:
        """`value`, with its stand-ins noted and replaced. `named` is as much of `path` as a read can name."""
        if isinstance(value, dict):
            inner = {key: (*named, key) if named == path else named for key in value}
            return {key: self._marked(item, (*path, key), inner[key]) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, (*path, place), named) for place, item in enumerate(value)]
        if value is Ambiguous:
            self._on_record.holes[named] = "has a type that its record leaves open. Record it by its own name"
        elif value is Unsent:
            self.unsent.append(Default(path[1:], None))
        else:
            return value
        return None
