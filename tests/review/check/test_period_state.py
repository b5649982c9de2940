"""Each kind of state, written by real agents before a period, is checked within it."""

import json

import pytest
from agent_framework import tool
from msgspec.structs import replace

from maf_audit import Decision, Rules, combine
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.site import untraced
from maf_audit.evidence.stamps import new_id, now
from maf_audit.testing import call, capture
from maf_audit.tlog.merkle import leaf_hash
from maf_audit.tlog.note import b64
from tests.inbox.office import SIGNED, Office, policy
from tests.review.check.test_period import export, listed
from tests.support.cli import maf_audit
from tests.support.logs import Log, verified
from tests.support.records import calls, dated


@pytest.fixture
def streamed():
    return False


def events_in(file):
    return [line["event"] for line in map(json.loads, file.read_text().splitlines()) if "event" in line]


def pass_time(log):
    log.add([untraced("note", Facts(gaps={})) for _ in range(3)])
    return now()


async def test_what_was_remembered_and_the_tools_come_along(open_bank, isolated):
    rules = """
default: allow
remember: [{id: read, tools: read}]
rules: [{id: no-leak, tools: pay, when: seen.read, decision: deny}]
"""
    bank, log = open_bank(Rules(rules)), Log("audit.db", isolated)
    bank.tools.append(tool(lambda: "secret", name="read"))
    await bank.run(call("read"))
    await bank.run(call("pay", amount=1))
    since = pass_time(log)
    await bank.run(call("pay", amount=2))

    file = export(log, since)
    assert verified(file, *log.pin()).verdict == "verified"
    assert [each for each in events_in(file) if each.startswith("tool.")] == [
        *("tool.started", "tool.completed", "tool.denied")
    ]
    assert file.read_text().count('"offered"') == 1 and '"policy.loaded"' in file.read_text()

    replay = ["policy", "replay", "--json", "--log", file, *log.pin()]
    replayed = json.loads(maf_audit(*replay).out)
    assert (replayed["calls"], replayed["changed"], replayed["undecided"]) == (1, 0, 0)
    assert any("with none left out" in note for note in replayed["notes"])
    file.write_text(file.read_text().replace('"service":', '"service": '))
    assert maf_audit(*replay).code == 1


def without(file, *words):
    """With the lines that have one of `words` replaced by their hashes."""
    lines = file.read_bytes().splitlines()
    for place, line in enumerate(lines):
        if any(word.encode() in line for word in words):
            lines[place] = b'{"omitted":1,"hash":"%s"}' % b64(leaf_hash(line)).encode()
    (file.parent / "cut.jsonl").write_bytes(b"\n".join(lines))
    return file.parent / "cut.jsonl"


@pytest.mark.parametrize("pruned", [False, True])
async def test_an_earlier_record_that_the_period_names_cannot_be_hidden(open_bank, isolated, pruned):
    rules = """
default: allow
remember: [{id: read, tools: read}]
rules:
  - {id: no-leak, tools: pay, when: seen.read, decision: deny}
  - {id: ask, tools: wire, decision: require_approval}
"""
    bank, log = open_bank(Rules(rules)), Log("audit.db", isolated)
    bank.tools += [tool(lambda: "done", name=name) for name in ("read", "mail")]
    await bank.run(call("read"))
    request = await bank.ask(call("wire"), session=None)
    await bank.governance.halt(tools="mail", actor="ops", reason="why")
    if pruned:
        assert log.run("prune", "--before", now(), "--force", "--actor", "ops").code == 0
    since = pass_time(log)
    await bank.run([call("pay", amount=2), call("mail")])
    assert log.run("approvals", "revoke", request.id, "--actor", "ops").code == 0

    file, auditor = export(log, since), log.pin()
    assert verified(file, *auditor).verdict == "verified"
    hidden = {"halt": ["log.halted"], "policy": ["policy.loaded"]}
    if pruned:
        hidden["remembered call"] = ["log.pruned"]
    else:
        hidden |= {"remembered call": ["tool.started", "tool.completed"], "request": ["approval.requested"]}
    for kind, words in hidden.items():
        assert f"rests on the {kind} " in verified(without(file, *words), *auditor).messages


@pytest.mark.parametrize("members", [1, 2, 5])
async def test_a_policy_that_has_no_text_needs_none(open_bank, isolated, members):
    def code(call):
        return Decision.allow()

    code.version = "sha256:" + "0" * 64
    bank = open_bank(combine(code, *(Rules(f"default: allow # {each}") for each in range(1, members))))
    log = Log("audit.db", isolated)
    since = pass_time(log)
    await bank.run(call("pay", amount=1))
    assert verified(export(log, since), *log.pin()).verdict == "verified"


@pytest.mark.parametrize(
    ("earlier", "problem"), [(None, ""), ("withdrawn", "had withdrawn"), ("enrolled", "more than once")]
)
async def test_a_vote_is_held_against_what_became_of_its_passkey(isolated, earlier, problem):
    with capture(policy, "audit.db", inbox=True) as evidence:
        office, log = Office(evidence.governance), Log("audit.db", isolated)
        visitors = [office.visitor(who) for who in ("mia", "omar")]
        keys = [await visitor.enrol() for visitor in visitors]
        since = pass_time(log)
        request = await office.ask(SIGNED)
        for visitor, key in zip(visitors, keys, strict=True):
            await visitor.sign(key, request)
        await office.resume(request)
    records = log.records()
    place = next(index for index, record in enumerate(records) if record.data.passkey) + 1
    if earlier:
        log.rewrite(
            [
                *records[:place],
                replace(records[place - 1], id=new_id(), event=f"key.{earlier}"),
                *records[place:],
            ]
        )
    result = verified(export(log, since), *log.pin())
    assert problem in result.messages and (result.verdict == "verified") == (not earlier)
    assert result.passkey_votes == (1 if earlier else 2)


@pytest.mark.parametrize(
    ("days", "event", "reason"), [(300, "run.observed", None), (100, "log.dropped", "tool.denied")]
)
def test_a_loss_that_was_recorded_outside_the_run_keeps_the_list_unproven(sqlite_log, days, event, reason):
    for each in (300, 200, 100):
        losses = [untraced(event, Facts(reason=reason, gaps={})) for _ in range(3) if each == days]
        sqlite_log.add(dated(each, [*calls(2), *losses, *calls(2)]))
    file = export(sqlite_log, 250, 150)
    assert (listed(file, *sqlite_log.pin())[1], events_in(file).count(event)) == ("UNPROVEN", 1)
