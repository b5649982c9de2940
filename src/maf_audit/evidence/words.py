"""What each event says happened, for those whose words depend on the record. `events` names these.

Words say what the record says, and no more. They quote the log: print them as text.
"""

from maf_audit.evidence.assertion import key_fingerprint, key_text
from maf_audit.evidence.facts import QUEUE_FULL, RESTORED, Approval, Facts, Halt

ASKERS = {
    "always_require": "the tool always requires approval",
    "policy": "the policy requires approval",
    "asked_again": "asked again",
    "middleware": "other middleware requires approval",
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
    "dropped": "the conversation had gone on without it",
    "conflict": "the request already had another answer",
    "duplicate": "someone else had given the same answer",
    "halted": "an operator had halted the tool",
    "passkey_required": "no passkey had signed it",
    "passkey_invalid": "its passkey signature was not valid",
    "passkey_withdrawn": "its passkey had been withdrawn",
    "not_resumed": "the framework did not resume the call",
    "waits_in_place": "no session holds the call",
    "votes_missing": "the request still lacked votes",
    "role_required": "the approver lacked the role",
    "own_request": "the requester may not answer",
    "already_voted": "that person had already voted",
    "not_shown": "the arguments could not be shown",
    "not_editable": "it changed an argument that was not editable",
    "changed": "an approver had changed the call since",
    "not_needed": "that role had enough votes",
}
_RAN = {"yes": "the tool ran", "no": "the tool did not run"}
_NO_APPROVAL = Approval()
OUT_OF_REACH = "the run's tools were out of reach, and are not on record"


def restore_text(seen: int | None) -> str:
    """`seen` is the `count` of a `log.restored`."""
    if seen:
        return f"the log lost records: a worker had seen it with {seen:,}, which it no longer starts with"
    return "the log was restored from a backup, and any records after that backup are lost"


def revocation_text(facts: Facts) -> str:
    if facts.reason == RESTORED:
        return "revoked, as the log was restored and may have lost its use"
    if facts.actor:
        return f"revoked by {facts.actor}"
    return "withdrawn, as its call had stopped waiting"


def halt_text(halt: Halt) -> str:
    """What a halt stops."""
    agent = f" of the agent {halt.agent}" if halt.agent else ""
    tenant = ""
    if halt.tenant:
        tenant = f" for the tenant {halt.tenant}"
    return (", ".join(halt.tools) or "all tools") + agent + tenant


def clock(stamp: str) -> str:
    """A record's time, to the second."""
    return stamp[:19].replace("T", " ")


def plain(value: object) -> str:
    """`value` on one line, with anything that a terminal would act on spelt out."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def count_text(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def reason_text(facts: Facts) -> str:
    reason = facts.reason or "no reason on record"
    if reason in _REASONS:
        return f"{reason} ({_REASONS[reason]})"
    return reason


# Runs.


def run_started(facts: Facts) -> str:
    if "tools" in facts.gaps:
        return OUT_OF_REACH
    if facts.resumed_run_id:
        return f"resumes run {facts.resumed_run_id}"
    return ""


def run_finished(facts: Facts) -> str:
    return f"{facts.status}{_raised(facts)}"


def handed_off(facts: Facts) -> str:
    return f"handed off to {facts.handoff or 'an agent whose name is not on record'}"


# Calls.


def only_its_decision(facts: Facts) -> str:
    """For an event whose decision says it all. A reader adds that to every record's words."""
    return ""


def tool_ended(facts: Facts) -> str:
    return _RAN.get(facts.ran or "", "whether the tool ran is unknown") + _raised(facts)


def tool_skipped(facts: Facts) -> str:
    return f"never reached the policy: {reason_text(facts)}"


def tool_observed(facts: Facts) -> str:
    if facts.hosted:
        return "the provider ran it: seen, and not governed"
    if not facts.parent:
        return "middleware called it as a plain function: seen, and not governed"
    return "an agent with no Governance made it: seen before it started, and not governed"


def _raised(facts: Facts) -> str:
    if not facts.error_type:
        return ""
    return f"; {facts.error_type}"


# Approvals.


