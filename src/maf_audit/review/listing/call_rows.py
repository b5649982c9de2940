"""The row that `calls` prints for one try of a call."""

import msgspec

from maf_audit.evidence.facts import ASKED, RECORDED, REST, Values, Verdict
from maf_audit.evidence.record import Record
from maf_audit.log.sealed import Unsealed
from maf_audit.review.calls import LoggedCall
from maf_audit.review.phrases import kind_of


def _texts(values: Values | None) -> dict[str, bytes]:
    if not values:
        return {}
    return {name: bytes(text) for name, text in values.items()}


class RecordedArguments(msgspec.Struct, frozen=True, array_like=True):
    """What one record says of a call's arguments. Each is by its dotted name, and values are JSON."""

    values: dict[str, bytes]
    before_transform: dict[str, bytes]
    missing: dict[str, str]
    """Why a value that the policy names is not among `values`: a gap's reason, `sealed` or `erased`."""

    @staticmethod
    def of(record: Record, unsealed: Unsealed | None = None) -> "RecordedArguments":
        facts = record.data
        values, before, missing = _texts(facts.recorded), _texts(facts.asked), {}
        for name, gap in facts.gaps.items():
            if name.startswith(RECORDED):
                missing[name.removeprefix(RECORDED)] = gap.reason
        for name in facts.sealed or ():
            opening = unsealed.get(name) if unsealed else None
            if name.startswith(RECORDED) and opening:
                values[name.removeprefix(RECORDED)] = opening.text
            elif name.startswith(RECORDED):
                missing[name.removeprefix(RECORDED)] = "sealed" if unsealed is None else "erased"
            elif name.startswith(ASKED) and opening:
                before[name.removeprefix(ASKED)] = opening.text
        for found in (values, before):
            if REST in found:
                found |= _texts(msgspec.json.decode(found.pop(REST), type=Values))
        return RecordedArguments(values, before, missing)

    def texts(self) -> list[str]:
        """In words, such as `amount=20 (asked 50)` and `iban (sealed)`."""
        before = {name: f" (asked {text.decode()})" for name, text in self.before_transform.items()}
        return [
            *(f"{name}={text.decode()}{before.get(name, '')}" for name, text in self.values.items()),
            *(f"{name} ({reason}){before.get(name, '')}" for name, reason in self.missing.items()),
        ]


class CallRow(msgspec.Struct, frozen=True, array_like=True):
    """docs/reference/commands.md describes the columns."""

    asked: str
    ran: str | None
    session: str | None
    user: str | None
    tenant: str | None
    tool: str | None
    arguments: RecordedArguments
    decision: str | None
    rule: str | None
    policy_version: str | None
    approvers: tuple[str, ...]
    outcome: str
    attempt: int
    occurrence_id: str | None
    record: str
    index: int
    agent: str | None
    service: str | None

    @staticmethod
    def of(call: LoggedCall, arguments: RecordedArguments) -> "CallRow":
        first, decision = call.steps[0], call.decision
        return CallRow(
            asked=first.record.time,
            ran=call.ran_at,
            session=first.columns.session_id,
            user=call.user,
            tenant=call.tenant,
            tool=call.tool,
            arguments=arguments,
            decision=_decision_word(decision) if decision else None,
            rule=decision.rule if decision else None,
            policy_version=decision.policy_version if decision else None,
            approvers=call.approvers,
            outcome=call.outcome,
            attempt=call.proposal.data.attempt,
            occurrence_id=first.columns.occurrence_id,
            record=first.record.id,
            index=first.position,
            agent=call.agent,
            service=first.record.service,
        )


def _decision_word(decision: Verdict) -> str:
    kind = kind_of(decision)
    if decision.enforced or kind == "allow":
        return kind
    return f"would_{kind}"
