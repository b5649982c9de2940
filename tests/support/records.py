"""Records made by hand, for stories that no honest writer would tell and dates that none can reach."""

import os
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from maf_audit.evidence.facts import FRAMEWORK, Approval, Correlation, Facts, Verdict
from maf_audit.evidence.site import untraced
from maf_audit.evidence.stamps import new_id, timestamp


def days_ago(days):
    return timestamp(datetime.now(UTC) - timedelta(days=days))


def dated(days, records):
    return [replace(record, time=days_ago(days)) for record in records]


def changed(record, **facts):
    return replace(record, data=replace(record.data, **facts))


def again(record):
    return replace(record, id=new_id())


def verdict(outcome="allow", enforced=True):
    return Verdict(outcome, enforced, False, "policy", rule="refunds")


class Call:
    """The records of one call. Each names those made before it."""

    def __init__(self, call_id="call_0", tool="refund"):
        self.occurrence_id, self.run_id = new_id(), new_id()
        identity = "sha256:" + os.urandom(32).hex()
        correlation = Correlation(FRAMEWORK, "s1", call_id, self.occurrence_id, identity, identity)
        self.facts = Facts(tool=tool, correlation=correlation, salt_id=self.occurrence_id, gaps={})
        self.approval = None

    def record(self, event, **facts):
        record = untraced(event, replace(self.facts, **{"approval": self.approval} | facts), session_id="s1")
        return replace(record, run_id=self.run_id)

    def request(self, kind="policy", expires_days_ago=-1, **terms):
        terms = Approval(self.occurrence_id, kind, expires=days_ago(expires_days_ago), **terms)
        record = self.record("tool.held" if kind == "held" else "approval.requested", approval=terms)
        self.approval = Approval(self.occurrence_id, kind, request_record=record.id)
        return record

    def vote(self, approver, role="manager"):
        return self.record(
            "approval.voted", approval=replace(self.approval, approver=approver, roles=(role,))
        )

    def grant(self, approver="alice@example.com", voters=()):
        self.approval = replace(self.approval, voters=voters)
        record = self.record("approval.granted", approval=replace(self.approval, approver=approver))
        self.approval = replace(self.approval, approver=approver, grant_record=record.id)
        return record

    def start(self, outcome="allow", enforced=True):
        self.started = self.record("tool.started", decision=verdict(outcome, enforced))
        return self.started

    def end(self):
        return self.record(
            "tool.completed", decision=self.started.data.decision, start_id=self.started.id, ran="yes"
        )

    def allowed(self):
        return [self.start(), self.end()]

    def approved(self, **terms):
        return [self.request(**terms), self.grant(), self.start("require_approval"), self.end()]


def calls(count):
    """Twice as many records."""
    return [record for number in range(count) for record in Call(f"call_{number}").allowed()]
