"""What a row of the report says beside a call's approval and outcome."""

from collections import Counter
from typing import NamedTuple

from maf_audit.evidence.record import Event, Record
from maf_audit.review.calls import LoggedCall, references
from maf_audit.review.check.verification import Verification
from maf_audit.review.phrases import Tone, count_text, reason_text
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.votes import Tally


class Remark(NamedTuple):
    text: str
    tone: Tone = "neutral"


def on_signature(call: LoggedCall, verification: Verification) -> str | None:
    """Records after the last checkpoint could be changed, and the log would still verify."""
    unsigned = sum(step.position >= verification.signed for step in call.steps)
    if not (verification.ok and unsigned):
        return None
    if unsigned == len(call.steps):
        return "no checkpoint covers it"
    return f"no checkpoint covers {unsigned} of its {len(call.steps)} records"


def on_approval(call: LoggedCall) -> list[Remark]:
    """The first says what lay behind the call, and the others how that came about."""
    records = [step.record for step in call.steps]
    votes, summary = _short_of_a_grant(records), call.approval_text
    if summary is None:
        return [Remark("none asked")]
    if votes and summary == "no grant on record":
        summary, votes = votes, None
    remarks = [Remark(text) for text in (summary, votes) if text]
    signers = [
        record.data.approval.approver
        for record in records
        if record.data.assertion and record.data.approval and record.event != Event.APPROVAL_REFUSED
    ]
    remarks += (Remark(f"{name} signed with a passkey") for name in dict.fromkeys(signers))
    return remarks + _refusals(records)


def _short_of_a_grant(records: list[Record]) -> str | None:
    """Such as "1 of 2 votes, by mia", if the newest request has votes and not enough."""
    asked = next((each for each in reversed(records) if each.event == Event.APPROVAL_REQUESTED), None)
    if asked is None:
        return None
    votes = [each for each in records if each.event == Event.APPROVAL_VOTED and asked.id in references(each)]
    if not votes:
        return None
    tally = Tally.of(asked, votes).by_the_rules_of(votes[-1])
    if not tally.missing:
        return None
    return f"{len(votes)} of {len(votes) + tally.still_needed} votes, by {' and '.join(tally.voters)}"


def _refusals(records: list[Record]) -> list[Remark]:
    """A replay that was refused is the control at work, and no fault of this call."""
    refused = [each.data for each in records if each.event == Event.APPROVAL_REFUSED]
    replays = sum(each.reason == Refusal.REPLAYED for each in refused)
    others = Counter(reason_text(each) for each in refused if each.reason != Refusal.REPLAYED)
    remarks = [Remark(f"{count_text(n, 'answer')} refused: {why}", "warning") for why, n in others.items()]
    if replays:
        remarks.append(Remark(f"{count_text(replays, 'replay')} stopped: the approval was already used"))
    return remarks
