"""One person is one person, under any name, and their passkeys are theirs until they are withdrawn."""

import asyncio
import json
import re

import cbor2
import pytest
from msgspec.structs import replace

from maf_audit import ApprovalError
from maf_audit.evidence.assertion import base64url, from_base64url, key_fingerprint
from maf_audit.evidence.stamps import new_id
from maf_audit.inbox.sign_in import Links
from maf_audit.state.approvals.votes import Voter
from maf_audit.testing import capture
from tests.inbox.office import PEOPLE, SIGNED, TWO, Office, page_of, policy, text_of
from tests.inbox.test_passkeys import changed, on, pay_signed
from tests.support.authenticator import Authenticator
from tests.support.logs import Log, verified


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        (Voter("Lena", (), "2", "a"), True),
        (Voter("lena.k", (), "1", "a"), True),
        (Voter("lena.k", (), "1"), True),
        (Voter("lena.k", (), "1", "b"), False),
        (Voter("lena.k", (), "2", "a"), False),
        (Voter("lena.k"), False),
        (Voter("1"), True),
        (Voter("1", (), "3", "b"), False),
    ],
)
def test_a_name_or_an_account_within_its_issuer_makes_one_person(other, is_same):
    lena = Voter("lena", (), "1", "a")
    assert lena.is_same_person(other) == other.is_same_person(lena) == is_same


async def test_a_renamed_account_votes_once_and_never_on_its_own_request(office):
    request, own = await office.ask(TWO), await office.ask(5, user="oid-1")
    await office.visitor("lena").answer(request)
    for who in ("renamed", "namesake"):
        await office.visitor(who).answer(request, reason="again")
    for request_id, reason in [(request, "already_voted"), (own, "own_request")]:
        with pytest.raises(ApprovalError) as raised:
            await office.governance.approve(request_id, approver="x", roles=["manager"], account="oid-1")
        assert raised.value.reason == reason
    assert "You made this request" in text_of(await office.visitor("renamed").get(page_of(own)))
    [vote] = (await office.governance.request(request)).votes
    assert (vote.approver, vote.account) == ("lena", "oid-1")


async def test_verify_counts_people_the_same_way(isolated):
    with capture(policy, "audit.db", inbox=True) as evidence:
        office = Office(evidence.governance)
        request = await office.ask(TWO)
        for who in ("lena", "omar"):
            await office.visitor(who).answer(request)
    log = Log("audit.db", isolated)
    records = log.records()
    assert "account oid-1" in log.run("explain", request).out
    for account in ("oid-1", "anna"):

        def with_account(vote, account=account):
            return changed(
                vote, approval=replace(vote.data.approval, account=vote.data.approval.account or account)
            )

        log.rewrite(on("approval.voted", with_account)(records))
        assert "does not count under the terms" in log.verify().messages


async def test_a_passkey_follows_its_account_and_is_named_where_it_signed(office, isolated):
    request = await office.ask(SIGNED)
    key = await office.visitor("lena").enrol(name=" Work  <laptop> ")
    assert "You have none for this site" in text_of(await office.visitor("namesake").get(page_of(request)))
    assert (await office.visitor("renamed").sign(key, request)).status_code == 303

    log = Log("audit.db", isolated)
    named = f'"Work <laptop>" ({json.loads(log.run("key", "approvers").out)["fingerprint"]})'
    assert named in text_of(await office.visitor("omar").get(page_of(request)))
    assert named in log.run("explain", request).out
    assert log.run("report", "-o", "report.html").code == 0
    assert "Work &lt;laptop&gt;" in (isolated / "report.html").read_text()
    assert "the same account enrolled as lena" in "".join(log.verify().caveats)


async def withdraw(visitor, record_id):
    return await visitor.post("/passkeys/withdraw", data={"csrf": await visitor.token(), "key": record_id})


async def test_its_owner_withdraws_a_passkey(office):
    first, second, mia = await office.ask(SIGNED), await office.ask(SIGNED), office.visitor("mia")
    key = await mia.enrol()
    await mia.sign(key, first)
    signature = key.get(await mia.challenge(second))
    record_id = re.search(r'name="key" value="([^"]*)"', (await mia.get("/passkeys")).text)[1]
    visitors = (office.visitor("omar"), office.visitor("rival"), mia, mia)
    assert [(await withdraw(each, record_id)).status_code for each in visitors] == [404, 404, 303, 303]

    assert "has been withdrawn" in text_of(await mia.answer(second, passkey=signature))
    await mia.enrol(key)
    assert [each for each in office.events() if each.startswith("key.")] == ["key.enrolled", "key.withdrawn"]
    omar = office.visitor("omar")
    await omar.sign(await omar.enrol(), first)
    await office.resume(first)
    assert office.paid == [SIGNED]  # what it had signed stands


