"""What a policy is asked, and what it answers."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

from maf_audit.evidence.defaults import Default
from maf_audit.evidence.terms import GivenTerms, Terms, checked_editable, checked_expiry, checked_terms

Outcome = Literal["allow", "deny", "require_approval"]


class FixedReason(str):
    """A reason whose words stand in a rules file or in our own code, so that it cannot quote a call."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Counters:
    """What a run has spent so far, with what the run that it resumes had spent."""

    calls: int = 0
    """Calls let through, of any tool. The call being judged is not among them."""
    denials: int = 0
    by_tool: Mapping[str, int] = field(default_factory=dict)

    def with_call(self, tool: str, change: int = 1) -> "Counters":
        by_tool = {**self.by_tool, tool: self.by_tool.get(tool, 0) + change}
        return Counters(self.calls + change, self.denials, by_tool)

    def with_denial(self) -> "Counters":
        return Counters(self.calls, self.denials + 1, self.by_tool)

    def at_least(self, other: "Counters") -> "Counters":
        """The higher of each count. Two views of one history must not be added up."""
        by_tool = {
            tool: max(self.by_tool.get(tool, 0), other.by_tool.get(tool, 0))
            for tool in {**self.by_tool, **other.by_tool}
        }
        return Counters(sum(by_tool.values()), max(self.denials, other.denials), by_tool)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Question:
    run_id: str = ""
    session_id: str | None = None
    agent: str | None = None
    """The agent's name."""
    agent_id: str | None = None
    tenant: str | None = None
    user: str | None = None
    counters: Counters = field(default_factory=Counters)
    facts: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What the application told the policy, through `scope` or the resolver."""
    seen: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What the conversation remembers, by the IDs in `remember:`. Each is a truth value or a list."""
    dropped: frozenset[str] = frozenset()
    """The names and facts that lack their value because it was unfit to record, not resolved, or lost."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC), compare=False)
    """When the policy was asked."""
    _lost_facts: Container[str] | None = field(default=None, repr=False, compare=False)
    """If facts were dropped, the names that they may have had. None stands for any name."""

    def _lacks_fact(self, name: str) -> bool:
        """Whether the fact may exist though `facts` does not have it."""
        if "facts" not in self.dropped or name in self.facts:
            return False
        return self._lost_facts is None or name in self._lost_facts


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInput(_Question):
    """The text that a run was given, before the model sees it."""

    text: str = field(repr=False)
    """Of all its messages, with any history that the caller sent along."""
    user_message: str = field(default="", repr=False)
    """The text of the last message from the user that has any."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall(_Question):
    """One call, with the arguments that the tool would get. An ID that failed validation is None."""

    tool: str
    arguments: Mapping[str, Any] = field(repr=False)
    call_id: str | None = None
    occurrence_id: str | None = None
    mcp_names: tuple[str, ...] = ()
    """Its name on its MCP server, as sent and as MAF respells it, where those differ from `tool`."""
    _defaults: tuple[Default, ...] = field(default=(), repr=False, compare=False)
    """The parts of `arguments` that nobody sent."""
    _is_handoff: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolResult(ToolCall):
    """A call that has started, for `remember:` and for rules on results."""

    approvers: tuple[str, ...] = ()
    result: Any = field(default=None, repr=False)
    """What the function returned, once it has."""


@dataclass(frozen=True, slots=True)
class Engine:
    """An outside policy engine's own names for the action, copied as they are."""

    name: str
    input_identity: str | None = None
    enforced_identity: str | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    """A policy's answer. `reason` is told to the model and sealed in the log; `rule` names what decided."""

    outcome: Outcome
    reason: str | None = None
    rule: str | None = None
    arguments: Mapping[str, Any] | None = field(default=None, repr=False)
    engine: Engine | None = None
    approvers: Terms = ()
    expires: timedelta | None = None
    editable: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.outcome not in ("allow", "deny", "require_approval"):
            raise ValueError("outcome must be allow, deny or require_approval")
        if not isinstance(self.reason, str | None) or not isinstance(self.rule, str | None):
            raise TypeError("reason and rule must be text")
        if not isinstance(self.arguments, Mapping | None):
            raise TypeError("arguments must be a mapping")
        if self.editable != ():
            if self.outcome != "require_approval":
                raise ValueError("editable goes only with require_approval")
            object.__setattr__(self, "editable", checked_editable(self.editable))
        if self.approvers != () or self.expires is not None:
            if self.outcome != "require_approval":
                raise ValueError("approvers and expires go only with require_approval")
            object.__setattr__(self, "approvers", checked_terms(self.approvers))
            object.__setattr__(
                self, "expires", None if self.expires is None else checked_expiry(self.expires)
            )

    @classmethod
    def allow(cls, reason: str | None = None, *, rule: str | None = None) -> Self:
        return cls("allow", reason, rule)

    @classmethod
    def deny(cls, reason: str, *, rule: str | None = None) -> Self:
        return cls("deny", reason, rule)

    @classmethod
    def require_approval(
        cls,
        reason: str,
        *,
        rule: str | None = None,
        approvers: GivenTerms | None = None,
        expires: timedelta | str | None = None,
        editable: str | Iterable[str] = (),
    ) -> Self:
        """The terms are as in a rule, such as `{"role": "manager", "count": 2}`, `"4h"` and `["amount"]`."""
        terms = () if approvers is None else checked_terms(approvers)
        lifetime = None if expires is None else checked_expiry(expires)
        names = checked_editable(editable)
        return cls("require_approval", reason, rule, approvers=terms, expires=lifetime, editable=names)

    @classmethod
    def transform(
        cls, arguments: Mapping[str, Any], reason: str | None = None, *, rule: str | None = None
    ) -> Self:
        """Allow the call, with `arguments` in place of all of its own."""
        if arguments is None:
            raise TypeError("arguments must be a mapping")
        return cls("allow", reason, rule, arguments)
