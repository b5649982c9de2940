"""A span's attributes, as a pure function of its records. Live and shipped spans share it."""

from collections.abc import Sequence
from decimal import Decimal

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import python_value
from maf_audit.evidence.record import Record
from maf_audit.evidence.values import double_or_text

TOOL_NAME = "gen_ai.tool.name"
EVENT = "maf_audit.event"
OUTCOME = "maf_audit.decision.outcome"
ENFORCED = "maf_audit.decision.enforced"
SOURCE = "maf_audit.decision.source"
RULE = "maf_audit.decision.rule"
ERROR_TYPE = "error.type"

Value = str | bool | int | float
Attributes = dict[str, Value]


def span_attributes(records: Sequence[Record]) -> Attributes:
    """The attributes of the span that `records` share, in log order. The last record has the last word."""
    last = records[-1]
    facts = last.data
    found: dict[str, Value | None] = {
        EVENT: last.event,
        TOOL_NAME: facts.tool,
        ERROR_TYPE: facts.error_type,
        "maf_audit.run.id": last.run_id,
        "maf_audit.session.id": last.session_id,
        "maf_audit.tool.ran": facts.ran,
        "maf_audit.reason": facts.reason,
        "maf_audit.resumed.run.id": facts.resumed_run_id,
        "maf_audit.halt.id": last.id if last.event == Event.LOG_HALTED else facts.halt_id,
        "maf_audit.gaps": ",".join(sorted(facts.gaps)) or None,
    }
    agent = facts.agent
    if agent:
        found["gen_ai.agent.id"] = agent.id
        found["gen_ai.agent.name"] = agent.name
    correlation = facts.correlation
    if correlation:
        found["gen_ai.tool.call.id"] = correlation.call_id
        found["maf_audit.occurrence.id"] = correlation.occurrence_id
        found["maf_audit.input_identity"] = correlation.input_identity
        found["maf_audit.enforced_identity"] = correlation.enforced_identity
        found["maf_audit.engine.name"] = correlation.engine
        found["maf_audit.engine.input_identity"] = correlation.engine_input_identity
        found["maf_audit.engine.enforced_identity"] = correlation.engine_enforced_identity
    decision = facts.decision
    if decision:
        found[OUTCOME] = decision.outcome
        found[ENFORCED] = decision.enforced
        found[RULE] = decision.rule
        found["maf_audit.decision.transformed"] = decision.transformed
        found[SOURCE] = decision.source
        found["maf_audit.decision.reason"] = decision.reason
        found["maf_audit.policy.version"] = decision.policy_version
        found["maf_audit.policy.earlier_version"] = decision.earlier_version
    shadow = facts.shadow
    if shadow:
        found["maf_audit.shadow.outcome"] = shadow.outcome
        found["maf_audit.shadow.transformed"] = shadow.transformed
        found["maf_audit.shadow.rule"] = shadow.rule
        found["maf_audit.shadow.source"] = shadow.source
        found["maf_audit.shadow.version"] = shadow.policy_version
    approval = facts.approval
    if approval:
        found["maf_audit.request.id"] = approval.request_id
        found["maf_audit.approval.approver"] = approval.approver
    passkey = facts.passkey
    if passkey:
        found["maf_audit.approval.approver"] = passkey.approver
    host = facts.host
    if host:
        found["maf_audit.host.tenant"] = host.tenant
        found["maf_audit.host.user"] = host.user
        found["maf_audit.host.workflow_id"] = host.workflow_id
        found["maf_audit.host.checkpoint_id"] = host.checkpoint_id
        found["maf_audit.host.request_id"] = host.request_id
    workflow = facts.workflow
    if workflow:
        found["maf_audit.workflow.name"] = workflow.name
        found["maf_audit.workflow.executor"] = workflow.executor
    parent = facts.parent
    if parent:
        found["maf_audit.parent.run.id"] = parent.run_id
        found["maf_audit.parent.occurrence.id"] = parent.occurrence_id
    setup = facts.setup
    if setup:
        found["maf_audit.run.model"] = setup.model
        found["maf_audit.run.instructions"] = setup.instructions
        found["maf_audit.run.tools"] = setup.tools
    recalled = records[0].data.recalled
    if recalled:
        found["maf_audit.memory.seen"] = ",".join(each.id for each in recalled if each.count) or None
    added = [each.id for record in records for each in record.data.remembered if not each.shadow]
    if added:
        found["maf_audit.memory.added"] = ",".join(added)
    verdicts = facts.result_rules
    if verdicts:
        found["maf_audit.result.action"] = ("" if verdicts[0].enforced else "would_be_") + verdicts[0].action
        found["maf_audit.result.rule"] = ",".join(each.rule for each in verdicts if each.rule) or None
        found["maf_audit.result.count"] = sum(each.count for each in verdicts)
    if facts.recorded:
        found |= {f"maf_audit.argument.{name}": _argument(text) for name, text in facts.recorded.items()}
    if facts.asked:
        found |= {f"maf_audit.asked.{name}": _argument(text) for name, text in facts.asked.items()}
    for position, record in enumerate(records):
        found[f"maf_audit.record.{position}.id"] = record.id  # Jaeger cannot search inside an array
    return {key: value for key, value in found.items() if value is not None}


def _argument(text: msgspec.Raw) -> Value:
    """A text, a boolean or a number as itself, so that a viewer can compare it. Anything else as its JSON."""
    json = bytes(text).decode(errors="replace")
    try:
        value = python_value(text)
    except (ValueError, ArithmeticError, RecursionError):  # an edited record may hold anything
        return json
    if isinstance(value, Decimal):
        return double_or_text(json)
    if isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return value
    return json


def is_error(last: Record) -> bool:
    """A denial or a pause is the product working, and no error."""
    return last.data.error_type is not None
