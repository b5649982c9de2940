"""What the policy makes of one try of a call."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.copies import detach
from maf_audit.evidence.decision import Counters, ToolCall, ToolResult
from maf_audit.evidence.defaults import Default
from maf_audit.evidence.digest import Undigestible, canonical, off_loop
from maf_audit.evidence.facts import Facts, Recalled
from maf_audit.evidence.identity import Gap, checked_name
from maf_audit.evidence.stamps import timestamp
from maf_audit.gate import changed_calls, showing
from maf_audit.gate.call import Arguments, Call, Parameters, ProposedCall
from maf_audit.gate.memory import Memory, seen_in
from maf_audit.gate.recording import Recorder, with_engine
from maf_audit.gate.run import Run
from maf_audit.gate.shadow import Shadow, ask_shadow
from maf_audit.policy.judge import Ruling, Snapshot
from maf_audit.policy.remember import Moment
from maf_audit.state.approvals import changes
from maf_audit.state.approvals.request import Request
from maf_audit.state.charges import charged, with_former_totals


class Judgement(NamedTuple):
    proposed: ProposedCall
    policy: Snapshot
    ruling: Ruling
    judged: Arguments
    """What the policy was shown."""
    enforced: Arguments
    """What would run. It is `judged` itself, unless a transform takes effect."""
    judged_identity: str | None
    identity: str | None
    """These two are the digests of `judged` and of `enforced`. None if the arguments have no digest."""
    counted: bool = False
    """The run's counters hold the call. If it does not start after all, it must be given back."""
    shadow: Shadow | None = None
    transformed: bool = False
    earlier_version: str | None = None
    """Of the policy under which the call's request was made, if that was another."""
    context: tuple[Counters, datetime] | None = None
    """The counters and the time that the policy was shown, if its rules read either."""
    memories: tuple[Memory, ...] = ()
    recalled: tuple[Recalled, ...] = ()
    seen_identity: str | None = None
    """Of what would run, as the approver who changed it spelt it."""

    def remembers_at(self, moment: Moment) -> bool:
        call, entries = self.proposed.call, (entry for memory in self.memories for entry in memory.entries)
        return any(entry.moment == moment and entry.covers(call.tool, call.mcp_names) for entry in entries)

    def as_started(self, run: Run, approvers: tuple[str, ...]) -> ToolResult:
        """The call as it runs, for `remember:` and for rules on results."""
        call, arguments = self.proposed.call, self.enforced
        who = call.caller.question(run.budget.counters) | {"approvers": approvers}
        question = _question(call, arguments.final, arguments.defaults, who, ToolResult)
        assert isinstance(question, ToolResult)
        return question

    def as_shown(self) -> "Judgement":
        """For a call that an approver is to see. Hidden content stays hidden, and the record says so."""
        proposed = self.proposed
        if proposed.unexpanded is None or self.enforced is not self.judged or not self.identity:
            return self
        call = proposed.call.with_gap("arguments", Gap("shown_unexpanded"))
        return self._replace(
            proposed=proposed._replace(call=call), identity=call.identity(proposed.unexpanded.final)
        )

    def as_approved_by(self, request: Request) -> "Judgement":
        """For a call that `request` may let run. Its digests lack the defaults that the request lacked."""
        if request.change:
            return self._as_changed()
        shown = self.as_shown()
        approved = self.enforced if shown is self else self.proposed.unexpanded
        if not (self.identity and approved and approved.defaults):
            return shown
        if request.predates_defaults:
            judged, enforced = self.judged.as_sent(), approved.as_sent()
        elif request.kind == "middleware" and any(each.is_made for each in approved.defaults):
            judged, enforced = self.judged.before_factories().final, approved.before_factories().final
        else:
            return shown
        call = shown.proposed.call.with_gap("defaults", Gap("not_in_digest"))
        return shown._replace(
            proposed=shown.proposed._replace(call=call),
            judged_identity=call.identity(judged),
            identity=call.identity(enforced),
        )

    def _as_changed(self) -> "Judgement":
        if self.seen_identity in (None, self.identity):
            return self
        call = self.proposed.call.with_gap("arguments", Gap("as_typed"))
        judged = self.seen_identity if self.enforced is self.judged else self.judged_identity
        return self._replace(
            proposed=self.proposed._replace(call=call), judged_identity=judged, identity=self.seen_identity
        )

    def facts(self, recorder: Recorder, ruling: Ruling, **changes: Any) -> Facts:
        """`ruling` is the one that came of `decide`."""
        proposed, call, recording = self.proposed, self.proposed.call, self.policy.recording
        gaps = call.caller.facts.gaps | call.gaps
        fields = recorder.verdicts(
            recording, call.tool, ruling, self.shadow, gaps, transformed=self.transformed
        )
        if self.earlier_version:
            earlier = checked_name("earlier_version", self.earlier_version, gaps)
            fields["decision"] = replace(fields["decision"], earlier_version=earlier)
        if ruling.charges:
            fields["limits"], amounts = recorder.shares(self.policy, call.tool, ruling.charges)
            fields["sealed"] = (fields["sealed"] or {}) | amounts or None
        if self.context:
            counters, now = self.context
            if "counters" in self.policy.judge.context:
                fields["counters"] = counters
            else:
                fields["counters"] = None
            if "now" in self.policy.judge.context:
                fields["judged_at"] = timestamp(now)
            else:
                fields["judged_at"] = None
        if self.recalled:
            fields["recalled"] = self.recalled
        if recording:
            recorded = recorder.arguments(recording, call, self.enforced, self.judged, gaps)
            sealed = (recorded.get("sealed") or {}) | (fields["sealed"] or {})
            fields |= recorded | {"sealed": sealed or None}
        facts = call.facts(
            self.judged_identity,
            self.identity,
            gaps=gaps,
            attempt=proposed.try_number,
            rewritten=proposed.rewritten,
            halt_id=ruling.halt_id,
            **fields,
            **changes,
        )
        if ruling.decision.engine is None:
            return facts
        return replace(facts, correlation=with_engine(facts.correlation, ruling, gaps))


