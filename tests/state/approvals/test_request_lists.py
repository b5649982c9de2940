"""Lists of requests, and votes that race, on both stores."""

import asyncio
from contextlib import ExitStack

import pytest

from maf_audit import ApprovalError, Decision, Governance
from maf_audit.evidence.stamps import now
from maf_audit.testing import call
from tests.support.bank import review_all
from tests.support.cli import maf_audit
from tests.support.stores import write_lock

ROLES = {1: None, 2: {"role": "manager"}, 3: {"role": "legal"}, 4: [{"role": "manager"}, {"role": "legal"}]}


@pytest.fixture
def streamed():
    return False


def by_amount(question):
    return Decision.require_approval("Review", approvers=ROLES.get(question.arguments["amount"]))


async def test_filters_and_pages(open_bank, any_store):
    bank = open_bank(by_amount, any_store, inbox=True)
    governance = bank.governance
    for amount, tenant in enumerate(["north"] * 4 + ["south", None], 1):
        bank.session = type(bank.session)(session_id=f"s{amount}")
        with governance.scope(tenant=tenant, user=f"Zoë-{amount % 2}"):
            await bank.ask(call("wire" if amount == 5 else "pay", amount=amount))

    async def listed(**filters):
        return [int(each.session_id[1:]) for each in await governance.requests(**filters)]

    assert await listed() == [1, 2, 3, 4, 5, 6]
    assert await listed(tenant="north", role="manager") == [1, 2, 4]
    assert await listed(tenant="north", role=["manager", "legal"], limit=3, newest_first=True) == [4, 3, 2]
    assert await listed(role=[]) == [1, 5, 6]
    assert [await listed(tenant=""), await listed(tool="wire"), await listed(session_id="s3")] == [
        [6],
        [5],
        [3],
    ]
    assert await listed(user="ZOË-0") == [2, 4, 6]
    first, second, *_ = every = await governance.requests()
    assert [each.is_for(["manager"]) for each in every] == [True, True, False, True, True, True]
    with governance.scope(tenant="south"):
        assert (await listed(), await governance.request(first.id)) == ([5], None)
    assert await governance.request(first.id, tenant="") is await governance.request("no such ID") is None
    assert await governance.request(first.id, tenant="north") == first

    await governance.reject(second.id, approver="mia", roles=["manager"])
    assert await listed(after=second.cursor, limit=2) == [3, 4]
    assert await listed(after=every[3].cursor, newest_first=True, state=None) == [3, 2, 1]
    assert [await listed(state=state) for state in ("closed", "rejected", "spent")] == [[2], [2], []]
    with write_lock(any_store) as database:
        index = repr(database.execute("SELECT * FROM maf_audit_requests"))
    assert "manager" in index and not any(word in index for word in ("north", "Zo", "zo", "mia", "'s3'"))


@pytest.mark.parametrize(
    "wrong",
    [
        {"state": "open"},
        {"role": [1]},
        {"role": "a\0"},
        {"tenant": 7},
        {"user": 7},
        {"after": "x"},
        {"limit": 0},
    ],
)
async def test_a_bad_filter_is_named(open_bank, wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        await open_bank(review_all).governance.requests(**wrong)


async def test_a_damaged_row_hides_no_other_and_a_pruned_one_leaves_the_index(open_bank, caplog):
    bank = open_bank(review_all)
    await bank.run([call("pay", amount=1), call("pay", amount=2)])
    first, second = await bank.governance.requests()
    change = "UPDATE maf_audit_approvals SET body = ? WHERE key = ?"
    with write_lock("audit.db") as database:
        database.execute(change, (b"{", first._row.key))
    assert await bank.governance.requests() == [second] and "damaged" in caplog.text
    with write_lock("audit.db") as database:
        database.execute(change, (first._row.encode(), first._row.key))

    for request in (first, second):
        await bank.governance.reject(request.id, approver="mia", reason="No")
    assert maf_audit("prune", "--before", now(), "--force", "--actor", "ops", "--log", "audit.db").code == 0
    assert await bank.governance.request(first.id) is None
    with write_lock("audit.db") as database:
        assert (
            database.execute("SELECT key FROM maf_audit_requests UNION SELECT key FROM maf_audit_sealed")
            == []
        )


@pytest.mark.parametrize("last", ["approve", "reject"])
async def test_votes_that_race_settle_a_request_once(open_bank, any_store, last):
    bank = open_bank(
        lambda _: Decision.require_approval("Three", approvers={"count": 3}), any_store, inbox=True
    )
    requests = (await bank.run([call("pay", amount=n) for n in range(4)])).user_input_requests
    names = ["mia", "MIA", "max", "moe", "mel"]
    with ExitStack() as stack:  # each has a connection and a writer of its own
        desks = [stack.enter_context(Governance(audit=any_store)) for _ in names]
        answering = [
            getattr(desk, last if name == "mel" else "approve")(request.id, approver=name)
            for request in requests
            for desk, name in zip(desks, names, strict=True)
        ]
        outcomes = await asyncio.gather(*answering, return_exceptions=True)

    assert all(each is None or isinstance(each, ApprovalError) for each in outcomes)
    settled = await bank.governance.requests(state="answered")
    assert len(settled) == len(bank.data("approval.granted", "approval.rejected")) == 4
    assert outcomes.count(None) == sum(len(each.votes) for each in settled)
    for request in settled:
        yes = [vote.approver.lower() for vote in request.votes if vote.approved]
        assert len(yes) == len(set(yes)) and (len(yes) == 3) == (request.state == "granted")
    await bank.run(message=await bank.governance.answers(bank.session))
    assert len(bank.effects) == len(bank.data("approval.granted")) >= (4 if last == "approve" else 0)
