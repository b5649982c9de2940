"""Putting a question to any policy. Whatever goes wrong, the answer is a denial."""

import asyncio
import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from maf_audit.evidence.decision import Decision, RunInput, ToolCall
from maf_audit.evidence.identity import Gap, Gaps, checked_name
from maf_audit.evidence.record import PolicyText, Verdict
from maf_audit.policy.rules import RuleError, Rules

logger = logging.getLogger("maf_audit")

Policy = Callable[[ToolCall], Decision | Awaitable[Decision]]
Source = Literal["policy", "no_policy", "policy_error", "identity", "limit", "approval", "framework"]

MAX_REASON = 1000
_SHORTEST_QUOTE = 3


class Ruling(NamedTuple):
    decision: Decision
    source: Source
    quotes_payload: bool = False
    version: str | None = None
    """Set if the policy reloaded itself to answer. Read it through `Snapshot.version_of`."""

    @classmethod
    def denial(cls, source: Source, reason: str, rule: str | None = None) -> "Ruling":
        return cls(Decision.deny(reason, rule=rule), source)


class Judge:
    def __init__(self, policy: Policy | None, timeout: float) -> None:
        if policy is not None and not callable(policy):
            raise TypeError("policy must be Rules or a function. To use a file, pass Rules.load(path)")
        if not timeout > 0:
            raise ValueError("policy_timeout must be above zero")
        self._policy = policy
        self._timeout = timeout
        self._run_finished = getattr(policy, "run_finished", None)
        self.has_policy = policy is not None
        self.judges_input = (
            policy.judges_input if type(policy) is Rules else getattr(policy, "judge_input", None) is not None
        )
        self.rule_ids = policy.rule_ids if isinstance(policy, Rules) else ()
        self.texts = (PolicyText(policy.version, policy.text),) if isinstance(policy, Rules) else ()
        """The text of each `Rules`, for the log to keep."""
        if self.version is not None and checked_name("version", self.version, {}) is None:
            raise ValueError("a policy's version must be 1 to 256 printable characters")

    def snapshot(self) -> "Snapshot":
        """The policy as it is now. Take one for each call or input."""
        may_wait = self.has_policy and type(self._policy) is not Rules
        return Snapshot(self.version, self.judges_input, may_wait, self._policy, self._timeout)

    @property
    def version(self) -> str | None:
        """Read each time: a policy that reloads itself changes it."""
        version = getattr(self._policy, "version", None)
        return None if version is None else str(version)

    async def ask(self, question: ToolCall | RunInput) -> Ruling:
        return await self.snapshot().ask(question)

    def verdict(self, ruling: Ruling, gaps: Gaps, *, enforced: bool, transformed: bool = False) -> Verdict:
        return self.snapshot().verdict(ruling, gaps, enforced=enforced, transformed=transformed)

    def run_finished(self, run_id: str) -> None:
        """Let a policy that keeps state for each run drop it."""
        if self._run_finished:
            try:
                self._run_finished(run_id)
            except Exception as error:
                logger.warning("The policy's run_finished raised %s", type(error).__name__)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The policy and its version, read once for one call or input."""

    version: str | None
    judges_input: bool
    may_wait: bool
    """False if `ask` never suspends."""
    _policy: Any
    _timeout: float

    def version_of(self, ruling: Ruling) -> str | None:
        """The version that gave `ruling`: the one to record, and to bind an approval to."""
        return ruling.version or self.version

    async def ask(self, question: ToolCall | RunInput) -> Ruling:
        function: Any = self._policy
        if isinstance(question, RunInput):
            function = function.judge_input if self.judges_input else None
        if function is None:
            return Ruling(Decision.allow(), "no_policy")
        if not self.may_wait:  # it cannot wait on anything, and its reasons are fixed text
            try:
                return Ruling(function(question), "policy")
            except Exception as error:
                return _failed(error)

        deadline = time.monotonic() + self._timeout
        task = asyncio.create_task(_answer(function, question))
        try:
            await asyncio.wait([task], timeout=self._timeout)  # unlike wait_for, even if it ignores a cancel
        finally:
            late = task.cancel() or time.monotonic() > deadline
        if late:
            return _fault(f"The policy gave no answer within {self._timeout:g} s")
        answer = task.result()
        if isinstance(answer, BaseException):
            return _failed(answer)
        if not isinstance(answer, Decision):
            return _fault(f"The policy returned {type(answer).__name__}, not a Decision")
        if isinstance(question, ToolCall):
            return Ruling(answer, "policy", _quotes(answer, question.arguments))
        if answer.outcome == "require_approval" or answer.arguments is not None:
            return _fault("A policy can only allow or deny a run's input")
        return Ruling(answer, "policy", _quotes(answer, question.text))

    def verdict(self, ruling: Ruling, gaps: Gaps, *, enforced: bool, transformed: bool = False) -> Verdict:
        """`ruling` as it may be recorded."""
        decision = ruling.decision
        reason = " ".join(decision.reason.split()) if decision.reason else None
        if reason and ruling.quotes_payload:
            reason, gaps["reason"] = None, Gap("quotes_payload")
        elif reason and (len(reason) > MAX_REASON or not reason.isprintable()):
            gaps["reason"], reason = Gap("too_long" if reason.isprintable() else "not_printable"), None
        rule = None if decision.rule is None else checked_name("rule", decision.rule, gaps)
        text = self.version_of(ruling)
        version = None if text is None else checked_name("policy_version", text, gaps)
        return Verdict(decision.outcome, enforced, transformed, ruling.source, rule, reason, version)


async def _answer(function: Callable[[Any], object], question: object) -> object:
    """What `function` returns or raises."""
    try:
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            answer = function(question)
        else:
            answer = await asyncio.wrap_future(_in_thread(function, question))
        return await answer if inspect.isawaitable(answer) else answer
    except BaseException as error:  # SystemExit in a task would stop the loop
        return error


def _in_thread(function: Callable[[Any], object], question: object) -> Future[object]:
    """A thread of its own: in a pool, a policy that hangs would starve the tools and block the exit."""
    future: Future[object] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(question))
        except BaseException as error:
            future.set_result(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="maf-audit-policy", daemon=True).start()
    return future


def _failed(error: BaseException) -> Ruling:
    if isinstance(error, RuleError):
        return _fault(f"Rule {error.rule} could not be evaluated", error.rule)
    return _fault(f"The policy raised {type(error).__name__}")


def _fault(reason: str, rule: str | None = None) -> Ruling:
    logger.warning("%s", reason)
    return Ruling.denial("policy_error", reason, rule)


def _quotes(decision: Decision, payload: object) -> bool:
    reason = decision.reason
    return reason is not None and any(
        len(text) >= _SHORTEST_QUOTE and (text in reason or repr(text)[1:-1] in reason)
        for text in _leaves(payload)
        if len(text) <= len(reason)
    )


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif isinstance(value, float):
        yield str(value).removesuffix(".0")
    elif not (value is None or isinstance(value, bool) or (isinstance(value, int) and abs(value) > 1e300)):
        yield str(value)
