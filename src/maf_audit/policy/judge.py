"""Putting a question to any policy. Whatever goes wrong, the answer is a denial."""

import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from maf_audit.evidence.decision import Decision, FixedReason, Outcome, RunInput, ToolCall
from maf_audit.evidence.facts import PolicyText, Source, digests_in
from maf_audit.evidence.identity import is_name
from maf_audit.evidence.share import Share
from maf_audit.policy.asking import Asking, BadAnswer
from maf_audit.policy.asking import Policy as Policy
from maf_audit.policy.combine import Combined, Validate, judges_input, members, run_finished, version_of
from maf_audit.policy.limits import Limit, limits_of
from maf_audit.policy.parts import names_handoff
from maf_audit.policy.recording import Recording
from maf_audit.policy.remember import entries_of
from maf_audit.policy.rules import (
    RuleError,
    Rules,
    called_by_function,
    recording_of,
    tool_rules,
    variables_of,
)

logger = logging.getLogger("maf_audit")

_NO_POLICY = Decision.allow()
_HIDDEN_RULES = (
    "The policy calls Rules whose limits, remember or rules on results would not apply. Use combine"
)


class Charge(NamedTuple):
    """What a call would take of one limit."""

    share: Share
    when_over: Decision


class Ruling(NamedTuple):
    """A decision, with what made it."""

    decision: Decision
    source: Source
    version: str | None = None
    """The policy's, when it was asked."""
    later_version: str | None = None
    """The policy's when it had answered, if that was another."""
    enforced: bool = True
    charges: tuple[Charge, ...] = ()
    halt_id: str | None = None
    textless: bool = False
    """See `Verdict.textless`."""

    @property
    def outcome(self) -> Outcome:
        """The outcome that takes effect."""
        if self.enforced:
            return self.decision.outcome
        return "allow"

    @property
    def bound_version(self) -> str | None:
        """What an approval binds to. If either of two versions may have decided, it is neither's."""
        if self.later_version is None:
            return self.version
        return f"{self.version} to {self.later_version}"

    def overruled(self, source: Source, reason: str) -> "Ruling":
        """Deny after all, keeping the name of the rule that led here."""
        denial = Decision("deny", FixedReason(reason), self.decision.rule, engine=self.decision.engine)
        return self._replace(decision=denial, source=source)


