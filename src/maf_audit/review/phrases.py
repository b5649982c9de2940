"""Records in words. Each phrase says what the record says, and no more.

Phrases quote the log: print them as text.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import asdict

from maf_audit.evidence.assertion import signing_key_text
from maf_audit.evidence.events import EVENTS, Event, Tone
from maf_audit.evidence.facts import Approval, Origin, Recalled, Remembered, ResultVerdict, Verdict
from maf_audit.evidence.record import Record
from maf_audit.evidence.share import SEALED
from maf_audit.evidence.terms import Terms
from maf_audit.evidence.words import clock, count_text
from maf_audit.review.sources import LoggedRecord

_VERBS = {
    "allow": ("allowed", "allowed"),
    "transform": ("transformed", "transformed it"),
    "deny": ("denied", "denied it"),
    "require_approval": ("approval required", "required approval"),
}
_DECIDERS = {
    "policy": "the policy",
    "policy_error": "a policy error",
    "identity": "the ID rules",
    "limit": "a size limit",
    "policy_limit": "a limit",
    "halt": "a halt",
    "approval": "the approval check",
    "framework": "the framework",
}
_GAP_LABELS = {"call_id": "call", "occurrence_id": "occurrence", "session_id": "session"}
_ORDER = ("call", "occurrence", "request", "session", "agent", "run", "trace")


def kind_of(decision: Verdict) -> str:
    """The outcome, with a transform told apart from a plain allow."""
    if decision.transformed and decision.outcome == "allow":
        return "transform"
    return decision.outcome


def decision_text(decision: Verdict) -> str:
    if decision.source == "no_policy":
        return "allowed, with no policy set"
    decider = _DECIDERS[decision.source]
    if decision.rule:
        rule = f"{'limit' if decision.source == 'policy_limit' else 'rule'} {decision.rule}"
        if decision.source in ("policy", "policy_limit"):
            decider = rule
        else:
            decider = f"{decider} under {rule}"
    done, would = _VERBS[kind_of(decision)]
    if not decision.enforced:
        return f"not enforced: {decider} would have {would}"
    changed = ""
    if decision.transformed and decision.outcome == "require_approval":
        changed = " and transformed"
    return f"{done}{changed} by {decider}"


def shadow_text(shadow: Verdict) -> str:
    rule = f" under rule {shadow.rule}" if shadow.rule else ""
    if shadow.source == "policy_error":
        return f"the shadow policy failed{rule}"
    would = {"allow": "allowed it"}.get(kind_of(shadow)) or _VERBS[kind_of(shadow)][1]
    return f"the shadow policy would have {would}{rule}"


def approval_text(approval: Approval) -> str:
    """What lay behind a release. Only a named approver is a person's word."""
    if approval.approver:
        return f"approved by {' and '.join(approval.voters or [approval.approver])}{_changers(approval)}"
    if approval.grant_record:
        return "approved, with no approver on record" + _changers(approval)
    if approval.kind == "held":
        return "held with its batch, with no approval of its own"
    return "no grant on record"


def _changers(approval: Approval) -> str:
    if not approval.changed:
        return ""
    return f", as changed by {' and '.join(dict.fromkeys(approval.changed.by))}"


def terms_text(terms: Terms) -> str:
    """Such as "2 people with the role manager, not the requester"."""
    return ", and ".join(
        ("1 person" if each.count == 1 else f"{each.count} people")
        + (f" with the role {each.role}" if each.role else "")
        + (", not the requester" if each.not_requester else "")
        + (", by passkey" if each.passkey else "")
        for each in terms
    )


def recalled_text(recalled: Recalled, *, with_ids: bool = True) -> str:
    """Such as "it read seen.payees, from a call of pay that mia approved (record 0192...)"."""
    if not recalled.count:
        return f"it read seen.{recalled.id}, which held nothing"
    sources = [_origin_text(each) + f" (record {each.record})" * with_ids for each in recalled.origins]
    if not sources:
        return f"it read seen.{recalled.id}, from records that are pruned"
    among = ""
    if recalled.count > len(sources):
        among = f", among {recalled.count:,} additions"
    return f"it read seen.{recalled.id}, from {' and '.join(dict.fromkeys(sources))}{among}"


