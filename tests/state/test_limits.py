"""Limits on a real agent."""

import asyncio
from decimal import Decimal
from unittest import mock

import pytest
from agent_framework import AgentSession, tool
from pydantic import SecretStr

from maf_audit import AuditError, Decision, MafAuditError, Rules, combine
from maf_audit.log import committer
from maf_audit.log.change import AddAmount
from maf_audit.log.journal import Journal
from maf_audit.log.schema import Table
from maf_audit.log.store import read_store
from maf_audit.review.verify import verify_log
from maf_audit.testing import call
from tests.support.bank import halve, review_all
from tests.support.cli import maf_audit
from tests.support.stores import bodies


@pytest.fixture
def streamed():
    """They act below the point where streamed and plain runs differ."""
    return False


def takes(change):
    return any(isinstance(effect, AddAmount) for effect in change.effects)


def capped(most=100, more="", summed="arguments.amount"):
    terms = f"id: cap, tools: '*', sum: '{summed}', window: 24h, max: {most}, {more}"
    return Rules(f"default: allow\nlimits: [{{{terms}}}]")


def pay(*amounts):
    return [call("pay", amount=amount) for amount in amounts]


def paid(bank):
    return [amount for _, amount in bank.effects]


async def test_a_total_holds_across_runs_and_workers_and_the_model_hears_which(open_bank, any_store):
    one, other = open_bank(capped(), any_store), open_bank(capped(), any_store)
    await one.run(*pay(60))
    await other.run(*pay(41, 40, 1))
    assert paid(other) == [40]
    assert other.told[0].endswith("Over the limit cap: at most 100 in 24h")
    denied = other.data("tool.denied")[0]
    assert (denied["decision"]["source"], denied["decision"]["rule"]) == ("policy_limit", "cap")
    assert [(each["amount"], each["over"]) for each in denied["limits"]] == [("41", True)]
    told = maf_audit("explain", "session-1", "--log", any_store).out
    assert "denied by limit cap" in told
    assert "took 40 of the limit cap" in told


@pytest.mark.parametrize(("most", "fit"), [(64, 64), (10, 10)])
async def test_concurrent_calls_on_one_key_fill_it_exactly_and_none_is_tried_twice(
    open_bank, any_store, most, fit
):
    bank = open_bank(capped(most), any_store)
    with mock.patch.object(Journal, "write", autospec=True, side_effect=Journal.write) as write:
        await bank.run(pay(*[1] * 64))
    assert len(bank.effects) == fit
    assert sum(takes(each.args[1]) for each in write.call_args_list) == 64


async def test_the_example_policy_stops_a_model_that_repeats_a_refund(open_bank, pytestconfig):
    bank = open_bank(Rules.load(pytestconfig.rootpath / "examples/policy.yaml"))

    def refund(amount: int) -> None:
        bank.effects.append(amount)

    bank.tools.append(refund)
    await bank.run(*(call("refund", amount=40) for _ in range(33)))
    assert bank.effects == [40]


async def test_a_call_takes_from_all_its_limits_or_from_none(open_bank):
    two_calls = Rules("default: allow\nlimits: [{id: calls, tools: pay, window: day, max: 2}]")
    bank = open_bank(combine(capped(), two_calls, lambda _: Decision.allow()))
    await bank.run(*pay(101, 101, 1, 2, 3))
    assert paid(bank) == [1, 2]
    assert bank.told[-1].endswith("Over the limit calls: at most 2 calls a day")


async def test_each_key_has_a_total_and_is_stored_as_a_digest(open_bank):
    bank = open_bank(capped(more="per: [facts.account]"))
    for account in ("DE-4711", "DE-0815", "DE-4711", None):
        with bank.governance.scope(facts={"account": account} if account else {}):
            await bank.run(*pay(100))
    assert paid(bank) == [100, 100]
    assert "Limit cap cannot be checked: its key has no value" in bank.told[-1]
    bank.governance.close()
    with read_store("audit.db") as store:
        stored = [bodies("audit.db"), store.database.execute("SELECT * FROM maf_audit_shares")]
    assert "DE-" not in str(stored)


async def test_sums_are_exact(open_bank, any_store):
    bank = open_bank(capped("1000000000000000000000000000.3"), any_store)

    @tool
    def exactly(amount: Decimal) -> None:
        bank.effects.append(("exactly", str(amount)))

    @tool
    def roughly(amount: float) -> None:
        bank.effects.append(("roughly", amount))

    bank.tools += exactly, roughly
    tenths = (call("roughly", amount=0.1) for _ in range(3))
    await bank.run(call("exactly", amount="1e27"), *tenths, call("exactly", amount="1e-30"))
    assert paid(bank) == ["1E+27", 0.1, 0.1, 0.1]


