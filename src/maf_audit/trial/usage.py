"""How each tool was used in a period: the counts and ranges from which a draft is written."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import RECORDED, REST, OfferedTool
from maf_audit.evidence.record import Record
from maf_audit.evidence.terms import Terms
from maf_audit.log.source import Query
from maf_audit.policy.values import Converter, Unjudgeable
from maf_audit.trial.recorded_call import Unseal, recorded_call
from maf_audit.trial.tally import Replayer

MOST_CHOICES = 5
_MOST_NAMES = 1000
"""Of agents, and of tools at a provider."""


@dataclass
class Spread:
    """The values that one argument had."""

    count: int = 0
    """The calls of which we know it."""
    nulls: int = 0
    """Those of them in which it was null or absent."""
    least: int | float | None = None
    most: int | float | None = None
    texts: set[str] = field(default_factory=set)
    """One more than `MOST_CHOICES` at most."""
    is_mixed: bool = False
    """It had a value that is neither a number that CEL holds exactly, nor text."""
    is_sealed: bool = False

    def add(self, value: Any) -> None:
        self.count += 1
        if type(value) is Decimal:
            try:
                value = Converter().convert(value)
            except Unjudgeable:
                self.is_mixed = True
                return
        if value is None:
            self.nulls += 1
        elif type(value) in (int, float) and abs(value) < 2**53:
            if self.least is None:
                self.least = value
            else:
                self.least = min(self.least, value)
            if self.most is None:
                self.most = value
            else:
                self.most = max(self.most, value)
        elif type(value) is not str:
            self.is_mixed = True
        elif len(self.texts) <= MOST_CHOICES:
            self.texts.add(value[:100])


@dataclass
class Calls:
    count: int = 0
    arguments: defaultdict[str, Spread] = field(default_factory=lambda: defaultdict(Spread))


@dataclass
class ToolUse:
    agents: set[str | None] = field(default_factory=set)
    mcp_names: tuple[str, ...] = ()
    is_handoff: bool = False
    """If so, the default does not apply to it."""
    ran: int = 0
    free: Calls = field(default_factory=Calls)
    """Those for which no rule wanted an approval."""
    asked: Calls = field(default_factory=Calls)
    refused: Calls = field(default_factory=Calls)
    """Those that a rule denied."""
    terms: set[Terms] = field(default_factory=set)
    editable: set[str] = field(default_factory=set)
    own_requests: int = 0
    """Made by the tool itself, with `always_require`."""
    named_grants: int = 0
    """The calls that ran on one of those, with an approver's name."""
    denied: int = 0
    transformed: int = 0
    observed: Counter[str] = field(default_factory=Counter)
    """What a policy that was not enforced would have done."""
    rules: dict[str | None, set[str | None]] = field(default_factory=dict)
    """Those that denied, asked or transformed, by their policy's version, the latest last."""
    passed_under: set[str | None] = field(default_factory=set)
    """The versions under which a call ran or was asked about. None where no rules were enforced."""
    has_sealed: bool = False
    """It has values that were not opened."""

    @property
    def needs_rules(self) -> bool:
        return bool(self.free.count or self.asked.count or self.own_requests or self.is_handoff)


