"""One record in words. Each phrase says what the record says, and no more.

Phrases quote the log: print them as text.
"""

from typing import Literal

from maf_audit.evidence.record import Approval, Facts, Record, Verdict

Tone = Literal["good", "bad", "warning", "neutral"]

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
    "limit": "a limit",
    "approval": "the approval check",
    "framework": "the framework",
}
ASKERS = {
    "always_require": "the tool always requires approval",
    "policy": "the policy requires approval",
    "asked_again": "asked again",
    "hosted": "the provider requires approval",
}
_REASONS = {
    "unknown_tool": "the agent has no such tool",
    "blocked": "other middleware blocked it",
    "not_dispatched": "the framework did not dispatch it",
    "audit_failure": "the audit log could not be written",
    "unknown": "no such request is on record",
    "replayed": "the approval was already used",
    "stale": "a newer request had taken its place",
    "altered": "the call differs from the request",
    "approver_required": "the answer names no approver",
    "ambiguous": "two calls had used the ID",
    "rejected": "the request had been rejected",
    "revoked": "the request had been revoked",
    "denied": "the policy had denied the call",
    "expired": "the request had expired",
    "wrong_tenant": "the request is another tenant's",
    "unknown_tenant": "the tenant could not be resolved",
    "policy_changed": "the policy had changed since the request",
    "conflict": "the request already had another answer",
    "duplicate": "someone else had given the same answer",
    "not_resumed": "the framework did not resume the call",
}
_RAN = {"yes": "the tool ran", "no": "the tool did not run"}
_NO_APPROVAL = Approval()


def kind_of(decision: Verdict) -> str:
    """The outcome, with a transform told apart from a plain allow."""
    return "transform" if decision.transformed and decision.outcome == "allow" else decision.outcome


def decision_text(decision: Verdict) -> str:
    if decision.source == "no_policy":
        return "allowed, with no policy set"
    decider = _DECIDERS[decision.source]
    if decision.rule:
        rule = f"rule {decision.rule}"
        decider = rule if decision.source == "policy" else f"{decider} under {rule}"
    done, would = _VERBS[kind_of(decision)]
    if not decision.enforced:
        return f"not enforced: {decider} would have {would}"
    changed = " and transformed" if decision.transformed and decision.outcome == "require_approval" else ""
    return f"{done}{changed} by {decider}"


def approval_text(approval: Approval) -> str:
    """What lay behind a release. Only a named approver is a person's word."""
    if approval.approver:
        return f"approved by {approval.approver}"
    if approval.grant_record:
        return "approved, with no approver on record"
    if approval.kind == "held":
        return "held with its batch, with no approval of its own"
    return "no grant on record"


def record_text(record: Record) -> str:
    facts = record.data
    parts = [_happening(record)]
    # An end repeats its start's decision. That is worth saying again only if it was not enforced.
    if (decision := facts.decision) and not (facts.start_id and decision.enforced):
        # A run's decision is about its input, and says nothing of its calls.
        subject = "" if not record.event.startswith("run.") else "input " if decision.enforced else "input, "
        reason = f' ("{decision.reason}")' if decision.reason else ""
        parts.append(subject + decision_text(decision) + reason)
    if record.event in ("tool.started", "approval.forwarded") and facts.approval:
        parts.append(approval_text(facts.approval))
    if record.event == "approval.requested" and facts.approval and facts.approval.expires:
        parts.append(f"expires {clock(facts.approval.expires)}")
    if facts.attempt > 1:
        parts.append(f"try {facts.attempt}")
    if facts.rewritten and record.event in ("tool.started", "tool.denied", "approval.requested"):
        parts.append("other middleware had rewritten the arguments")
    if facts.executed_identity:
        parts.append("the arguments changed after the policy saw them")
    return "; ".join(filter(None, parts))


def record_tone(record: Record) -> Tone:
    facts = record.data
    if facts.ran == "unknown" or facts.executed_identity:
        return "warning"
    match record.event:
        case "tool.denied" | "run.denied" | "tool.failed" | "log.overflowed":
            return "bad"
        case "approval.refused" | "approval.rejected" | "approval.revoked":
            return "bad"
        case "approval.requested":
            return "warning"
        case "tool.started" if facts.decision and not facts.decision.enforced:
            return "neutral" if kind_of(facts.decision) == "allow" else "warning"
        case "approval.granted":
            return "good"
        case "tool.completed" if facts.ran == "yes":
            return "good"
    return "neutral"


def clock(stamp: str) -> str:
    """A record's time, to the second."""
    return stamp[:19].replace("T", " ")


def reason_text(facts: Facts) -> str:
    reason = facts.reason or "no reason on record"
    return f"{reason} ({_REASONS[reason]})" if reason in _REASONS else reason


def _happening(record: Record) -> str:
    facts = record.data
    approval = facts.approval or _NO_APPROVAL
    by = f"by {approval.approver}" if approval.approver else "with no approver on record"
    raised = f"; {facts.error_type}" if facts.error_type else ""
    match record.event:
        case "tool.completed" | "tool.failed":
            return _RAN.get(facts.ran or "", "whether the tool ran is unknown") + raised
        case "tool.skipped":
            return f"never reached the policy: {reason_text(facts)}"
        case "tool.observed":
            return "the provider ran it: seen, and not governed"
        case "tool.held":
            return "held back until its batch is answered"
        case "approval.requested" if approval.kind != "policy" or not facts.decision:
            return ASKERS.get(approval.kind or "", "")
        case "approval.granted":
            return f"granted {by}"
        case "approval.rejected":
            return f"rejected {by}"
        case "approval.refused":
            sender = f" from {approval.approver}" if approval.approver else ""
            return f"an answer{sender} had no effect: {reason_text(facts)}"
        case "approval.deferred":
            return "an answer came while others in its batch were missing"
        case "approval.revoked":
            return f"revoked by {facts.actor}"
        case "approval.forwarded":
            return "sent to the provider"
        case "run.started" if facts.resumed_run_id:
            return f"resumes run {facts.resumed_run_id}"
        case "run.finished":
            return f"{facts.status}{raised}"
        case "policy.loaded" if facts.policy:
            return f"version {facts.policy.version}"
        case "log.overflowed":
            return f"the write queue was full, and {facts.count} runs or calls were refused"
        case "log.pruned" if facts.pruning:
            return f"{facts.actor} pruned records from before {clock(facts.pruning.before)}"
        case "key.rotated" if facts.rotation:
            return f"the key is now {facts.rotation.current}"
    return "" if record.is_ours else "the application's own record"
