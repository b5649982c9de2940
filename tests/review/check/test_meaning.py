"""Signed records can still tell a story that cannot be true."""

import pytest
from msgspec.structs import replace

from maf_audit.evidence.facts import Host
from maf_audit.evidence.identity import Gap, fingerprint
from maf_audit.evidence.stamps import new_id
from maf_audit.evidence.terms import Approvers
from maf_audit.log import scratch
from tests.support.records import Call, again, changed


@pytest.fixture(params=[0, scratch.IN_MEMORY], ids=["spilled", "in memory"], autouse=True)
def _memory(request, monkeypatch):
    monkeypatch.setattr(scratch, "IN_MEMORY", request.param)


def naming(record, **approval):
    return changed(record, approval=replace(record.data.approval, **approval))


def two(call, requester="anna"):
    return call.request(approvers=(Approvers("manager", 2, not_requester=True),), requester=requester)


def of(tenant, record):
    return changed(record, host=Host("host", tenant=tenant))


def voted(call):
    return [two(call), call.vote("mia"), call.vote("max")]


FALSE = {
    "a grant one vote short": (
        lambda c: [two(c), c.vote("mia"), c.grant("mia", ("mia",))],
        "without the votes",
    ),
    "a plain grant under terms": (lambda c: [two(c), c.grant(None)], "without the votes"),
    "an execution on votes alone": (lambda c: [*voted(c), c.start()], "nobody granted"),
    "one person's two votes": (lambda c: [two(c), c.vote("mia"), c.vote("MIA")], "does not count"),
    "the requester's vote": (lambda c: [two(c), c.vote("Anna")], "does not count"),
    "a vote with no requester known": (lambda c: [two(c, None), c.vote("mia")], "does not count"),
    "a vote in another role": (lambda c: [two(c), c.vote("mia", "clerk")], "does not count"),
    "a vote with no name": (lambda c: [two(c), c.vote(None)], "does not count"),
    "a vote with no terms": (lambda c: [c.request(), c.vote("mia")], "does not count"),
    "a vote for another tool": (lambda c: [two(c), changed(c.vote("mia"), tool="x")], "another action"),
    "another tenant's vote": (lambda c: [of("a", two(c)), of("b", c.vote("mia"))], "another tenant"),
    "another tenant's execution": (
        lambda c: [of("a", c.request()), c.grant(), of("b", c.start())],
        "another tenant's",
    ),
    "a vote after a no": (lambda c: [two(c), c.record("approval.rejected"), c.vote("mia")], "closed"),
    "a grant by others": (lambda c: [*voted(c), c.grant("max", ("moe", "max"))], "other approvers"),
    "an execution that names other voters": (
        lambda c: [*voted(c), c.grant("max", ("mia", "max")), naming(c.start(), voters=("moe", "max"))],
        "another grant or approver",
    ),
    "an execution after the expiry": (
        lambda c: [c.request(expires_days_ago=1), c.grant(), c.start()],
        "expired",
    ),
    "an end with no start": (lambda c: c.allowed()[1:], "ends a start that is not on record"),
    "two ends": (lambda c: [*c.allowed(), c.end()], "has already ended"),
    "the end of another tool": (lambda c: [c.start(), changed(c.end(), tool="x")], "differs from its start"),
    "a start twice": (lambda c: [c.start()] * 2, "repeats the ID"),
    "a denied call started": (lambda c: [c.start("deny")], "its own decision denies"),
    "approval required and none named": (lambda c: [c.start("require_approval")], "names no grant"),
    "an execution with no request": (lambda c: c.approved()[2:3], "not on record"),
    "an execution with no grant": (lambda c: [c.request(), c.start()], "nobody granted"),
    "two executions on one approval": (lambda c: [*c.approved(), c.start()], "already spent"),
    "two grants": (lambda c: [c.request(), grant := c.grant(), again(grant)], "grants again"),
    "a grant of nothing": (lambda c: c.approved()[1:2], "grants a request that is not on record"),
    "a grant of another tool": (lambda c: [c.request(), changed(c.grant(), tool="x")], "another action"),
    "a grant after a rejection": (
        lambda c: [c.request(), c.record("approval.rejected"), c.grant()],
        "closed",
    ),
    "an execution after a revocation": (
        lambda c: [c.request(), c.grant(), c.record("approval.revoked"), c.start()],
        "closed",
    ),
    "an execution after a denial on resume": (
        lambda c: [c.request(), c.grant(), c.record("tool.denied"), c.start()],
        "closed",
    ),
    "one call's hold spent on another": (
        lambda c: [c.request("held"), changed(Call().start(), approval=c.approval)],
        "another action",
    ),
    "an execution on a replaced request": (
        lambda c: [first := c.request(), c.grant(), naming(again(first), replaces=first.id), c.start()],
        "closed",
    ),
    "another approver": (lambda c: [c.request(), c.grant(), naming(c.start(), approver="x")], "approver"),
    "another grant": (lambda c: [c.request(), c.grant(), naming(c.start(), grant_record=new_id())], "grant"),
    "one call's approval spent on another": (
        lambda c: [c.request(), c.grant(), changed(Call().start(), approval=c.approval)],
        "another action",
    ),
    "a held call that claims an approver": (
        lambda c: [c.request("held"), naming(c.start(), approver="x")],
        "approver",
    ),
    "a held call run twice": (lambda c: [c.request("held"), *c.allowed(), c.start()], "already spent"),
    "a hosted approval forwarded twice": (
        lambda c: [c.request("hosted"), c.grant(), *(c.record("approval.forwarded") for _ in "12")],
        "already spent",
    ),
}

TRUE = {
    "an approval": Call.approved,
    "a plain approval": lambda c: [c.request("always_require"), c.grant(None), *c.allowed()],
    "a held call": lambda c: [c.request("held"), *c.allowed()],
    "a hosted approval": lambda c: [c.request("hosted"), c.grant(), c.record("approval.forwarded")],
    "a tenant whose name an older worker left out": lambda c: [
        changed(c.request(), gaps={"host.tenant": Gap("not_printable_ascii", fingerprint("Süd"))}),
        c.grant(),
        *(of("Süd", record) for record in c.allowed()),
    ],
    "a retry": lambda c: [*c.allowed(), *(changed(record, attempt=2) for record in c.allowed())],
    "an observed denial": lambda c: [c.start("deny", enforced=False), c.end()],
    "an observed escalation": lambda c: [c.start("require_approval", enforced=False), c.end()],
    "a refused replay": lambda c: [*c.approved(), c.record("approval.refused", reason="replayed")],
    "a denial on resume": lambda c: [c.request(), c.grant(), c.record("tool.denied")],
    "an unanswered request": lambda c: [c.request()],
}


@pytest.mark.parametrize("name", FALSE)
def test_a_story_that_cannot_be_true_fails_at_its_last_record(sqlite_log, name):
    story, message = FALSE[name]
    records = sqlite_log.add(story(Call()))
    result = sqlite_log.verify()
    assert result.found == [("meaning", len(records) - 1)]
    assert message in result.messages


@pytest.mark.parametrize("name", TRUE)
def test_a_story_that_the_format_allows_passes(sqlite_log, name):
    sqlite_log.add(TRUE[name](Call()))
    result = sqlite_log.verify()
    assert (result.verdict, result.unfinished) == ("verified", [])
