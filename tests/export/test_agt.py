"""The mirror, into AGT's real log and file sink, checked by AGT's own verifiers."""

import json
import shutil

import pytest
from agentmesh.governance import AuditLog as AgtLog
from agentmesh.governance import FileAuditSink, HashChainVerifier
from msgspec.structs import replace

from maf_audit import AuditError, AuditLog
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.site import untraced
from maf_audit.export import agt
from maf_audit.export.agt import AgtMirror, SessionSink
from maf_audit.log import follow
from tests.review.stories import ASK, DENY, History
from tests.support.cli import maf_audit
from tests.support.scenario import write_sample_log
from tests.support.stores import bodies, write_lock

KEY = b"a key for tests"


@pytest.fixture
def history():
    history = History()
    history.run()
    history.execute(history.call())
    history.add("tool.denied", history.call("wipe", decision=DENY))
    return history


@pytest.fixture
def log(history, tmp_path):
    return history.write(tmp_path / "audit.db")


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "agt.jsonl"


def started(log, copy, sink_type=FileAuditSink):
    """A mirror as a new process would make it."""
    sink = sink_type(copy, KEY)
    return AgtMirror(AgtLog(sink=SessionSink(sink)), log, resume_from=sink.read_entries())


def verified_ids(copy):
    assert HashChainVerifier().verify_file(copy, KEY) == (True, [])
    return [entry.data["maf_audit"]["id"] for entry in FileAuditSink(copy, KEY).read_entries()]


def ids(log):
    return [json.loads(body)["id"] for body in bodies(log)]


def mirrored(log):
    target = AgtLog()
    AgtMirror(target, log).sync()
    assert target.verify_integrity() == (True, None)
    return target.query()


def note(log, event="note", **options):
    with AuditLog(log) as audit:
        audit.log(event, **options)


async def test_a_real_agents_log_passes_agts_checks_with_its_correlation_and_session(tmp_path, copy):
    log = tmp_path / "audit.db"
    await write_sample_log(log)
    target = AgtLog(sink=SessionSink(FileAuditSink(copy, KEY)))
    AgtMirror(target, log).sync()
    assert target.verify_integrity() == (True, None)
    assert verified_ids(copy) == ids(log)

    records = [json.loads(body) for body in bodies(log)]
    for entries in (target.query(), FileAuditSink(copy, KEY).read_entries()):
        assert [entry.data.get("correlation") for entry in entries] == [
            record["data"].get("correlation") for record in records
        ]
        assert {(entry.session_id, entry.agent_did) for entry in entries[1:]} == {("demo-session", "support")}
    [blocked] = target.get_entries_by_type("tool_blocked")
    assert (blocked.resource, blocked.outcome) == ("export_customers", "denied")
    assert target.get_entries_by_type("tool_invocation")[-1].approver_did == "demo-approver"

    blocked.data["correlation"]["call_id"] = "another"
    assert not target.verify_integrity()[0]


def test_each_record_arrives_once_across_pages_syncs_and_restarts(history, any_store, copy, monkeypatch):
    monkeypatch.setattr(follow, "PAGE", 2)
    log = history.write(any_store)
    mirror = started(log, copy)
    assert (mirror.sync(), mirror.sync()) == (5, 0)
    note(log)
    assert mirror.sync() == 1
    note(log)
    assert started(log, copy).sync() == 1
    assert verified_ids(copy) == ids(log)


def test_a_sink_that_fails_loses_and_doubles_nothing(log, copy):
    class FillsUp(FileAuditSink):
        def write(self, entry):
            if entry.event_type == "tool_blocked":
                raise OSError("No space left on device")
            super().write(entry)

    with pytest.raises(OSError, match="No space"):
        started(log, copy, FillsUp).sync()
    assert started(log, copy).sync() == 2
    assert verified_ids(copy) == ids(log)


