"""What a row of the report says beside a call's approval and outcome."""

from collections import Counter
from typing import NamedTuple

from maf_audit.evidence.assertion import signing_key_text
from maf_audit.evidence.events import Event, Tone
from maf_audit.evidence.record import Record
from maf_audit.evidence.words import count_text, reason_text
from maf_audit.review.calls import LoggedCall
from maf_audit.review.check.verification import Verification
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
    records, summary = [step.record for step in call.steps], call.approval_text
    if summary is None:
        return [Remark("none asked")]
    asked, answers = _newest_request(records)
    votes = asked and _short_of_a_grant(asked, answers)
    if votes and summary == "no grant on record":
        summary, votes = votes, None
    remarks = [Remark(text) for text in (summary, votes) if text]
    changes = [record.data.approval for record in records if record.event == Event.APPROVAL_CHANGED]
    changers = dict.fromkeys(change.approver for change in changes if change and change.approver)
    if changers and "as changed by" not in summary:
        remarks.append(Remark(f"changed by {' and '.join(changers)}"))
    for answer in answers:
        approval, assertion = answer.data.approval, answer.data.assertion
        if approval and assertion:
            remarks.append(
                Remark(f"{approval.approver} signed with a passkey: {signing_key_text(assertion)}")
            )
    return remarks + _refusals(records)


def _newest_request(records: list[Record]) -> tuple[Record | None, list[Record]]:
    """With the answers that stand. None from before a change does."""
    asked, answers = None, list[Record]()
    for record in records:
        if record.event == Event.APPROVAL_REQUESTED:
            asked, answers = record, []
        elif record.event == Event.APPROVAL_CHANGED:
            answers = []
        elif record.event in (Event.APPROVAL_VOTED, Event.APPROVAL_REJECTED):
            answers.append(record)
    return asked, answers


def _short_of_a_grant(asked: Record, answers: list[Record]) -> str | None:
    """Such as "1 of 2 votes, by mia"."""
    votes = [each for each in answers if each.event == Event.APPROVAL_VOTED]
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
