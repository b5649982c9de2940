"""Signed votes: what counts on the page, and what an auditor finds in a log that its operator rewrote."""

import asyncio
import hashlib
import json
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from maf_audit import ApprovalError
from maf_audit.evidence.assertion import from_base64url
from maf_audit.evidence.stamps import new_id
from maf_audit.state import passkeys as enrolment
from maf_audit.testing import capture
from tests.inbox.office import SIGNED, Office, page_of, policy
from tests.support.authenticator import Authenticator
from tests.support.cli import maf_audit
from tests.support.logs import Log, verified


async def pay_signed(office):
    request = await office.ask(SIGNED)
    for who in ("mia", "omar"):
        visitor = office.visitor(who)
        assert (await visitor.sign(await visitor.enrol(), request)).status_code == 303
    await office.resume(request)
    assert office.paid == [SIGNED]
    return request


@pytest.fixture
async def log(isolated):
    """One payment that two people signed. keys.jsonl is the auditor's list, and `log.request` its ID."""
    with capture(policy, "audit.db", inbox=True) as evidence:
        request = await pay_signed(Office(evidence.governance))
    log = Log("audit.db", isolated)
    log.request = request
    log.save("keys.jsonl", "key", "approvers")
    return log


async def test_signed_votes_verify_in_the_log_an_export_a_sink_and_a_proof(any_store, isolated):
    with capture(policy, any_store, inbox=True) as evidence:
        request = await pay_signed(Office(evidence.governance))
    enrolled = (span.attributes for span in evidence.spans if span.name == "key.enrolled")
    assert [each["maf_audit.approval.approver"] for each in enrolled] == ["mia", "omar"]
    assert ["assertion" in each["data"] for each in evidence.records("approval.")] == [
        False,
        True,
        True,
        False,
    ]
    log = Log(any_store, isolated)
    keys = log.save("keys.jsonl", "key", "approvers")
    for form in (any_store, log.export(), log.ship(), log.save("proof.json", "prove", request)):
        own, listed = verified(form), verified(form, "--approvers", keys)
        assert (own.verdict != "failed", own.passkey_votes, listed.found, listed.passkey_votes) == (
            True,
            2,
            [],
            2,
        )
        assert ["--approvers" in "".join(each.caveats) for each in (own, listed)] == [True, False]
        assert "no passkey signed" not in "".join(listed.caveats)
    assert "2 votes with a valid signature" in log.run("verify").out
    assert "signed with a passkey" in log.run("explain", request).out


async def test_only_my_own_verified_signature_of_this_very_vote_counts(office):
    request, other = await office.ask(SIGNED), await office.ask(SIGNED)
    mia, omar = office.visitor("mia"), office.visitor("omar")
    assert "You have none for this site yet" in (await mia.get(page_of(request))).text
    key, omars, rivals = await mia.enrol(), await omar.enrol(), await office.visitor("rival").enrol()
    challenge = await mia.challenge(request)
    impostor = Authenticator()
    impostor.id = key.id
    wrong = [
        *("", "{", "[]", '{"id": [], "response": {}}'),
        key.get(challenge, verified=False),
        key.get(await mia.challenge(other)),
        key.get(await mia.challenge(request, "reject")),
        key.get(await omar.challenge(request)),
        *(each.get(challenge) for each in (omars, rivals, impostor)),
    ]
    key.site = "http://localhost:1"
    wrong.append(key.get(challenge))
    key.site = "http://localhost"
    assert {(await mia.answer(request, passkey=each)).status_code for each in wrong} == {409}
    assert (await mia.answer(request, "reject", reason="no", passkey=key.get(challenge))).status_code == 409
    assert (await office.governance.request(request)).votes == ()
    assert (await mia.sign(key, request, "reject")).status_code == 303
    assert "assertion" in office.evidence.records("approval.rejected")[0]["data"]


async def test_no_vote_counts_from_python_or_the_command_line(office):
    request = await office.ask(SIGNED)
    await office.visitor("mia").enrol()
    for answer in (office.governance.approve, office.governance.reject):
        with pytest.raises(ApprovalError) as raised:
            await answer(request, approver="mia", roles=["manager"])
        assert raised.value.reason == "passkey_required"
    for verdict in ("approve", "reject"):
        options = ("--approver", "mia", "--role", "manager", "--log", "audit.db")
        code, _, error = await asyncio.to_thread(maf_audit, "approvals", verdict, request, *options)
        assert code == 1 and "passkey signs" in error
    assert (await office.governance.request(request)).votes == ()


async def test_enrolment_takes_a_verified_new_key_for_this_site(office, monkeypatch):
    monkeypatch.setattr(enrolment, "MAX_KEYS", 2)
    mia = office.visitor("mia")
    await mia.enrol(verified=False)
    await mia.enrol(Authenticator("http://localhost:1"))
    for response in ("", Authenticator().create(b"another challenge")):
        assert (
            await mia.post("/passkeys", data={"csrf": await mia.token(), "passkey": response})
        ).status_code == 400
    assert office.events() == []
    await mia.enrol(await mia.enrol())
    assert office.events() == ["key.enrolled"]
    for _ in range(2):
        await mia.enrol()
    assert office.events() == ["key.enrolled"] * 2