class Judge:
    """What is known of a policy before any call."""

    def __init__(self, policy: Policy | None, timeout: float) -> None:
        if policy is not None and not callable(policy):
            raise TypeError("policy must be Rules or a function. To use a file, pass Rules.load(path)")
        if not timeout > 0:
            raise ValueError("policy_timeout must be above zero")
        if not all(version is None or is_name(version) for version in map(version_of, members(policy))):
            raise ValueError("a policy's version must be 1 to 256 printable characters")
        self._policy = policy
        self._timeout = timeout
        self._may_suspend = any(type(member) is not Rules for member in members(policy))
        self.has_policy = policy is not None
        self.judges_input = judges_input(policy)
        self.rules = tuple(member for member in members(policy) if isinstance(member, Rules))
        """The policy if it is `Rules`, or each `Rules` that it combines."""
        self.limits = limits_of(rules.limits for rules in self.rules)
        self.remember = entries_of(rules.remember for rules in self.rules)
        self.flags = tuple(entry for entry in self.remember if entry.is_flag and entry.tools)
        """Those of the entries that a tool's result in a history can set."""
        self.result_rules = tuple(rules.result_rules for rules in self.rules if rules.result_rules)
        """A list for each `Rules`, since an allow in one must not skip those of another."""
        self.reads_input = self.judges_input or any(entry.moment == "input" for entry in self.remember)
        names = (name for rules in self.rules for name in rules.rule_ids)
        self.rule_ids = tuple(dict.fromkeys([*names, *(limit.id for limit in self.limits)]))
        self.recording = tuple(entry for rules in self.rules for entry in recording_of(rules))
        self.texts = tuple(dict.fromkeys(PolicyText(rules.version, rules.text) for rules in self.rules))
        """For the log to keep."""
        self.context = {name for rules in self.rules for name in variables_of(rules)} & {"counters", "now"}
        """What its rules read that a record would not otherwise hold exactly."""
        self.reads_counters = False
        """Learnt from the policy itself. From then on, the calls of a run take turns at it."""
        self._snapshot: Snapshot | None = None

    def snapshot(self) -> "Snapshot":
        """The policy as it is now. Take one for each call or input."""
        version, last = version_of(self._policy), self._snapshot
        if last and last.version == version:
            return last
        self._snapshot = snapshot = Snapshot(
            self,
            version,
            self.judges_input,
            self._may_suspend,
            self.recording,
            self.limits,
            not {text.version for text in self.texts}.issuperset(digests_in(version)),
            self._policy,
            self._timeout,
        )
        return snapshot

    def lets_change(self, tool: str, mcp_names: tuple[str, ...]) -> bool:
        """Whether a rule on this tool has `editable`. A function cannot say."""
        rules = (rule for each in self.rules for rule in tool_rules(each))
        return any(rule.decision.editable and rule.covers(tool, mcp_names) for rule in rules)

    def names_handoff(self, tool: str) -> bool:
        """Whether a rule, a limit or an entry to remember does. A function cannot say what it names."""
        patterns = [rule.tools for rules in self.rules for rule in tool_rules(rules)]
        patterns += [limit.tools for limit in self.limits] + [entry.tools for entry in self.remember]
        return any(names_handoff(tools, tool) for tools in patterns)

    def run_finished(self, run_id: str, *others: "Judge") -> None:
        """Tell this policy and those of `others`. One that they share is told once."""
        judges = dict.fromkeys((self, *others))
        for member in {id(member): member for judge in judges for member in members(judge._policy)}.values():
            run_finished(member, run_id)

    @property
    def version(self) -> str | None:
        return version_of(self._policy)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The policy and its version, read once for one call or input."""

    judge: Judge
    version: str | None
    judges_input: bool
    may_suspend: bool
    """False if `ask` never suspends."""
    recording: Recording
    limits: tuple[Limit, ...]
    textless: bool
    _policy: Any
    _timeout: float

    def denial(self, source: Source, reason: str) -> Ruling:
        """A check of our own says no, and the policy is not asked."""
        return Ruling(Decision.deny(FixedReason(reason)), source, self.version, textless=self.textless)

    def for_handoff(self, tool: str) -> "Snapshot":
        """Only its rules, and the limits that name this handoff."""
        limits = tuple(limit for limit in self.limits if names_handoff(limit.tools, tool))
        rules = None
        if self.judge.rules:
            rules = Combined(self.judge.rules)
        return replace(self, _policy=rules, limits=limits, may_suspend=False)

    def validating(self, validate: Validate) -> "Snapshot":
        """See `Combined.validating`. A single policy has accepted its own transform."""
        if not isinstance(self._policy, Combined):
            return self
        return replace(self, _policy=self._policy.validating(validate))

    async def ask(self, question: ToolCall | RunInput) -> Ruling:
        if self._policy is None or (isinstance(question, RunInput) and not self.judges_input):
            return Ruling(_NO_POLICY, "no_policy", self.version, textless=self.textless)
        if isinstance(question, ToolCall):
            function = self._policy
        else:
            function = self._policy.judge_input
        try:
            if self.may_suspend:
                return await self._ask_and_wait(function, question)
            return Ruling(function(question), "policy", self.version, textless=self.textless)
        except Exception as error:
            return Ruling(_failed(error), "policy_error", self.version, textless=self.textless)

    async def _ask_and_wait(self, function: Any, question: ToolCall | RunInput) -> Ruling:
        asking = Asking(self._timeout)
        called: list[Rules] = []

        async def work() -> Decision:
            called_by_function.set(called)  # in a task of its own, so there is nothing to reset
            if isinstance(self._policy, Combined):
                return await self._policy.decide(question, asking.ask)
            return await asking.ask(function, question)

        answer = await asking.in_time(work)
        if any(rules not in self.judge.rules for rules in called):
            answer = BadAnswer(_HIDDEN_RULES)
        now = version_of(self._policy)
        later_version = None if now == self.version else now or ""
        if isinstance(answer, BaseException):
            return Ruling(
                _failed(answer), "policy_error", self.version, later_version, textless=self.textless
            )
        return Ruling(answer, "policy", self.version, later_version, textless=self.textless)


def _failed(error: BaseException) -> Decision:
    rule = None
    if isinstance(error, RuleError):
        rule = error.rule
    if rule is not None:
        reason = f"Rule {rule} could not be evaluated"
    else:
        if isinstance(error, BadAnswer):
            reason = str(error)
        else:
            reason = f"The policy raised {type(error).__name__}"
    logger.warning("%s", reason)
    return Decision.deny(FixedReason(reason), rule=rule)