class Usage(Replayer):
    def __init__(self, period: Query, unseal: Unseal | None) -> None:
        super().__init__(period, unseal)
        self.tools: defaultdict[str, ToolUse] = defaultdict(ToolUse)
        self.offered: dict[tuple[str | None, str], OfferedTool] = {}
        self.agents: set[str | None] = set()
        self.ungoverned = Counter[str]()
        self.versions: dict[str | None, bool] = {}
        """Of the policies that decided, the latest last, and whether each was always enforced."""
        self.is_enforced = False
        """Whether the latest decision was."""
        self.handoffs = Counter[str]()
        """Those that were made, whether or not a policy was asked."""
        self.unnamed = 0
        """The calls that ran of tools whose names are unfit for a record."""
        self.asking_limits: set[str | None] = set()
        self.times: tuple[str, str] | None = None

    def _read(self, record: Record) -> None:
        facts = record.data
        if facts.offered:
            self.offered.update(((tool.agent, tool.name), tool) for tool in facts.offered)
        if (
            record.event == Event.RUN_STARTED
            and len(self.agents) < _MOST_NAMES
            and self._is_in_period(record)
        ):
            self.agents.add(facts.agent.name if facts.agent else None)
        if record.event == Event.TOOL_STARTED and facts.tool is None and self._is_in_period(record):
            self.unnamed += 1
        if facts.tool is None or facts.start_id or not self._is_in_period(record):
            return
        if record.event == Event.RUN_HANDED_OFF:
            self.handoffs[facts.tool] += 1
        elif record.event == Event.TOOL_OBSERVED:
            if facts.tool in self.ungoverned or len(self.ungoverned) < _MOST_NAMES:
                self.ungoverned[facts.tool] += 1
        elif facts.registered and record.event in (
            Event.TOOL_STARTED,
            Event.TOOL_DENIED,
            Event.APPROVAL_REQUESTED,
        ):
            self._read_call(record, self.tools[facts.tool])

    def _read_call(self, record: Record, use: ToolUse) -> None:
        facts = record.data
        verdict, approval = facts.decision, facts.approval
        use.agents.add(facts.agent.name if facts.agent else None)
        use.mcp_names, use.is_handoff = facts.mcp_names, facts.handoff is not None
        self.times = (self.times[0] if self.times else record.time), record.time
        if record.event == Event.TOOL_DENIED:
            use.denied += 1
        elif record.event == Event.TOOL_STARTED:
            use.ran += 1
            use.named_grants += bool(approval and approval.kind == "always_require" and approval.approver)
        elif approval and approval.kind == "always_require":
            use.own_requests += 1
        if verdict is None or verdict.source == "framework":
            return
        if verdict.source != "halt":  # which is enforced in any mode
            was_enforced = self.versions.pop(verdict.policy_version, True)
            self.versions[verdict.policy_version] = was_enforced and verdict.enforced
            self.is_enforced = verdict.enforced
        if record.event == Event.TOOL_DENIED:
            if verdict.source in ("policy", "policy_error", "approval"):
                use.rules[verdict.policy_version] = use.rules.pop(verdict.policy_version, set())
                self._take_values(record, use, use.refused)
            return

        is_unenforced = not verdict.enforced and (verdict.outcome != "allow" or verdict.transformed)
        use.passed_under.add(None if is_unenforced else verdict.policy_version)
        if not verdict.enforced and verdict.outcome != "allow":
            use.observed[verdict.outcome] += 1
        asks = verdict.enforced and verdict.outcome == "require_approval"
        if asks and verdict.source == "policy_limit":
            self.asking_limits.add(verdict.rule)
            asks = False
        transforms = verdict.enforced and verdict.transformed
        if asks or transforms:
            rules = use.rules.pop(verdict.policy_version, set())
            use.rules[verdict.policy_version] = rules | {verdict.rule}
        if asks and record.event == Event.APPROVAL_REQUESTED and approval:
            use.terms.add(approval.approvers)
            use.editable.update(approval.editable)
        if not (approval and approval.kind in ("policy", "asked_again") and approval.request_record):
            use.transformed += transforms
        elif asks and use.asked.count:  # it was taken in with its request
            return
        self._take_values(record, use, use.asked if asks else use.free)

    def _take_values(self, record: Record, use: ToolUse, calls: Calls) -> None:
        calls.count += 1
        facts = record.data
        if not (facts.recorded or facts.sealed or facts.gaps):
            return
        sealed = [name.removeprefix(RECORDED) for name in facts.sealed or () if name.startswith(RECORDED)]
        absent = (name.removeprefix(RECORDED) for name in facts.gaps if name.startswith(RECORDED))
        use.has_sealed |= bool(sealed) and self._unseal is None
        call = recorded_call(record, self._unsealed(record))
        for name in (*(facts.recorded or ()), *sealed, *absent):
            path = name.split(".")
            if name == REST or call.on_record.lacks(("arguments", *path)):
                continue
            value: Any = call.arguments
            for step in path:
                if isinstance(value, dict):
                    value = value.get(step)
                else:
                    value = None
            spread = calls.arguments[name]
            spread.add(value)
            spread.is_sealed |= name in sealed