async def test_the_challenge_is_as_the_docs_give_it(log):
    vote = next(each.data for each in log.records() if each.event == "approval.voted")
    origin = log.run("key").out.split("+")[0]
    text = f"maf-audit/vote/v1\n{origin}\n{vote.approval.request_record}\n"
    text += f"{vote.correlation.enforced_identity}\napprove\nmia\n"
    signed = json.loads(from_base64url(vote.assertion.client_data))["challenge"]
    assert from_base64url(signed) == hashlib.sha256(text.encode()).digest()


def changed(record, **facts):
    return replace(record, data=replace(record.data, **facts))


def with_amount_changed(record):
    correlation = record.data.correlation
    return changed(record, correlation=correlation and replace(correlation, enforced_identity="sha256:0"))


def on(event, change):
    return lambda records: [change(each) if each.event == event else each for each in records]


def on_votes(**fields):
    return on("approval.voted", lambda vote: changed(vote, assertion=replace(vote.data.assertion, **fields)))


def paid_twice(records):
    """The request's ID is free again once it is spent, so only the signatures give this away."""
    return records + [each for each in records if each.event.startswith(("approval.", "tool."))]


def unsigned_no(records):
    place = [each.event for each in records].index("approval.voted")
    return [*records[:place], replace(changed(records[place], assertion=None), event="approval.rejected")]


async def test_an_operator_who_holds_the_logs_key_cannot_forge_a_vote(log):
    records = log.records()
    for forge, finding in [
        (on("approval.voted", lambda vote: changed(vote, assertion=None)), "does not count under the terms"),
        (lambda records: list(map(with_amount_changed, records)), "lacks mia's valid signature"),
        (on("approval.voted", lambda vote: replace(vote, event="approval.rejected")), "lacks mia's valid"),
        (on_votes(signature="AAAA"), "lacks mia's valid signature"),
        (on_votes(authenticator_data="é"), "lacks mia's valid signature"),
        (on_votes(origin="other"), "signed for another log"),
        (on_votes(key_record=new_id()), "enrolment is not on record"),
        (on_votes(key_record=next(r.id for r in records if r.data.passkey)), "key of another person"),
        (paid_twice, "uses again what mia signed"),
        (unsigned_no, "lacks the passkey's signature"),
    ]:
        log.rewrite(forge(records))
        assert finding in log.verify().messages
    log.rewrite(records)
    assert log.verify().found == []


async def test_a_key_that_the_operator_enrolled_fails_against_the_auditors_list(log):
    with capture(policy, "audit.db", inbox=True) as evidence:
        forged = await pay_signed(Office(evidence.governance))  # with new keys, under the same names
    assert log.verify().found == []
    for form in ("audit.db", log.save("proof.json", "prove", forged)):
        result = verified(form, "--approvers", "keys.jsonl")
        assert [check for check, _ in result.found] == ["passkey"] * 2
        assert "your list does not have for mia" in result.messages
    assert log.run("report", "--approvers", "keys.jsonl").code == 1


async def test_a_grant_that_needed_no_passkey_is_pointed_out(log):
    with capture(policy, "audit.db", inbox=True) as evidence:
        office = Office(evidence.governance)
        await office.visitor("mia").answer(await office.ask(5))
    assert "cannot vouch for: 1." in "".join(log.verify("--approvers", "keys.jsonl").caveats)


async def test_the_list_is_read_as_people_save_it_or_the_line_is_named(log):
    mia, omar = Path("keys.jsonl").read_text().splitlines()
    for encoding in ("utf-8-sig", "utf-16"):
        Path("saved").write_bytes(f"# checked by phone\r\n{mia}\r\n\r\n  {omar}".encode(encoding))
        assert log.verify("--approvers", "saved").found == []
    swapped = json.dumps(json.loads(mia) | {"public_key": json.loads(omar)["public_key"]})
    for line, cause in [("mia", "is not as"), (swapped, "has a fingerprint that is not its key's")]:
        Path("saved").write_text(f"{omar}\n{line}")
        code, _, error = log.run("verify", "--approvers", "saved")
        assert code == 2 and f"line 2, {cause}" in error
    Path("saved").write_text("")
    assert log.verify("--approvers", "saved").verdict == "failed"


async def test_an_auditor_without_the_extra_gets_the_install_command(log, monkeypatch):
    proof = log.save("proof.json", "prove", log.request)
    monkeypatch.setitem(sys.modules, "webauthn", None)
    for form in ("audit.db", proof):
        code, out, error = maf_audit("verify", "--log", form)
        assert (code, out, 'pip install ".[inbox]"' in error) == (2, "", True)


async def test_pruning_keeps_enrolments(log):
    keys = Path("keys.jsonl").read_text()
    assert log.run("prune", "--before", "2100-01-01", "--actor", "ops", "--force").code == 0
    assert log.verify().pruned and log.run("key", "approvers").out == keys