async def judge(
    run: Run, proposed: ProposedCall, tool: Parameters, policy: Snapshot, request: Request | None
) -> Judgement:
    """Ask the policy, unless the call fails a rule of our own. `request` is an open one that it matches."""
    if request and not request.terms.waits:  # a call that has waited in place is as it was
        unsent = request.terms.binding.unsent if request.terms.binding else ()
        proposed = await off_loop(proposed.arguments.final, showing.resumed, proposed, tool, unsent)
    if request and request.change:
        return await _judge_changed(run, proposed, tool, policy, request)
    return await _judge(run, proposed, tool, policy, request)


async def _judge_changed(
    run: Run, proposed: ProposedCall, tool: Parameters, policy: Snapshot, request: Request
) -> Judgement:
    asked, values = proposed.arguments, await changes.in_force(run.keys, run, request)
    changed = None
    if values is not None:
        changed = await off_loop(asked.final, changed_calls.applied, proposed, tool, values)
    if values is None or changed is None:
        fault = "is not valid for the tool"
        if values is None:
            fault = "was erased"
        ruling = policy.denial("approval", f"An approver changed the call, and the change {fault}")
        return Judgement(proposed, policy, ruling, asked, asked, None, None)

    judgement = await _judge(run, proposed._replace(arguments=changed), tool, policy, request)
    if judgement.identity is None:
        return judgement
    seen = await off_loop(changed.final, changed_calls.as_approver_saw, tool, judgement.enforced, values)
    return judgement._replace(seen_identity=await off_loop(seen, proposed.call.identity, seen))