def _origin_text(origin: Origin) -> str:
    if origin.via == "input":
        return "a run's input"
    if origin.via == "history":
        return f"a result of {origin.tool or 'a tool'} that the model was given"
    approved = ""
    if origin.approvers:
        approved = f" that {' and '.join(origin.approvers)} approved"
    return f"a call of {origin.tool or 'a tool'}{approved}"


def _remembered_text(remembered: Remembered) -> str:
    whose = "the shadow's " if remembered.shadow else ""
    why = ""
    if remembered.tool:
        why = f", as the model was given a result of {remembered.tool}"
    return f"remembered in {whose}seen.{remembered.id}{why}"


def _result_text(verdict: ResultVerdict) -> str:
    who = "the policy"
    if verdict.rule:
        who = f"rule {verdict.rule}"
    what = f'withheld the result ("{verdict.reason}")'
    if verdict.action == "masked":
        what = f"masked {count_text(verdict.count, 'part')} of the result"
    if verdict.enforced:
        return f"{who} {what}"
    return f"not enforced: {who} would have {what}"


def record_text(record: Record) -> str:
    facts = record.data
    parts = [_happening(record)]
    # An end repeats its start's decision. That is worth saying again only if it was not enforced.
    decision = facts.decision
    if decision and not (facts.start_id and decision.enforced):
        # A run's decision is about its input, and says nothing of its calls.
        subject = ""
        if record.event.startswith("run."):
            subject = "input " if decision.enforced else "input, "
        reason = ""
        if decision.reason:
            reason = f' ("{decision.reason}")'
        parts.append(subject + decision_text(decision) + reason)
    if record.event in (Event.TOOL_STARTED, Event.APPROVAL_FORWARDED) and facts.approval:
        parts.append(approval_text(facts.approval))
    if facts.approval and facts.approval.approvers:
        parts.append(f"needs {terms_text(facts.approval.approvers)}")
    if facts.approval and facts.approval.waits:
        parts.append("the call waits in place")
    if record.event == Event.APPROVAL_REQUESTED and facts.approval and facts.approval.expires:
        parts.append(f"expires {clock(facts.approval.expires)}")
    if decision and decision.earlier_version and not facts.start_id:
        parts.append("the policy had changed since the request, and the new one judged the call again")
    if facts.shadow and not facts.start_id:
        parts.append(shadow_text(facts.shadow))
    parts += map(recalled_text, facts.recalled)
    parts += map(_remembered_text, facts.remembered)
    parts += map(_result_text, facts.result_rules)
    if facts.limits and record.event == Event.TOOL_STARTED:
        parts += (
            f"took {'a sealed amount' if share.amount == SEALED else share.amount} of the limit {share.id}"
            + ", going over it" * share.over
            for share in facts.limits
        )
    if facts.limits and facts.ran == "no":
        parts.append("its share of the limits was given back")
    if facts.approval and facts.approval.account:
        parts.append(f"account {facts.approval.account}")
    if facts.assertion:
        parts.append(f"signed with a passkey: {signing_key_text(facts.assertion)}")
    if facts.attempt > 1:
        parts.append(f"try {facts.attempt}")
    if facts.rewritten and record.event in (Event.TOOL_STARTED, Event.TOOL_DENIED, Event.APPROVAL_REQUESTED):
        parts.append("other middleware had rewritten the arguments")
    if facts.executed_identity:
        parts.append("the arguments changed after the policy saw them")
    return "; ".join(filter(None, parts))


def record_tone(record: Record) -> Tone:
    facts = record.data
    if facts.ran == "unknown" or facts.executed_identity:
        return "warning"
    if record.event == Event.TOOL_STARTED and facts.decision and not facts.decision.enforced:
        if kind_of(facts.decision) == "allow":
            return "neutral"
        return "warning"
    if record.event == Event.TOOL_COMPLETED and facts.ran != "yes":
        return "neutral"
    event = EVENTS.get(record.event)
    if event:
        return event.tone
    return "neutral"


