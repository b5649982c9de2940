"""Several policies as one. The strictest answer wins."""

import copy
import hashlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from maf_audit.evidence.copies import detach
from maf_audit.evidence.decision import Decision, RunInput, ToolCall
from maf_audit.evidence.digest import canonical
from maf_audit.evidence.identity import is_name
from maf_audit.evidence.terms import joined
from maf_audit.policy.asking import BadAnswer, Policy, checked_answer, is_async
from maf_audit.policy.rules import Rules

logger = logging.getLogger("maf_audit")

Ask = Callable[[Any, Any], Awaitable[Decision]]
"""Puts a question to a member's function."""
Validate = Callable[[dict[str, Any]], Mapping[str, Any]]
"""What the tool would get, were it given these arguments."""


def combine(*policies: Policy) -> "Combined":
    """One policy from several: `deny` wins over `require_approval`, and that over `allow`.

    Each judges the call as it was made. If one changes the arguments, the others judge those too.
    """
    if not policies:
        raise ValueError("combine needs at least one policy")
    if not all(map(callable, policies)):
        raise TypeError("each policy must be Rules or a function. To use a file, pass Rules.load(path)")
    # A policy that is given twice is asked once, so that it neither counts nor transforms a call twice.
    return Combined(tuple({id(each): each for policy in policies for each in members(policy)}.values()))


def members(policy: Policy | None) -> tuple[Policy, ...]:
    """The single policies that make up `policy`."""
    if isinstance(policy, Combined):
        return policy.members
    if policy is None:
        return ()
    return (policy,)


def version_of(policy: Policy | None) -> str | None:
    version = getattr(policy, "version", None)
    if version is None:
        return None
    return str(version)


def judges_input(policy: Policy | None) -> bool:
    """`Rules` and `AcsPolicy` always have `judge_input`, and say whether it has anything to enforce."""
    judge_input = getattr(policy, "judge_input", None)
    if judge_input is None:
        return False
    # The flag speaks for our own method alone: a subclass may have put another in its place.
    is_ours = str(getattr(judge_input, "__module__", "")).startswith("maf_audit.")
    return not is_ours or bool(getattr(policy, "judges_input", True))


def run_finished(policy: Policy | None, run_id: str) -> None:
    """Let each policy that keeps state for a run drop it."""
    for member in members(policy):
        try:
            finished = getattr(member, "run_finished", None)
            if finished:
                finished(run_id)
        except Exception as error:
            logger.warning("The policy's run_finished raised %s", type(error).__name__)


class Combined:
    """What `combine` returns. Called directly, it gives a decision, or an awaitable if a member is async."""

    def __init__(self, policies: tuple[Policy, ...]) -> None:
        self.members = policies
        judging: list[Any] = [member for member in policies if judges_input(member)]
        self._input_judges = [member.judge_input for member in judging]
        self.judges_input = bool(self._input_judges)
        self._validate: Validate = dict

    def validating(self, validate: Validate) -> "Combined":
        """This policy for one tool. Its members judge what the tool's validators make of a transform."""
        for_tool = copy.copy(self)
        for_tool._validate = validate
        return for_tool

    @property
    def version(self) -> str | None:
        """The members' versions joined by `+`, so that a record names each. If too long, their SHA-256."""
        versions = [version_of(member) for member in self.members]
        if not any(versions):
            return None
        text = "+".join(version or "unversioned" for version in versions)
        if is_name(text):
            return text
        return "sha256:" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()

    def __call__(self, call: ToolCall) -> Decision | Awaitable[Decision]:
        answer = self.decide(call, _ask_directly)
        if any(map(is_async, self.members)):
            return answer
        return _without_waiting(answer)

    def judge_input(self, run: RunInput) -> Decision | Awaitable[Decision]:
        answer = self.decide(run, _ask_directly)
        if any(map(is_async, self._input_judges)):
            return answer
        return _without_waiting(answer)

    def run_finished(self, run_id: str) -> None:
        run_finished(self, run_id)

    def __repr__(self) -> str:
        return f"combine({', '.join(map(repr, self.members))})"

    async def decide(self, question: ToolCall | RunInput, ask: Ask) -> Decision:
        """Ask the members in order. The first denial ends it, and so does a member that fails."""
        if isinstance(question, ToolCall):
            return await self._decide_call(question, ask)
        answers = []
        for judge_input in self._input_judges:
            answers.append(await ask(judge_input, question))
            if answers[-1].outcome == "deny":
                return answers[-1]
        return _merged(answers or [Decision.allow()], answers, None)

    async def _decide_call(self, call: ToolCall, ask: Ask) -> Decision:
        answers: list[Decision] = []
        transforms: dict[int, Decision] = {}  # by the member's place, in the order that they were applied
        author: int | None = None
        written = None  # before validation, which the gate must not apply twice
        while True:
            # The member that wrote these arguments has accepted them, and might change them a second time.
            latest = {}
            if author is not None:
                latest = {author: transforms[author]}
            changers = []
            for place, member in enumerate(self.members):
                if place == author:
                    continue
                if type(member) is Rules:
                    own_copy = call
                else:
                    own_copy = _with_arguments(call, call.arguments)
                answer = latest[place] = await ask(member, own_copy)
                if answer.outcome == "deny":
                    return answer
                answers.append(answer)
                if answer.arguments is not None and _differ(answer.arguments, call.arguments):
                    changers.append(place)
            if not changers:
                return _merged([*transforms.values(), *answers], list(latest.values()), written)
            author = next((place for place in changers if place not in transforms), None)
            if author is None:
                raise BadAnswer("The combined policies do not agree on the arguments")
            transforms[author] = latest[author]
            written = detach(dict(latest[author].arguments or {}))
            call = _with_arguments(call, self._validate(written))


def _merged(answers: list[Decision], final: list[Decision], arguments: Any) -> Decision:
    """The first request for approval. Failing that, the first answer that names a rule, transforms first.

    It takes on the terms of all, and only what all who ask let an approver change.
    """
    chosen = min(
        answers, key=lambda each: (each.outcome == "allow", each.outcome == "allow" and not each.rule)
    )
    # An outside engine's identities must be those of the arguments that will run.
    engine = next((answer.engine for answer in final if answer.engine), None)
    approvers = joined(*(answer.approvers for answer in answers))
    expires = min((answer.expires for answer in answers if answer.expires), default=None)
    asking = [answer for answer in answers if answer.outcome == "require_approval"]
    editable = tuple(name for name in chosen.editable if all(name in each.editable for each in asking))
    return replace(
        chosen, arguments=arguments, engine=engine, approvers=approvers, expires=expires, editable=editable
    )


def _differ(one: Any, other: Any) -> bool:
    """Stricter than `!=`, for which True is 1."""
    return canonical("", dict(one)) != canonical("", dict(other))


def _with_arguments(call: ToolCall, arguments: Any) -> ToolCall:
    """A copy, so that a member that edits the arguments in place cannot change what the next one judges."""
    return replace(call, arguments=detach(dict(arguments)), facts=detach(call.facts))


async def _ask_directly(function: Callable[[Any], object], question: ToolCall | RunInput) -> Decision:
    answer = function(question)
    return checked_answer(await answer if inspect.isawaitable(answer) else answer, question)


def _without_waiting(answer: Any) -> Decision:
    try:
        answer.send(None)
    except StopIteration as done:
        decision: Decision = done.value
        return decision
    answer.close()
    raise TypeError("a policy that waits must be an async function")
