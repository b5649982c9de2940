"""Making records, each with the name and the IDs of its span."""

import os
from typing import Any

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Link, Part
from maf_audit.evidence.record import FORMAT, Record, Span
from maf_audit.evidence.stamps import new_id, now


class Site(Part, frozen=True):
    """Where records are made: the run, the span and the service that they share."""

    run_id: str | None
    link: Link
    start: str
    parent_id: str | None
    traced: bool
    service: str | None
    environment: str | None

    def record(self, event: Event, facts: Facts, links: tuple[Link, ...] = ()) -> Record:
        if facts.recalled:
            earlier = (origin.link for recalled in facts.recalled for origin in recalled.origins)
            links = tuple(dict.fromkeys((*links, *earlier)))
        span = Span(self.start, span_name(str(event), facts), self.parent_id, links, self.traced)
        return self._record(event, facts, span)

    def end_of(self, start: Record, event: Event, **changes: Any) -> Record:
        """The record that ends `start`. It repeats the start's data and span, but for what is remembered."""
        changes["recalled"] = changes["remembered"] = ()
        return self._record(
            event, msgspec.structs.replace(start.data, start_id=start.id, **changes), start.span
        )

    def _record(self, event: Event, facts: Facts, span: Span) -> Record:
        session_id = None
        if facts.correlation:
            session_id = facts.correlation.session_id
        ids = (self.run_id, session_id, self.link.trace_id, self.link.span_id)
        return Record(FORMAT, new_id(), now(), str(event), *ids, span, self.service, self.environment, facts)


def span_name(event: str, facts: Facts) -> str:
    """A timeline shows names alone, so the name starts with what was decided."""
    decision = facts.decision
    if event == Event.RUN_HANDED_OFF:
        verb, subject = "handoff", facts.handoff
    elif event.startswith("run."):
        # Not the agent's ID, which MAF makes up anew for each instance.
        # Nor a workflow's name, which is often that of one instance.
        unnamed = "workflow" if facts.workflow else None
        verb, subject = "run", facts.agent.name if facts.agent else unnamed
        if decision and decision.outcome == "deny":
            if decision.enforced:
                verb = "deny run"
            else:
                verb = "would_deny run"
    else:
        verb, subject = event, facts.tool if facts.registered else None
        if decision and event != Event.APPROVAL_REFUSED:
            if decision.transformed and decision.outcome == "allow":
                verb = "transform"
            else:
                verb = decision.outcome
            if not decision.enforced and verb != "allow":
                verb = "would_" + verb
            elif event == Event.TOOL_STARTED and facts.approval and facts.approval.grant_record:
                verb = "approved"
    if subject:
        return f"{verb} {subject}"
    return verb


def untraced(
    event: str, facts: Facts, *, session_id: str | None = None, trace_id: str | None = None
) -> Record:
    """A record that belongs to no run and has no live span."""
    at, event = now(), str(event)
    span = Span(start=at, name=event, traced=False)
    trace_id = trace_id or os.urandom(16).hex()
    return Record(
        FORMAT, new_id(), at, event, None, session_id, trace_id, os.urandom(8).hex(), span, None, None, facts
    )
