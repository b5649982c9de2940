"""What the policy makes of one try of a call."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from maf_audit.evidence.decision import Outcome, ToolCall
from maf_audit.evidence.digest import Undigestible, canonical, detach, off_loop
from maf_audit.evidence.identity import Gap, checked_name
from maf_audit.evidence.record import Facts
from maf_audit.gate.call import Arguments, Call, Parameters, ProposedCall
from maf_audit.gate.run import with_engine
from maf_audit.gate.shadow import Shadow, ask_shadow
from maf_audit.policy.judge import Ruling, Snapshot
from maf_audit.state.measuring import NO_LIMITS, Measured

_LIFTED_WHEN_OBSERVING = ("policy", "no_policy", "policy_error", "identity", "policy_limit")


@dataclass(frozen=True, slots=True)
class Judgement:
    proposed: ProposedCall
    policy: Snapshot
    ruling: Ruling
    judged: Arguments
    enforced: Arguments
    """What would run. It is `judged` itself, unless a transform takes effect."""
    judged_identity: str | None
    identity: str | None
    transformed: bool = False
    counted: bool = False
    """The run's counters hold the call. If it does not start after all, it must be given back."""
    shadow: Shadow | None = None
    earlier_version: str | None = None
    """Of the policy under which the call's request was made, if that was another."""
    halt_id: str | None = None
    measured: Measured = NO_LIMITS

    @property
    def binds(self) -> bool:
        if self.halt_id:
            return True
        services = self.proposed.call.run.services
        if self.identity is None and self.proposed.shown is None:  # code may pass objects that have no digest
            return services.settings.enforcing and services.judge.has_policy
        return services.settings.enforcing or self.ruling.source not in _LIFTED_WHEN_OBSERVING

    @property
    def outcome(self) -> Outcome:
        """The outcome that takes effect."""
        return self.ruling.decision.outcome if self.binds else "allow"

    def overruled(self, denial: Ruling) -> "Judgement":
        """Deny after all, keeping the name of the rule that led here."""
        earlier = self.ruling.decision
        decision = replace(denial.decision, rule=earlier.rule, engine=earlier.engine)
        return replace(
            self, ruling=self.ruling._replace(decision=decision, source=denial.source, quotes_payload=False)
        )

    def facts(self, **changes: Any) -> Facts:
        proposed = self.proposed
        gaps = proposed.call.run.facts.gaps | proposed.call.gaps
        verdict = self.policy.verdict(self.ruling, gaps, enforced=self.binds, transformed=self.transformed)
        if self.earlier_version:
            earlier = checked_name("earlier_version", self.earlier_version, gaps)
            verdict = msgspec.structs.replace(verdict, earlier_version=earlier)
        fields = {"decision": verdict, "attempt": proposed.attempt, "rewritten": proposed.rewritten}
        if self.shadow:
            changes["shadow"] = self.shadow.verdict
            gaps |= self.shadow.gaps
        if self.measured.shares:
            changes["limits"] = self.measured.shares
        if self.halt_id:
            changes["halt_id"] = self.halt_id
        if recording := self.policy.recording:
            changes |= proposed.call.recorded(recording, self.enforced, self.judged, gaps)
        facts = proposed.call.facts(self.judged_identity, self.identity, gaps=gaps, **fields | changes)
        if self.ruling.decision.engine is None:
            return facts
        return msgspec.structs.replace(facts, correlation=with_engine(facts.correlation, self.ruling, gaps))


async def judge(proposed: ProposedCall, tool: Parameters, policy: Snapshot, *, resumed: bool) -> Judgement:
    """Ask the policy, unless the call fails a rule of our own. A `resumed` call matches an open request."""
    call, settings = proposed.call, proposed.call.run.services.settings
    arguments, shown = proposed.arguments, proposed.shown
    if resumed and shown and shown.note and not proposed.rewritten:  # or a change would be made twice
        arguments = tool.validate(shown.as_asked())
    try:
        arguments, copy, identity = await off_loop(arguments.final, _fixed, call, arguments, policy.may_wait)
    except Undigestible as error:
        proposed = proposed._replace(call=call.with_gap("input_identity", Gap(error.code)))
        ruling = Ruling.denial("limit", str(error).capitalize())
        return Judgement(proposed, policy, ruling, arguments, arguments, None, None)

    def counts(ruling: Ruling) -> bool:
        outcome = ruling.decision.outcome if settings.enforcing else "allow"
        return outcome == "allow" or (resumed and outcome == "require_approval")

    validator, shadow = _Validator(tool, arguments), None
    if proposed.shown and (gap := call.gaps.get("call_id")) and settings.denies(gap):
        ruling = Ruling.denial("identity", f"The call's ID is not valid ({gap.reason})")
        call.run.budget.settle(None, call.tool if counts(ruling) else None)
    else:
        question = partial(question_about, call, arguments=copy)
        ruling, counters = await call.run.ask_and_count(policy.validating(validator.final), question, counts)
        if second := call.run.shadow():
            own_copy = await off_loop(arguments.final, detach, arguments.final)
            again = question(arguments=own_copy, **call.run.identity(counters))
            shadow = await ask_shadow(second, again, arguments.final)
    judgement = Judgement(
        proposed,
        policy,
        ruling,
        arguments,
        arguments,
        identity,
        identity,
        counted=counts(ruling),
        shadow=shadow,
    )
    if (changed := ruling.decision.arguments) is None or ruling.decision.outcome == "deny":
        return judgement
    return await off_loop(changed, _transformed, judgement, validator, dict(changed))


def question_about(call: Call, **fields: Any) -> ToolCall:
    if "run" in call.gaps:  # a task that has outlived its run may be working for anyone by now
        fields |= {"user": None, "tenant": None, "facts": {}}
        fields["dropped"] |= {"user", "tenant", "facts"}
    return ToolCall(tool=call.tool, call_id=call.call_id, occurrence_id=call.occurrence_id, **fields)


@dataclass(slots=True)
class _Validator:
    """Validates a transform once. Validators need not be pure, and what runs must be what was judged."""

    tool: Parameters
    judged: Arguments
    last: tuple[bytes, Arguments] | None = None

    def validate(self, given: dict[str, Any]) -> Arguments:
        """Raises `Undigestible`."""
        action = canonical("", given)  # within the limits, before anything else walks it
        if self.last is None or self.last[0] != action:
            unchanged = action == canonical("", self.judged.final)
            self.last = action, self.judged if unchanged else self.tool.validate(detach(given))
        return self.last[1]

    def final(self, given: dict[str, Any]) -> dict[str, Any]:
        return self.validate(given).final


def _fixed(call: Call, arguments: Arguments, untrusted: bool) -> tuple[Arguments, dict[str, Any], str]:
    """A copy that no middleware can still edit, another for a policy that might, and their identity."""
    try:
        final = detach(arguments.final)
    except RecursionError:
        final = arguments.final  # too deep for a digest as well
    identity = call.identity(final)
    return arguments._replace(final=final), detach(final) if untrusted else final, identity


def _transformed(judgement: Judgement, validator: _Validator, given: dict[str, Any]) -> Judgement:
    try:
        enforced = validator.validate(given)
        identity = judgement.proposed.call.identity(enforced.final)
    except Undigestible as error:
        return judgement.overruled(
            Ruling.denial("policy_error", f"The policy's transform is unusable: {error}")
        )
    if identity == judgement.identity:
        return judgement
    if not judgement.binds:
        return replace(judgement, transformed=True)
    return replace(judgement, transformed=True, enforced=enforced, identity=identity)