def test_two_logs_and_the_applications_own_entries_can_share_one_file(log, copy, tmp_path):
    other = tmp_path / "other.db"
    note(other)
    started(log, copy).sync()
    AgtLog(sink=SessionSink(FileAuditSink(copy, KEY))).log("trust_handshake", "did:x", "accept")
    assert [started(each, copy).sync() for each in (other, log, other)] == [1, 0, 0]
    assert HashChainVerifier().verify_file(copy, KEY) == (True, [])


def test_agts_own_fields_claim_no_more_than_the_record(tmp_path):
    history = History()
    history.run()
    history.execute(history.call("observed", decision=replace(DENY, enforced=False)))
    history.execute(history.call("cancelled"), ran="unknown", end="tool.failed")
    history.execute(history.call("blocked"), ran="no")
    request = history.ask(history.call("rejected", decision=ASK))
    history.answer(request, "approval.rejected", approver="bob")
    history.answer(request, "approval.refused", approver="eve", reason="rejected")
    entries = mirrored(history.write(tmp_path / "audit.db"))[1:-1]
    assert [(e.resource, e.action, e.outcome, e.policy_decision, e.approver_did) for e in entries] == [
        ("observed", "start", "success", None, None),
        ("observed", "complete", "success", None, None),
        ("cancelled", "start", "success", "allow", None),
        ("cancelled", "complete", "unknown", "allow", None),
        ("blocked", "start", "success", "allow", None),
        ("blocked", "complete", "failure", "allow", None),
        ("rejected", "requested", "pending", "require_approval", None),
        ("rejected", "rejected", "denied", None, None),
        ("rejected", "refused", "denied", None, None),
    ]


def test_an_applications_record_cannot_pass_for_a_decision(tmp_path):
    data = {"correlation": {"call_id": "call_0"}, "maf_audit": {"index": 99}}
    note(tmp_path / "audit.db", "tool_invocation", data=data, session_id="s1")
    [entry] = mirrored(tmp_path / "audit.db")
    assert (entry.event_type, entry.action, entry.session_id) == ("application", "tool_invocation", "s1")
    assert entry.data.keys() == {"application", "maf_audit"} and entry.data["application"] == data


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM maf_audit_records WHERE idx = 3",
        "UPDATE maf_audit_records SET body = CAST(replace(body, 'wipe', 'read') AS BLOB) WHERE idx = 3",
    ],
)
def test_agt_is_not_made_to_sign_damage(log, copy, damage):
    with write_lock(log) as database:
        database.execute(damage)
    with pytest.raises(AuditError, match="missing or edited record"):
        started(log, copy).sync()
    assert not copy.exists()


def test_a_restored_backup_is_noticed(log, copy, tmp_path):
    backup = shutil.copy(log, tmp_path / "backup")
    note(log)
    started(log, copy).sync()
    shutil.copy(backup, log)
    note(log)
    with pytest.raises(AuditError, match="restored from a backup"):
        started(log, copy).sync()


def test_pruned_records_are_passed_over(log, copy):
    assert maf_audit("prune", "--log", log, "--before", "2026-03-02", "--actor", "ops", "--force").code == 0
    assert [started(log, copy).sync() for _ in range(2)] == [1, 0]
    assert FileAuditSink(copy, KEY).read_entries()[0].action == "pruned"


def test_only_what_went_well_is_mirrored_as_a_success():
    successes = {event for event in Event if agt._outcome(untraced(event, Facts(gaps={}))) == "success"}

    assert successes <= {
        *("run.started", "tool.started", "tool.completed", "approval.granted", "approval.forwarded"),
        *("policy.loaded", "log.migrated", "log.pruned", "key.rotated", "key.enrolled"),
        *("log.halted", "log.lifted", "log.forgotten", "policy.remembered", "key.withdrawn"),
        "run.handed_off",
    }


def test_an_event_of_a_later_release_is_not_mirrored_as_a_success():
    assert agt._outcome(untraced("tool.quarantined", Facts(gaps={}))) == "unknown"
