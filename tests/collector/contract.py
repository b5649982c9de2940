"""The names that maf-audit emits, and that the configs, the dashboard and the manual rely on."""

_OURS = """
    event session.id occurrence.id run.id request.id tenant input_identity enforced_identity
    decision.outcome decision.enforced decision.transformed decision.rule decision.reason decision.source
    policy.version tool.ran approval.approver approval.reason
    parent.run.id parent.occurrence.id resumed.run.id gaps shipped checkpoint origin
    host.user host.workflow_id host.workflow_name host.executor host.checkpoint_id host.request_id
    engine.name engine.input_identity engine.enforced_identity
    record.0.id record.0.index record.0.body record.1.id record.12.id record.12.index record.12.body
"""

SPAN_ATTRIBUTES = {
    "gen_ai.tool.call.id",
    "gen_ai.tool.name",
    "gen_ai.agent.id",
    "gen_ai.agent.name",
    "error.type",
    *(f"maf_audit.{name}" for name in _OURS.split()),
}

RESOURCE_ATTRIBUTES = {
    "service.name",
    "service.namespace",
    "service.version",
    "service.instance.id",
    "deployment.environment.name",
}

_DECISION = ("maf_audit.decision.outcome", "maf_audit.decision.enforced", "maf_audit.decision.rule")

# name: (kind, unit, labels)
METRICS = {
    "maf_audit.decisions": ("counter", "", ("maf_audit.event", *_DECISION, "gen_ai.tool.name")),
    "maf_audit.gaps": ("counter", "", ("maf_audit.gap",)),
    "maf_audit.policy.duration": ("histogram", "s", ()),
    "maf_audit.audit.write.duration": ("histogram", "s", ()),
    "maf_audit.approval.wait": ("histogram", "s", ("maf_audit.event", "gen_ai.tool.name")),
    "maf_audit.ship.lag": ("gauge", "{record}", ()),
    "maf_audit.ship.checkpoint.age": ("gauge", "s", ()),
}