async def test_an_operator_withdraws_one_and_verify_fails_only_its_later_votes(any_store, isolated):
    with capture(policy, any_store, inbox=True) as evidence:
        await pay_signed(Office(evidence.governance))
    log = Log(any_store, isolated)
    fingerprint = key_fingerprint(next(each.data.passkey for each in log.records() if each.data.passkey))
    assert log.run("key", "withdraw", "0000", "--actor", "ops").code == 1
    assert "of mia is withdrawn" in log.run("key", "withdraw", *fingerprint.split(), "--actor", "ops").out
    assert "withdrawn already" in log.run("key", "withdraw", fingerprint.upper(), "--actor", "ops").out
    assert (log.verify().found, log.verify().passkey_votes) == ([], 2)

    *earlier, withdrawal = records = log.records()
    place = [each.event for each in earlier].index("approval.voted")
    log.rewrite([*earlier[:place], withdrawal, *earlier[place:]])
    assert "had withdrawn" in log.verify().messages
    log.rewrite(records)
    assert log.run("prune", "--before", "2100-01-01", "--actor", "ops", "--force").code == 0
    assert log.verify().found == []


async def test_one_credential_is_enrolled_for_one_person(any_store, isolated):
    with capture(policy, any_store) as one, capture(policy, any_store) as other:
        key = Authenticator()
        visitors = Office(one.governance).visitor("mia"), Office(other.governance).visitor("omar")
        await asyncio.gather(*(visitor.enrol(key) for visitor in visitors))
        key.id = b"the same key under another ID"
        await Office(one.governance).visitor("anna").enrol(key)
    log = Log(any_store, isolated)
    assert len(log.run("key", "approvers").out.splitlines()) == 1 and log.verify().found == []


async def test_verify_fails_the_votes_of_a_credential_that_two_people_have(isolated):
    with capture(policy, "audit.db", inbox=True) as evidence:
        await pay_signed(Office(evidence.governance))
    log = Log("audit.db", isolated)
    records = log.records()
    enrolment = next(each for each in records if each.data.passkey)
    cose = cbor2.loads(from_base64url(enrolment.data.passkey.public_key))
    respelt = base64url(cbor2.dumps(dict(reversed(cose.items()))))
    twin = replace(enrolment.data.passkey, approver="eve", id="other", public_key=respelt)
    log.rewrite([replace(changed(enrolment, passkey=twin), id=new_id()), *records])
    assert "enrolled more than once" in verified(log.export()).messages


@pytest.mark.parametrize("framed", [{"crossOrigin": True}, {"topOrigin": "https://other.invalid"}])
async def test_a_passkey_that_was_used_in_a_frame_is_refused(office, framed):
    request, mia, key = await office.ask(SIGNED), office.visitor("mia"), Authenticator()
    key.client_says = framed
    await mia.enrol(key)
    assert "key.enrolled" not in office.events()
    key.client_says = {"crossOrigin": False}
    await mia.enrol(key)
    key.client_says = framed
    assert (await mia.sign(key, request)).status_code == 409


async def test_a_saved_cookie_is_dead_on_every_worker_after_a_sign_out(any_store):
    links = Links(PEOPLE["mia"])
    link = f"/sign-in?token={next(iter(links.tokens))}"
    with capture(policy, any_store, inbox=True) as one, capture(policy, any_store) as other:
        office = Office(one.governance)
        request, app = await office.ask(5), office.mounted(links)
        mia, phone = office.visitor(app=app), office.visitor(app=app)
        copy = office.visitor(app=Office(other.governance).mounted(links))
        await mia.get(link)
        copy.cookies = mia.cookies
        for visitor in (mia, phone):  # a second tab, and another device
            await visitor.get(link)
        form = {"csrf": await copy.token(), "verdict": "approve"}
        await mia.post("/sign-out", data=form)
        assert (await copy.post(page_of(request), data=form)).status_code == 401
        await copy.get(link)
        assert [(await each.get("/")).status_code for each in (mia, phone, copy)] == [401, 200, 200]
        assert (await office.governance.request(request)).votes == ()
