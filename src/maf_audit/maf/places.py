"""Where in a workflow the current code is. MAF says so only on its spans."""

from opentelemetry import trace

from maf_audit.evidence.facts import Workflow
from maf_audit.evidence.identity import Gaps, checked_name


def place_in_workflow(gaps: Gaps) -> Workflow | None:
    """What MAF's current span names: the executor in a graph workflow, the workflow in a functional one."""
    attributes = getattr(trace.get_current_span(), "attributes", None) or {}  # only the SDK's spans have any
    names = {
        field: checked_name(f"workflow.{field}", attributes[key], gaps)
        for field, key in (("name", "gen_ai.workflow.name"), ("executor", "executor.id"))
        if key in attributes
    }
    if not names:
        return None
    return Workflow(**names)
