"""`maf-audit explain` says what the records say, and no more."""

import apsw
import pytest
from msgspec.structs import replace

from maf_audit import AuditLog
from maf_audit.evidence.facts import Approval, Host, Verdict
from maf_audit.evidence.record import encode
from maf_audit.log.source import Query
from maf_audit.review.sources import open_source
from maf_audit.review.tell import story
from tests.review.stories import ALLOW, ASK, DENY, History, events, explained
from tests.support.cli import maf_audit
from tests.support.ids import pace_ids

ALICE = "alice@example.com"


@pytest.fixture
def history():
    history = History()
    history.run()
    return history


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.db"


@pytest.fixture
def only_call(history, log):
    """The one call that has the ID `call_0`, and its story as text."""

    def only_call():
        (call,) = explained(history.write(log), "call_0")["calls"]
        return call, maf_audit("explain", "call_0", "--log", log).out

    return only_call


def test_each_id_of_a_call_leads_to_its_whole_story_and_to_no_sibling(history, log):
    request = history.ask(history.call(decision=ASK))
    history.execute(history.call("sibling", "call_1"))
    history.run()
    start = history.spend(request, history.answer(request, approver=ALICE))
    history.run("another-session")
    replay = history.answer(request, "approval.refused", reason="replayed")
    history.write(log)
    for wanted in ("call_0", request.data.correlation.occurrence_id, request.id, start.id, replay.id):
        told = explained(log, wanted)
        (call,) = told["calls"]
        assert (call["outcome"], call["approver"], call["decision"]["rule"]) == ("ran", ALICE, "large")
        assert events(call) == [
            *("approval.requested", "approval.granted", "tool.started", "tool.completed"),
            "approval.refused",
        ]
        assert told["runs"] == []
    out = maf_audit("explain", "call_0", "--log", log).out
    assert f"refund: ran\n  approval required by rule large; approved by {ALICE}; 1 answer refused\n" in out
    assert "sibling" not in out
    session = maf_audit("explain", "s1", "--log", log).out
    assert session.count("refund: ran") == 1
    assert "refund, told above, went on in this run: #6 approval.granted, #7 tool.started" in session


def test_a_session_a_run_and_a_trace_show_their_own_calls(history, log):
    first = history.records[0]
    history.execute(history.call("one"))
    history.run()
    history.add("tool.denied", history.call("two", decision=DENY))
    history.run("s2")
    history.execute(history.call("three"))
    history.write(log)
    expected = {"s1": ["one", "two"], first.run_id: ["one"], first.trace_id: ["one"], first.id: ["one"]}
    for wanted, tools in expected.items():
        told = explained(log, wanted)
        assert [call["tool"] for call in told["calls"]] == tools
        assert [run["status"] for run in told["runs"]] == ["completed"] * len(tools)
    assert [call["tool"] for call in explained(log, "call_0", "--session", "s2")["calls"]] == ["three"]


@pytest.mark.parametrize("occurrence", [None, "", "repeated-by-the-client"])
def test_calls_that_share_ids_stay_apart(history, log, occurrence):
    history.add("tool.denied", history.call(decision=DENY, occurrence=occurrence))
    history.run()
    start = history.execute(history.call(occurrence=occurrence))
    history.write(log)
    assert [call["outcome"] for call in explained(log, "call_0")["calls"]] == ["denied", "ran"]
    assert list(map(events, explained(log, start.id)["calls"])) == [["tool.started", "tool.completed"]]


@pytest.mark.parametrize("call_id", ["x" * 300, "naïve", "a\nb", "\udcff"], ids=ascii)
def test_a_left_out_id_is_found_by_its_original_value(history, log, call_id):
    history.execute(history.call(call_id=call_id))
    history.execute(history.call(call_id=call_id + "x"))
    told = explained(history.write(log), call_id)
    assert (told["kinds"], len(told["calls"])) == (["call"], 1)
    assert "(gap: " in maf_audit("explain", call_id, "--log", log).out


