"""The IDs and coordinates of a call or a run, each with a label."""

from collections.abc import Iterator, Mapping, Sequence

from maf_audit.review.steps import Step

_GAP_LABELS = {"call_id": "call", "occurrence_id": "occurrence", "session_id": "session"}
_ORDER = ("call", "occurrence", "request", "session", "agent", "run", "trace")


def labels(steps: Sequence[Step], agents: Mapping[str, str]) -> dict[str, list[str]]:
    """Each label's distinct values, in the order in which they were recorded."""
    found: dict[str, dict[str, None]] = {label: {} for label in _ORDER}
    for step in steps:
        for label, value in _labels(step, agents):
            if value:
                found.setdefault(label, {})[value] = None
    return {label: list(values) for label, values in found.items() if values}


def _labels(step: Step, agents: Mapping[str, str]) -> Iterator[tuple[str, str | None]]:
    record, facts = step.record, step.record.data
    yield "session", record.session_id
    yield "agent", agents.get(record.run_id or "")
    yield "run", record.run_id
    yield "trace", record.trace_id if record.span.traced else None
    if correlation := facts.correlation:
        yield "call", correlation.call_id
        yield "occurrence", correlation.occurrence_id
        if facts.approval and facts.approval.request_id != correlation.occurrence_id:
            yield "request", facts.approval.request_id
    elif facts.approval:
        yield "request", facts.approval.request_id
    if facts.parent:
        yield "inside", facts.parent.occurrence_id or facts.parent.start_id
    yield "resumes", facts.resumed_run_id
    if facts.workflow:
        yield "workflow", facts.workflow.name
        yield "executor", facts.workflow.executor
    if facts.decision:
        yield "policy", facts.decision.policy_version
    if correlation and correlation.input_identity != correlation.enforced_identity:
        yield "as asked", correlation.input_identity
        yield "as changed", correlation.enforced_identity
    elif correlation:
        yield "digest", correlation.input_identity
    if correlation and correlation.engine:
        for identity in (correlation.engine_input_identity, correlation.engine_enforced_identity):
            yield "engine", identity and f"{correlation.engine} {identity}"
    yield "as it ran", facts.executed_identity
    if host := facts.host:
        for name in ("tenant", "user", "workflow_id", "checkpoint_id", "request_id"):
            if value := getattr(host, name):
                yield "host says", f"{name} {value}"
    for name, gap in facts.gaps.items():
        text = gap.reason + (f", sha256:{gap.sha256}" if gap.sha256 else "")
        yield (_GAP_LABELS[name], f"(gap: {text})") if name in _GAP_LABELS else ("gap", f"{name}: {text}")