async def test_a_bad_amount_denies_and_frees_nothing(open_bank):
    bank = open_bank(capped())
    await bank.run(*pay(100, -50), call("pay"), *pay(1))
    assert paid(bank) == [100]
    assert [text.split(": ")[-1] for text in bank.told[1:3]] == [
        "the amount is negative",
        "the amount is missing",
    ]


@pytest.mark.parametrize("summed", ["arguments.pin", "int(arguments.pin) + 1"])
async def test_a_secret_is_no_amount_since_the_record_would_have_it(open_bank, summed):
    def unlock(pin: SecretStr) -> None:
        bank.effects.append(pin)

    bank = open_bank(capped(10_000, summed=summed))
    bank.tools.append(unlock)
    await bank.run(call("unlock", pin="4711"))
    assert (bank.effects, bank.one("tool.denied").get("limits", [])) == ([], [])
    assert bank.told[0].endswith("the amount reads a secret, which is never recorded")


async def test_what_would_run_is_what_counts(open_bank):
    bank = open_bank(combine(capped(), halve))
    await bank.run(*pay(200, 2))
    assert paid(bank) == [100]


async def test_a_call_that_did_not_run_gives_its_share_back_and_one_that_failed_does_not(
    open_bank, any_store
):
    bank = open_bank(capped(), any_store)

    @tool
    def broken(amount: int, order: int) -> None:
        raise ConnectionError

    bank.tools.append(broken)
    invalid, failing = call("broken", amount=50, order="x"), call("broken", amount=20, order=1)
    await bank.run([invalid, failing, *pay(30)], *pay(51, 50))
    assert sorted(each["ran"] for each in bank.data("tool.failed")) == ["no", "yes"]
    assert paid(bank) == [30, 50]


async def test_a_cancelled_call_keeps_its_share(open_bank):
    bank, entered = open_bank(capped()), asyncio.Event()

    @tool
    async def slow(amount: int) -> None:
        entered.set()
        await asyncio.Event().wait()

    bank.tools.append(slow)
    running = asyncio.create_task(bank.run(call("slow", amount=100)))
    await entered.wait()
    running.cancel()
    await asyncio.wait([running])
    await bank.run(*pay(1))
    assert (bank.one("tool.failed")["ran"], bank.effects) == ("unknown", [])


@pytest.mark.parametrize("landed", [True, False])
async def test_a_start_whose_commit_was_in_doubt_leaves_the_total_as_it_was(open_bank, any_store, landed):
    bank, write = open_bank(capped(), any_store), Journal.write

    async def unanswered(journal, change):
        if landed or not takes(change):
            result = await write(journal, change)
        if takes(change):
            raise AuditError("No answer")
        return result

    await bank.run(*pay(30))
    with mock.patch.object(Journal, "write", unanswered), pytest.raises(AuditError):
        await bank.run(*pay(70))
    await bank.run(*pay(71, 70))
    assert paid(bank) == [30, 70]


async def test_approved_payments_that_resume_together_stop_at_the_cap_and_then_nobody_is_asked(open_bank):
    bank = open_bank(combine(capped(20_000), review_all))
    sessions = [AgentSession() for _ in range(4)]
    answers = [await bank.approve(await bank.ask(*pay(9000), session=each)) for each in sessions]
    await asyncio.gather(*(bank.send(a, session=each) for a, each in zip(answers, sessions, strict=True)))
    assert paid(bank) == [9000, 9000]
    assert (await bank.run(*pay(9000))).user_input_requests == []
    assert (len(bank.data("approval.requested")), len(bank.data("tool.denied"))) == (4, 3)


@pytest.mark.parametrize("name", ["pay", "wire"])
@pytest.mark.parametrize(("asker", "per"), [("anna", "user"), (None, "user"), ("anna", "session_id")])
async def test_a_call_counts_for_whoever_asked_and_not_for_whoever_resumes_it(open_bank, name, asker, per):
    bank = open_bank(combine(capped(more=f"per: identity.{per}"), review_all))
    waiting = []
    for manager in ("mia", "noah"):
        bank.session = AgentSession(session_id="claim")
        with bank.governance.scope(user=asker):
            answer = await bank.approve(await bank.ask(call(name, amount=60)))
        copy = AgentSession.from_dict(bank.session.to_dict() | {"session_id": manager})
        waiting.append((manager, answer, copy))
    for manager, answer, copy in waiting:
        with bank.governance.scope(user=manager):
            await bank.send(answer, session=copy)
    assert paid(bank) == [60]
    assert bank.one("tool.denied")["decision"]["rule"] == "cap"