@pytest.mark.parametrize(
    ("end", "ran", "outcome", "headline"),
    [
        (None, None, "unknown", "outcome unknown"),
        ("tool.failed", "unknown", "unknown", "outcome unknown"),
        ("tool.failed", "yes", "failed", "ran and failed"),
        ("tool.failed", "no", "not_run", "released, but did not run"),
        ("tool.completed", "no", "not_run", "released, but did not run"),
    ],
)
def test_a_tool_ran_only_if_its_end_says_so(history, only_call, end, ran, outcome, headline):
    history.execute(history.call(), ran, end)
    call, out = only_call()
    assert call["outcome"] == outcome
    assert f"refund: {headline}\n" in out
    assert ("has no end on record" in out) == (end is None)


def test_a_denied_retry_does_not_hide_the_try_that_ran(history, only_call):
    facts = history.call()
    history.execute(facts, end="tool.failed")
    history.execute(replace(facts, attempt=2))
    history.add("tool.denied", facts, decision=DENY, attempt=3)
    call, out = only_call()
    assert (call["outcome"], call["decision"]["outcome"]) == ("ran", "allow")
    assert "2 tries, 2 known to have run" in out
    assert "try 3" in out


@pytest.mark.parametrize(
    ("decision", "would"),
    [(DENY, "denied it"), (ASK, "required approval"), (replace(ALLOW, transformed=True), "transformed it")],
)
def test_observe_mode_is_not_enforcement(history, only_call, decision, would):
    history.execute(history.call(decision=replace(decision, enforced=False)))
    assert f"tool.started    not enforced: rule {decision.rule} would have {would}" in only_call()[1]


def test_a_policy_error_is_not_put_down_to_the_rule(history, only_call):
    history.add("tool.denied", history.call(decision=Verdict("deny", True, False, "policy_error", "small")))
    assert "denied by a policy error under rule small" in only_call()[1]


def test_a_held_call_has_no_approver(history, only_call):
    request, held = history.ask(history.call("pay", "call_1")), history.ask(history.call(), "held")
    history.run()
    history.spend(request, history.answer(request, approver=ALICE))
    history.spend(held)
    call, out = only_call()
    assert (call["outcome"], call["approver"]) == ("ran", None)
    assert "no approval of its own" in out
    assert ALICE not in out and "approved" not in out


def test_a_plain_answer_has_no_approver(history, only_call):
    request = history.ask(history.call(), "always_require")
    history.spend(request, history.answer(request))
    call, out = only_call()
    assert call["approver"] is None
    assert "approved, with no approver on record" in out


@pytest.mark.parametrize(
    ("event", "outcome", "approver", "approval"),
    [
        ("approval.granted", "approved", ALICE, f"approved by {ALICE}"),
        ("approval.rejected", "rejected", None, f"rejected by {ALICE}"),
        ("approval.revoked", "revoked", None, "revoked by ops"),
        ("approval.refused", "pending", None, "no grant on record"),
        ("approval.deferred", "pending", None, "no grant on record"),
    ],
)
def test_only_a_grant_makes_an_approver(history, only_call, event, outcome, approver, approval):
    history.answer(history.ask(history.call(decision=ASK)), event, ALICE, actor="ops")
    call, _ = only_call()
    assert (call["outcome"], call["approver"], call["approval"]) == (outcome, approver, approval)


def test_a_grant_does_not_carry_over_to_the_request_that_replaces_it(history, only_call):
    first = history.ask(history.call(decision=ASK))
    history.answer(first, approver=ALICE)
    history.run()
    history.ask(first.data, "asked_again", replaces=first.id)
    call, _ = only_call()
    assert (call["outcome"], call["approver"], len(call["records"])) == ("pending", None, 3)


def test_a_request_past_its_time_has_expired(history, only_call):
    history.ask(history.call(decision=ASK), expires="2020-01-01T00:00:00.000000Z")
    assert only_call()[0]["outcome"] == "expired"


def test_an_answer_to_no_request_is_told_apart_from_the_call_whose_id_it_borrows(history, log):
    history.ask(history.call(decision=ASK))
    history.run()
    history.add("approval.refused", approval=Approval("call_0"), reason="unknown")
    told = explained(history.write(log), "call_0")
    assert [call["outcome"] for call in told["calls"]] == ["pending", "refused"]