async def _judge(
    run: Run, proposed: ProposedCall, tool: Parameters, policy: Snapshot, request: Request | None
) -> Judgement:
    call, settings = proposed.call, run.services.settings
    arguments, shown = proposed.arguments, proposed.shown
    memories = run.memories(policy.judge, call.caller, is_known="run" not in call.gaps)

    # 1. Copy the arguments, so that nobody can change them between the ruling and the function.
    try:
        arguments, copy, identity = await off_loop(
            arguments.final, _private_copies, call, arguments, policy.may_suspend
        )
    except Undigestible as error:
        proposed = proposed._replace(call=call.with_gap("input_identity", Gap(error.code)))
        # Code may pass objects that have no digest. That matters only to a policy which is enforced.
        enforced = shown is not None or (settings.enforcing and policy.judge.has_policy)
        ruling = policy.denial("limit", str(error).capitalize())._replace(enforced=enforced)
        return Judgement(proposed, policy, ruling, arguments, arguments, None, None, memories=memories)

    # 2. Ask the policy, and then the shadow.
    def counts(ruling: Ruling) -> bool:
        """Whether the call is likely to start. It is counted now, so that a parallel call sees it."""
        outcome = "allow"
        if settings.enforcing:
            outcome = ruling.decision.outcome
        return outcome == "allow" or (request is not None and outcome == "require_approval")

    for memory in memories:  # only rules can be asked twice with no harm, and no log checks a shadow
        may_guess = not (policy.may_suspend or memory.is_shadow)
        await memory.look(run.log_if_able(), may_guess=may_guess)

    def who(counters: Counters, kind: type[Counters], *, of_shadow: bool) -> dict[str, Any]:
        fields = call.caller.question(counters, kind)
        if memories:
            return fields | {"seen": seen_in(memories, shadow=of_shadow)}
        return fields

    context: tuple[Counters, datetime] | None = None

    def question(counters: Counters, kind: type[Counters]) -> ToolCall:
        nonlocal context
        asked = _question(call, copy, arguments.defaults, who(counters, kind, of_shadow=False))
        if policy.judge.context:
            context = counters, asked.now
        return asked

    validator, shadow = _Validator(tool, arguments), None
    call_id_gap = call.gaps.get("call_id")
    if shown and not proposed.of_action and call_id_gap and settings.denies(call_id_gap):
        ruling = policy.denial("identity", f"The call's ID is not valid ({call_id_gap.reason})")
        run.budget.count_call(None, call.tool if counts(ruling) else None)
    else:
        ruling, counters = await run.ask_and_count(policy.validating(validator.final), question, counts)
        second = run.shadow()
        if second:
            own_copy = await off_loop(arguments.final, detach, arguments.final)
            again = _question(call, own_copy, arguments.defaults, who(counters, Counters, of_shadow=True))
            shadow = await ask_shadow(second, again, arguments.final)
    if not settings.enforcing:
        ruling = ruling._replace(enforced=False)

    judgement = Judgement(
        proposed,
        policy,
        ruling,
        arguments,
        arguments,
        identity,
        identity,
        counts(ruling),
        shadow,
        context=context,
    )

    # 3. Add what follows from the ruling. Limits come last, since they count what would really run.
    if memories:
        judgement = _with_memories(judgement, memories)
        ruling = judgement.ruling
    changed = ruling.decision.arguments
    if changed is not None and ruling.decision.outcome != "deny":
        judgement = await off_loop(changed, _transformed, judgement, validator, dict(changed))
    if policy.limits and judgement.ruling.outcome != "deny":
        judgement = await off_loop(judgement.enforced.final, _with_charges, run, judgement)
        if judgement.enforced.defaults:
            keep_keys = request is not None and request.predates_defaults
            judgement = judgement._replace(ruling=await with_former_totals(run, judgement.ruling, keep_keys))
    return judgement


def _question(
    call: Call,
    arguments: dict[str, Any],
    defaults: tuple[Default, ...],
    who: dict[str, Any],
    kind: type[ToolCall] = ToolCall,
) -> ToolCall:
    if "run" in call.gaps:  # a task that has outlived its run may be working for anyone by now
        who |= {"user": None, "tenant": None, "facts": {}, "_lost_facts": None}
        who["dropped"] |= {"user", "tenant", "facts"}
    return kind(
        tool=call.tool,
        arguments=arguments,
        call_id=call.call_id,
        occurrence_id=call.occurrence_id,
        mcp_names=call.mcp_names,
        _defaults=defaults,
        _is_handoff=call.handoff is not None,
        **who,
    )


def _with_memories(judgement: Judgement, memories: tuple[Memory, ...]) -> Judgement:
    judgement = judgement._replace(memories=memories)
    for memory in memories:
        occurrence_id = judgement.proposed.call.occurrence_id
        if occurrence_id:
            memory.settle(occurrence_id)
        if not memory.is_shadow:
            recalled = memory.recalled(judgement.judged.final)
            judgement = judgement._replace(ruling=memory.checked(judgement.ruling), recalled=recalled)
    return judgement


def _with_charges(run: Run, judgement: Judgement) -> Judgement:
    """Of the arguments that would run. A sub-agent or a resume must not start a total of its own."""
    call, limits = judgement.proposed.call, judgement.policy.limits
    if not any(limit.covers(call.tool, *call.mcp_names) for limit in limits):
        return judgement
    conversation = call.caller.conversation
    who = call.caller.question(run.budget.counters)
    who |= {"session_id": conversation.session_id, "run_id": conversation.run_id}
    if call.caller.facts.workflow:  # one with no session must not share a total with all other such
        who["session_id"] = conversation.session_id or conversation.run_id
    question = _question(call, judgement.enforced.final, judgement.enforced.defaults, who)
    return judgement._replace(ruling=charged(judgement.ruling, limits, question, run.keys.limit_key))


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
            self.last = (
                action,
                self.judged if unchanged else self.tool.validate(self.judged.as_if_sent(detach(given))),
            )
        return self.last[1]

    def final(self, given: dict[str, Any]) -> dict[str, Any]:
        return self.validate(given).final


def _private_copies(
    call: Call, arguments: Arguments, untrusted: bool
) -> tuple[Arguments, dict[str, Any], str]:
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
        ruling = judgement.ruling.overruled("policy_error", f"The policy's transform is unusable: {error}")
        return judgement._replace(ruling=ruling)
    if identity == judgement.identity:
        return judgement
    if not judgement.ruling.enforced:
        return judgement._replace(transformed=True)
    return judgement._replace(transformed=True, enforced=enforced, identity=identity)
