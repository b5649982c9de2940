"""Putting a question to any policy. Whatever goes wrong, the answer is a denial."""

import enum
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate
from typing import Any, NamedTuple

from maf_audit.evidence.decision import Decision, RunInput, ToolCall
from maf_audit.evidence.identity import Gap, Gaps, checked_name, fingerprint, is_name
from maf_audit.evidence.record import PolicyText, Source, Verdict
from maf_audit.evidence.values import SECRETS
from maf_audit.policy.asking import Asking, BadAnswer
from maf_audit.policy.asking import Policy as Policy
from maf_audit.policy.combine import Combined, Validate, judges_input, members, run_finished, version_of
from maf_audit.policy.limits import Limit, limits_of
from maf_audit.policy.recording import Recording, names_for
from maf_audit.policy.rules import RuleError, Rules, is_fixed_reason, recording_of

logger = logging.getLogger("maf_audit")

MAX_REASON = 1000
_SHORTEST_QUOTE = 3
_WORD = re.compile(r"\d+|[^\W\d_]+")
_BETWEEN_WORDS = re.compile(r"[\W_]+")


class Ruling(NamedTuple):
    decision: Decision
    source: Source
    quotes_payload: bool = False
    later_version: str | None = None
    """The policy's version when it had answered, if that was no longer the snapshot's."""

    @classmethod
    def denial(cls, source: Source, reason: str, rule: str | None = None) -> "Ruling":
        return cls(Decision.deny(reason, rule=rule), source)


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
        self._may_wait = any(type(member) is not Rules for member in members(policy))
        self.has_policy = policy is not None
        self.judges_input = judges_input(policy)
        self.rules = tuple(member for member in members(policy) if isinstance(member, Rules))
        """The policy if it is `Rules`, or each `Rules` that it combines."""
        self.limits = limits_of(rules.limits for rules in self.rules)
        names = (name for rules in self.rules for name in rules.rule_ids)
        self.rule_ids = tuple(dict.fromkeys([*names, *(limit.id for limit in self.limits)]))
        self.recording = tuple(entry for rules in self.rules for entry in recording_of(rules))
        self.texts = tuple(dict.fromkeys(PolicyText(rules.version, rules.text) for rules in self.rules))
        """For the log to keep."""

    def snapshot(self) -> "Snapshot":
        """The policy as it is now. Take one for each call or input."""
        return Snapshot(
            self.version,
            self.judges_input,
            self._may_wait,
            self.recording,
            self.limits,
            self._policy,
            self._timeout,
        )

    def run_finished(self, run_id: str, *others: "Judge") -> None:
        """Tell this policy and those of `others`. One that they share is told once."""
        policies = (self._policy, *(each._policy for each in others))
        for member in {id(member): member for policy in policies for member in members(policy)}.values():
            run_finished(member, run_id)

    @property
    def version(self) -> str | None:
        return version_of(self._policy)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The policy and its version, read once for one call or input."""

    version: str | None
    judges_input: bool
    may_wait: bool
    """False if `ask` never suspends."""
    recording: Recording
    limits: tuple[Limit, ...]
    _policy: Any
    _timeout: float

    def version_of(self, ruling: Ruling) -> str | None:
        """What an approval binds to. If either of two versions may have decided, it is neither's."""
        return self.version if ruling.later_version is None else f"{self.version} to {ruling.later_version}"

    def validating(self, validate: Validate) -> "Snapshot":
        """See `Combined.validating`. A single policy has accepted its own transform."""
        if not isinstance(self._policy, Combined):
            return self
        return replace(self, _policy=self._policy.validating(validate))

    async def ask(self, question: ToolCall | RunInput) -> Ruling:
        if self._policy is None or (isinstance(question, RunInput) and not self.judges_input):
            return Ruling(Decision.allow(), "no_policy")
        function = self._policy if isinstance(question, ToolCall) else self._policy.judge_input
        try:
            if self.may_wait:
                return await self._ask_and_wait(function, question)
            return Ruling(function(question), "policy")
        except Exception as error:
            return _failed(error)

    def verdict(self, ruling: Ruling, gaps: Gaps, *, enforced: bool, transformed: bool = False) -> Verdict:
        """`ruling` as it may be recorded."""
        decision = ruling.decision
        reason = " ".join(decision.reason.split()) if decision.reason else None
        if reason and ruling.quotes_payload:
            reason, gaps["reason"] = None, Gap("quotes_payload")
        elif reason and (len(reason) > MAX_REASON or not reason.isprintable()):
            gaps["reason"], reason = Gap("too_long" if reason.isprintable() else "not_printable"), None
        rule = None if decision.rule is None else checked_name("rule", decision.rule, gaps)
        if ruling.later_version is not None:
            # We can't tell a policy that decided and then reloaded from one that reloaded first.
            gaps["policy_version"] = Gap("changed_while_deciding", fingerprint(ruling.later_version))
        version = None if self.version is None else checked_name("policy_version", self.version, gaps)
        return Verdict(decision.outcome, enforced, transformed, ruling.source, rule, reason, version)

    async def _ask_and_wait(self, function: Any, question: ToolCall | RunInput) -> Ruling:
        asking = Asking(self._timeout)
        if isinstance(self._policy, Combined):
            answer = await asking.in_time(lambda: self._policy.decide(question, asking.ask))
        else:
            answer = await asking.in_time(lambda: asking.ask(function, question))
        if isinstance(answer, BaseException):
            ruling = _failed(answer)
        else:
            ruling = Ruling(answer, "policy", self._quotes_payload(answer, question))
        now = version_of(self._policy)
        return ruling if now == self.version else ruling._replace(later_version=now or "")

    def _quotes_payload(self, decision: Decision, question: ToolCall | RunInput) -> bool:
        reason = decision.reason
        if not reason or len(" ".join(reason.split())) > MAX_REASON:  # too long to be recorded anyway
            return False
        if any(type(each) is Rules and is_fixed_reason(each, reason) for each in members(self._policy)):
            return False
        said = (
            [question.arguments] if isinstance(question, ToolCall) else [question.text, question.user_message]
        )
        return quotes(reason, [said, question.facts, self._sealed_by(decision, question)])

    def _sealed_by(self, decision: Decision, question: ToolCall | RunInput) -> list[object]:
        """The arguments of a transform that are to be sealed, in whole or in part."""
        if not (decision.arguments and isinstance(question, ToolCall)):
            return []
        names = (name for name, sealed in names_for(self.recording, question.tool).items() if sealed)
        return [decision.arguments.get(name.partition(".")[0]) for name in names]