def test_a_grant_that_is_named_and_absent_is_pointed_out(history, only_call):
    request = history.ask(history.call(decision=ASK))
    grant = history.answer(request, approver=ALICE)
    history.spend(request, grant)
    history.records.remove(grant)
    assert f"the record {grant.id}, which is not here" in only_call()[1]


def test_an_applications_record_is_shown_as_its_own_whatever_it_claims(log):
    with AuditLog(log) as audit:
        audit.log("ticket.closed", data={"tool": "refund", "ran": "yes"}, session_id="s1")
    told = explained(log, "s1")
    assert (told["calls"], told["others"][0]["data"]["tool"]) == ([], "refund")
    assert '{"tool":"refund","ran":"yes"}' in maf_audit("explain", "s1", "--log", log).out


@pytest.mark.parametrize(
    "command", [["explain", "s1"], ["explain", "s1", "--json"], ["list"], ["list", "--json"]]
)
@pytest.mark.parametrize("colour", ["", "1"])
def test_text_from_records_stays_text(history, log, monkeypatch, command, colour):
    monkeypatch.setenv("FORCE_COLOR", colour)
    text = "[red]x\x1b]0;t\x07\x9b\u202e\nforged"
    request = history.ask(history.call(text, decision=replace(ASK, rule=text, reason=text)))
    history.answer(request, approver=text)
    history.add(text)
    code, out, _ = maf_audit(*command, "--log", history.write(log))
    assert code == 0
    assert "[red]x" in out
    assert not any(raw in out for raw in ("\x1b]", "\x07", "\x9b", "\u202e", "\nforged"))


def test_an_edit_that_shows_is_reported_with_the_story(history, log):
    history.execute(history.call())
    history.write(log)
    database = apsw.Connection(str(log))
    body = encode(history.records[1]).replace(b'"small"', b'"other"')
    database.execute("UPDATE maf_audit_records SET body = ? WHERE idx = 1", (body,))
    database.close()
    code, out, err = maf_audit("explain", "call_0", "--log", log)
    assert (code, "rule other" in out) == (1, True)
    assert "record 1 was edited" in err


def test_nothing_found_and_too_much_found_are_told_apart(history, log, monkeypatch):
    history.write(log)
    assert maf_audit("explain", "nope", "--log", log)[:2] == (1, "")
    monkeypatch.setattr(story, "MAX_RECORDS", 1)
    code, _, err = maf_audit("explain", "s1", "--log", log)
    assert (code, "Over 1 records match" in err) == (2, True)


@pytest.mark.parametrize("command", [["explain", "s1"], ["list"], ["report"]])
def test_reading_never_creates_or_changes_a_log(history, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    log = tmp_path / "logs/audit.db"
    assert maf_audit(*command, "--log", log).code == 2
    assert not list(tmp_path.iterdir())
    history.write(log)
    before = {path: path.read_bytes() for path in log.parent.iterdir()}
    assert maf_audit(*command, "--log", log).code == 0
    assert {path: path.read_bytes() for path in log.parent.iterdir()} == before


def test_the_work_does_not_grow_with_the_log_even_if_every_call_has_one_call_id(tmp_path, monkeypatch):
    pace_ids(monkeypatch)

    def work(runs):
        history = History()
        for _ in range(runs):
            history.run()
            request = history.ask(history.call(decision=ASK))
            start = history.spend(request, history.answer(request, approver=ALICE))
        instructions = []
        with open_source(history.write(tmp_path / f"{runs}.db")) as source:
            source.store.database._connection.set_progress_handler(lambda: bool(instructions.append(1)), 1)
            assert len(story.tell(source, Query(any_id=(start.id,))).calls[0].steps) == 4
        return len(instructions)

    assert 0 < work(5 + 512) < 1.1 * work(5 + 256)  # as many records past the last indexed block


def test_it_says_who_asked_and_in_which_session(tmp_path):
    history = History()
    history.run("claims-7")
    start = history.execute(replace(history.call(), host=Host("host", user="anna")))
    log = history.write(tmp_path / "audit.db")
    assert "  asked by anna in session claims-7\n" in maf_audit("explain", start.id, "--log", log).out
    [call] = explained(log, start.id)["calls"]
    assert (call["user"], call["session_id"], call["ran_at"]) == ("anna", "claims-7", start.time)
