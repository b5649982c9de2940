"""Logs written record by record, for histories that a healthy agent does not leave."""

import json
import os
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from maf_audit import AuditLog
from maf_audit.evidence.facts import FRAMEWORK, Agent, Approval, Correlation, Facts, Verdict
from maf_audit.evidence.identity import checked_id
from maf_audit.evidence.record import FORMAT, Record, Span
from maf_audit.evidence.stamps import new_id, timestamp
from maf_audit.log.change import Change, PutRow
from maf_audit.log.schema import Table
from tests.support.cli import maf_audit

ALLOW = Verdict("allow", True, False, "policy", "small")
DENY = Verdict("deny", True, False, "policy", "never", "Not here")
ASK = Verdict("require_approval", True, False, "policy", "large", "A person reviews it")


class History:
    """Each record is a minute after the last."""

    def __init__(self):
        self.records = []
        self.time = datetime(2026, 3, 1, 9, tzinfo=UTC)
        self.run_id = self.session_id = self.trace_id = self._run = None

    def add(self, event, facts=None, **changes):
        at, self.time = timestamp(self.time), self.time + timedelta(minutes=1)
        ids = self.run_id, self.session_id, self.trace_id, os.urandom(8).hex()
        facts = replace(facts or Facts(gaps={}), **changes)
        self.records.append(Record(FORMAT, new_id(), at, event, *ids, Span(at, event), None, None, facts))
        return self.records[-1]

    def run(self, session="s1"):
        self.finish()
        self.run_id, self.session_id, self.trace_id = new_id(), session, os.urandom(16).hex()
        self._run = self.add("run.started", agent=Agent(name="support"))
        return self._run

    def finish(self):
        if start := self._run:
            self._run = None
            self.add("run.finished", start.data, start_id=start.id, status="completed")

    def call(self, tool="refund", call_id="call_0", occurrence=None, decision=ALLOW):
        gaps = {}
        call_id = checked_id("call_id", call_id, gaps)
        occurrence = checked_id("occurrence_id", new_id() if occurrence is None else occurrence, gaps)
        correlation = Correlation(FRAMEWORK, self.session_id, call_id, occurrence)
        return Facts(tool=tool, correlation=correlation, decision=decision, gaps=gaps)

    def execute(self, facts, ran="yes", end="tool.completed"):
        start = self.add("tool.started", facts)
        if end:
            self.add(end, facts, start_id=start.id, ran=ran)
        return start

    def ask(self, facts, kind="policy", expires="2999-01-01T00:00:00.000000Z", replaces=None):
        terms = Approval(facts.correlation.occurrence_id, kind, expires=expires, replaces=replaces)
        return self.add("tool.held" if kind == "held" else "approval.requested", facts, approval=terms)

    def answer(self, request, event="approval.granted", approver=None, **changes):
        approval = _reference(request, approver=approver)
        return self.add(event, request.data, decision=None, approval=approval, **changes)

    def spend(self, request, grant=None, **ending):
        granted = {"grant_record": grant.id, "approver": grant.data.approval.approver} if grant else {}
        return self.execute(replace(request.data, approval=_reference(request, **granted)), **ending)

    def write(self, location, **options):
        self.finish()
        with AuditLog(location, **options) as log:
            for record in self.records:
                policy = record.data.policy
                rows = (
                    [PutRow(Table.POLICIES, policy.version, "loaded", record.id.encode())] if policy else []
                )
                log._journal.queue(Change([record], rows))
        return location


def _reference(request, **fields):
    terms = request.data.approval
    return Approval(terms.request_id, terms.kind, request.id, **fields)


def explained(log, wanted, *options):
    code, out, err = maf_audit("explain", wanted, "--log", log, "--json", *options)
    assert (code, err) == (0, "")
    return json.loads(out)


def events(part):
    return [record["event"] for record in part["records"]]