def _failed(error: BaseException) -> Ruling:
    rule = error.rule if isinstance(error, RuleError) else None
    if rule is not None:
        reason = f"Rule {rule} could not be evaluated"
    else:
        reason = str(error) if isinstance(error, BadAnswer) else f"The policy raised {type(error).__name__}"
    logger.warning("%s", reason)
    return Ruling.denial("policy_error", reason, rule)


def quotes(reason: str, payload: object) -> bool:
    """Whether `reason` holds a value of `payload`: as it is, or with other case, accents or punctuation."""
    words = _WORD.findall(_folded(reason))
    letters, word_ends = "".join(words), {0, *accumulate(map(len, words))}
    has_digits = any(word.isdecimal() for word in words)
    for text in _spellings(payload, has_digits):
        if not _SHORTEST_QUOTE <= len(text) <= 2 * len(reason):
            continue
        if text in reason or repr(text)[1:-1] in reason:
            return True
        # Whole words only, or "EUR" would be found in "amateur", and 500 in "5,000".
        wanted = _BETWEEN_WORDS.sub("", _folded(text))
        at = letters.find(wanted) if len(wanted) >= _SHORTEST_QUOTE else -1
        while at >= 0:
            if at in word_ends and at + len(wanted) in word_ends:
                return True
            at = letters.find(wanted, at + 1)
    return False


def _folded(text: str) -> str:
    """Accents come apart from their letters, and then count as punctuation."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKD", text).casefold()


def _spellings(value: object, numbers: bool) -> Iterator[str]:
    """How a reason might write each value in `value`. Numbers are skipped unless `numbers`."""
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _spellings(item, numbers)
    elif isinstance(value, enum.Enum):
        yield from (str(value), *_spellings(value.value, numbers))
    elif isinstance(value, SECRETS):
        secret = value.get_secret_value()
        yield from _spellings(
            secret.decode(errors="replace") if isinstance(secret, bytes) else secret, numbers
        )
    elif value is None or isinstance(value, bool):
        return
    elif not isinstance(value, int | float | Decimal):
        yield str(value)
    elif numbers and not (isinstance(value, int) and abs(value) > 1e300):
        text = str(value)
        yield text.removesuffix(".0")
        whole, point, fraction = text.partition(".")
        if point and fraction.isdecimal():  # 1234.5 may be written 1,234.50 or 1,234
            yield f"{whole}.{fraction.rstrip('0')}".removesuffix(".")
            if fraction.strip("0"):
                yield f"{value:.2f}"
            if len(whole) > _SHORTEST_QUOTE:
                yield from (whole, f"{value:.0f}")