async def test_a_task_that_outlives_its_run_cannot_spend_the_total_of_that_runs_user(open_bank):
    async def later():
        await go.wait()
        await bank.tools[0].invoke(amount=5)

    async def start() -> None:
        tasks.append(asyncio.create_task(later()))

    go, tasks = asyncio.Event(), []
    bank = open_bank(Rules(capped(more="per: identity.user").text.replace("'*'", "pay")))
    bank.tools.append(tool(start))
    with bank.governance.scope(user="anna"):
        await bank.run(call("start"))
    go.set()
    with pytest.raises(MafAuditError, match="Limit cap cannot be checked"):
        await tasks[0]


async def test_an_approval_lets_one_call_pass_and_it_still_counts(open_bank):
    bank = open_bank(capped(more="decision: require_approval, approvers: {role: cfo}"))
    request = await bank.ask(*pay(90, 20))
    asked = bank.one("approval.requested")
    assert (asked["decision"]["rule"], asked["approval"]["approvers"][0]["role"]) == ("cap", "cfo")
    await bank.send(await bank.governance.approve(request, approver="mia", roles=["cfo"]))
    await bank.ask(*pay(1))
    assert paid(bank) == [90, 20]


async def test_an_approval_that_did_not_name_the_limit_does_not_pass_it(open_bank):
    bank = open_bank(combine(capped(more="decision: require_approval"), review_all))
    other = AgentSession()
    first, second = await bank.ask(*pay(60)), await bank.ask(*pay(70), session=other)
    await bank.send(await bank.approve(first))
    [again] = (await bank.send(await bank.approve(second), session=other)).user_input_requests
    assert paid(bank) == [60]
    reason = (await bank.governance.request(again.id)).reason
    assert reason == "Over the limit cap: at most 100 in 24h. A person reviews it"
    await bank.send(await bank.approve(again), session=other)
    assert paid(bank) == [60, 70]


async def test_a_call_that_the_log_turns_away_keeps_its_sealed_values(open_bank):
    bank = open_bank(Rules(capped().text + "\nrecord: [{tools: pay, sealed: amount}]"))
    await bank.run(*pay(101))
    commitment = bank.one("tool.denied")["sealed"].popitem()[1]
    with read_store("audit.db") as store:
        assert store.row(Table.SEALED, commitment)


async def test_a_halted_call_takes_nothing(open_bank):
    bank = open_bank(capped())
    halt_id = await open_bank().governance.halt(actor="ops", reason="incident")
    await bank.run(*pay(100))
    await bank.governance.lift(halt_id, actor="ops")
    await bank.run(*pay(100))
    assert (paid(bank), len(bank.data("tool.denied"))) == ([100], 1)


@pytest.mark.parametrize("decision", ["deny", "require_approval"])
async def test_in_observe_mode_a_limit_is_recorded_and_not_enforced(open_bank, decision):
    bank = open_bank(capped(more=f"decision: {decision}"), mode="observe")
    await bank.run(*pay(100, 1, -1))
    assert paid(bank) == [100, 1, -1]
    verdicts = [
        (each["decision"]["outcome"], each["decision"]["enforced"]) for each in bank.data("tool.started")
    ]
    assert verdicts == [("allow", False), (decision, False), ("deny", False)]


@pytest.mark.parametrize(
    ("edited", "kept"),
    [
        (capped(150, "decision: deny, reason: Enough"), True),
        (capped(summed='arguments[ "amount" ]'), True),
        (Rules(capped().text.replace("24h", "month").replace("'*'", "[pay, wire]")), True),
        (capped(summed="arguments.amount / 2"), False),
        (capped(more="per: tool"), False),
        (Rules(capped().text.replace("id: cap", "id: cap-2")), False),
    ],
)
async def test_an_edit_keeps_the_total_while_id_and_meaning_stay(open_bank, edited, kept):
    bank = open_bank(capped())
    await bank.run(*pay(100))
    bank.governance.use(edited)
    await bank.run(*pay(60))
    assert paid(bank) == ([100] if kept else [100, 60])


async def test_a_tool_with_no_limit_keeps_its_one_statement(open_bank):
    bank = open_bank(Rules(capped().text.replace("'*'", "wire")))
    await bank.run(*pay(1))
    with mock.patch.object(committer, "transaction", wraps=committer.transaction) as long_way:
        await bank.run(*pay(1000))
    assert (paid(bank), long_way.call_count) == ([1, 1000], 0)


async def test_pruning_frees_nothing_and_verify_says_what_it_cannot_check(open_bank, any_store):
    bank = open_bank(capped(), any_store)
    await bank.run(*pay(100))
    assert not [text for text in verify_log(any_store).caveats if "Limits" in text]
    assert (
        maf_audit("prune", "--before", "2999-01-01", "--force", "--actor", "ops", "--log", any_store).code
        == 0
    )
    await bank.run(*pay(1))
    assert paid(bank) == [100]
    assert "Limits were added up without the pruned records" in maf_audit("verify", "--log", any_store).out