def requested(facts: Facts) -> str:
    kind = _approval(facts).kind
    if kind == "policy" and facts.decision:  # the decision says why
        return ""
    return ASKERS.get(kind or "", "")


def changed(facts: Facts) -> str:
    approval = _approval(facts)
    if not approval.changed:
        return ""
    what = " and ".join(approval.changed.names) or "the call back"
    return f"{approval.approver} changed {what}, and no earlier vote counts"


def voted(facts: Facts) -> str:
    approval = _approval(facts)
    if approval.roles:
        return f"{approval.approver} voted yes, as {' and '.join(approval.roles)}"
    return f"{approval.approver} voted yes"


def granted(facts: Facts) -> str:
    voters = _approval(facts).voters
    if voters:
        return f"granted by the votes of {' and '.join(voters)}"
    return f"granted {_by_whom(facts)}"


def rejected(facts: Facts) -> str:
    return f"rejected {_by_whom(facts)}"


def refused(facts: Facts) -> str:
    sender = _approval(facts).approver
    if sender:
        return f"an answer from {sender} had no effect: {reason_text(facts)}"
    return f"an answer had no effect: {reason_text(facts)}"


def deferred(facts: Facts) -> str:
    if facts.reason:
        return f"an answer came early, and the run paused again: {reason_text(facts)}"
    return "an answer came while others in its batch were missing"


def voided(facts: Facts) -> str:
    if facts.reason == "dropped":
        return "the conversation went on to other requests or could not pause again, so this one is closed"
    if facts.reason == "ambiguous":
        return "a second call took its ID, so the request is closed"
    return "the policy had changed, so the request is closed"


def _approval(facts: Facts) -> Approval:
    return facts.approval or _NO_APPROVAL


def _by_whom(facts: Facts) -> str:
    approver = _approval(facts).approver
    if approver:
        return f"by {approver}"
    return "with no approver on record"


# Policies.


def policy_loaded(facts: Facts) -> str:
    if not facts.policy:
        return ""
    return f"version {facts.policy.version}"


def policy_refused(facts: Facts) -> str:
    return f"a change was refused, and the last good policy stayed in force: {facts.reason}"


def only_its_additions(facts: Facts) -> str:
    """A reader adds what is remembered to every record's words."""
    return ""


# The log.


def overflowed(facts: Facts) -> str:
    return f"the write queue was full, and {facts.count} runs or calls were refused"


def dropped(facts: Facts) -> str:
    if facts.error_type == QUEUE_FULL:
        return f"the log was down and its queue was full, which lost {facts.count} records: {facts.reason}"
    return f"the database rejected a write, which lost {facts.reason or 'a change of state'}"


def forgotten(facts: Facts) -> str:
    if not facts.forgetting:
        return ""
    erased = count_text(facts.count or 0, "sealed value")
    return f"{facts.actor} erased {erased} of one {facts.forgetting.subject}"


def migrated(facts: Facts) -> str:
    return f"the store went from {facts.reason}"


def restored(facts: Facts) -> str:
    return restore_text(facts.count)


def halted(facts: Facts) -> str:
    if not facts.halt:
        return ""
    return f'{facts.actor} halted {halt_text(facts.halt)} ("{facts.reason}")'


def lifted(facts: Facts) -> str:
    if not facts.halt:
        return ""
    return f"{facts.actor} lifted the halt of {halt_text(facts.halt)}"


def pruned(facts: Facts) -> str:
    if not facts.pruning:
        return ""
    return f"{facts.actor} pruned records from before {clock(facts.pruning.before)}"


# Keys.


def rotated(facts: Facts) -> str:
    if not facts.rotation:
        return ""
    return f"the key is now {facts.rotation.current}"


def enrolled(facts: Facts) -> str:
    key = facts.passkey
    if not key:
        return ""
    return f"{key.approver} enrolled a passkey at {key.site}: {key_text(key.name, key_fingerprint(key))}"


def withdrawn(facts: Facts) -> str:
    key = facts.passkey
    if not key:
        return ""
    return f"{facts.actor} withdrew a passkey of {key.approver}: {key_text(key.name, key_fingerprint(key))}"