def _happening(record: Record) -> str:
    if not record.is_ours:
        return "the application's own record"
    event = EVENTS.get(record.event)
    if not event:
        return ""
    return event.describe(record.data)


def identifiers(steps: Sequence[LoggedRecord], agents: Mapping[str, str]) -> dict[str, list[str]]:
    """The IDs of a call or a run, by label: distinct values, in the order in which they were recorded."""
    found: dict[str, dict[str, None]] = {label: {} for label in _ORDER}
    for step in steps:
        for label, value in _identifiers(step, agents):
            if value:
                found.setdefault(label, {})[value] = None
    setup = next((step.record.data.setup for step in reversed(steps) if step.record.data.setup), None)
    if setup:
        found["ran on"] = {f"{name} {value}": None for name, value in asdict(setup).items() if value}
    return {label: list(values) for label, values in found.items() if values}


def kinds_of_id(step: LoggedRecord, wanted: str) -> Iterator[str]:
    """The labels under which `identifiers` would show `wanted` for this record."""
    facts = step.record.data
    for label, value in _identifiers(step, {}):
        if value and label in ("host says", "engine"):
            name, _, value = value.partition(" ")
            if label == "host says":
                label = name.removesuffix("_id")
        if value == wanted:
            yield label
    if facts.agent and wanted in (facts.agent.name, facts.agent.id):
        yield "agent"
    if facts.setup:
        yield from (name for name, value in asdict(facts.setup).items() if value == wanted)
    yield from (name for name, gap in facts.gaps.items() if gap.sha256 and f"sha256:{gap.sha256}" == wanted)


def _identifiers(step: LoggedRecord, agents: Mapping[str, str]) -> Iterator[tuple[str, str | None]]:
    record, facts = step.record, step.record.data
    yield "session", record.session_id
    yield "agent", agents.get(record.run_id or "")
    yield "run", record.run_id
    yield "trace", record.trace_id if record.span.traced else None
    correlation = facts.correlation
    if correlation:
        yield "call", correlation.call_id
        yield "occurrence", correlation.occurrence_id
        if facts.approval and facts.approval.request_id != correlation.occurrence_id:
            yield "request", facts.approval.request_id
    elif facts.approval:
        yield "request", facts.approval.request_id
    if facts.parent:
        yield "inside", facts.parent.occurrence_id or facts.parent.start_id
    yield "halt", facts.halt_id
    yield "resumes", facts.resumed_run_id
    if facts.workflow:
        yield "workflow", facts.workflow.name
        yield "executor", facts.workflow.executor
    if facts.workflow and facts.conversation:
        yield "part of", facts.conversation.session_id or facts.conversation.run_id
    if facts.decision:
        yield "policy", facts.decision.policy_version
        yield "old policy", facts.decision.earlier_version
    if facts.shadow:
        yield "shadow", facts.shadow.policy_version
    if correlation and correlation.input_identity != correlation.enforced_identity:
        yield "as asked", correlation.input_identity
        yield "as changed", correlation.enforced_identity
    elif correlation:
        yield "digest", correlation.input_identity
    if correlation and correlation.engine:
        for identity in (correlation.engine_input_identity, correlation.engine_enforced_identity):
            yield "engine", identity and f"{correlation.engine} {identity}"
    yield "as it ran", facts.executed_identity
    host = facts.host
    if host:
        for name in ("tenant", "user", "workflow_id", "checkpoint_id", "request_id"):
            value = getattr(host, name)
            if value:
                yield "host says", f"{name} {value}"
    for name, gap in facts.gaps.items():
        text = gap.reason + (f", sha256:{gap.sha256}" if gap.sha256 else "")
        yield (_GAP_LABELS[name], f"(gap: {text})") if name in _GAP_LABELS else ("gap", f"{name}: {text}")
