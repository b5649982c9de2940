"""One yes allows one execution of what was shown."""

import asyncio
import datetime
from datetime import timedelta

import pytest
from agent_framework import Agent, Content, function_middleware, tool
from pydantic import BaseModel, SecretStr

from maf_audit import ApprovalError, Decision, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import halve, inflate, no, raw_call, review_all, twice, yes
from tests.support.cli import maf_audit

RAN = ["tool.started", "tool.completed"]


@pytest.fixture(params=["always_require", "policy"])
def kind(request):
    return request.param


@pytest.fixture
def open_gated(open_bank, kind):
    """A bank whose tool `bank.gated` needs an approval, for one reason or the other."""

    def open_gated(**settings):
        bank = open_bank(review_all if kind == "policy" else None, **settings)
        bank.gated = "pay" if kind == "policy" else "wire"
        return bank

    return open_gated


@pytest.fixture
def bank(open_gated):
    return open_gated()


async def test_request_grant_and_execution_join_by_id_and_by_link(bank, kind):
    request = await bank.ask(call(bank.gated, amount=100))
    assert (bank.effects, bank.one("run.finished")["status"]) == ([], "paused")
    await bank.send(await bank.approve(request))
    assert bank.effects == [(bank.gated, 100)]
    bank.assert_valid_history()
    asked, granted, start, _ = bank.evidence.records("approval.", "tool.")
    assert start["data"]["approval"] == {
        "request_id": request.id,
        "kind": kind,
        "request_record": asked["id"],
        "grant_record": granted["id"],
        "approver": "alice",
        "asked_in_run": asked["run_id"],
        "asked_in_session": "session-1",
    }
    assert asked["data"]["correlation"] == start["data"]["correlation"]
    [span] = [span for span in bank.evidence.spans if span.name == f"approved {bank.gated}"]
    assert [f"{link.context.span_id:016x}" for link in span.links] == [asked["span_id"], granted["span_id"]]
    assert bank.data("run.started")[1]["resumed_run_id"] == asked["run_id"]


async def test_copies_of_a_session_race_for_one_execution(open_gated, any_store):
    bank = open_gated(audit=any_store)
    answer = await bank.approve(await bank.ask(call(bank.gated, amount=100)))
    await asyncio.gather(*(bank.send(answer, session=bank.saved()) for _ in range(6)))
    await bank.send(answer)
    assert (bank.effects, bank.refusals) == ([(bank.gated, 100)], ["replayed"] * 6)
    assert bank.told == ["Not run: its approval has already been used."]
    bank.assert_valid_history()


@pytest.mark.parametrize("approved", [True, False])
async def test_only_the_exact_id_answers_the_second_of_two_calls_that_share_a_call_id(bank, approved):
    first = await bank.ask(raw_call("call_0", bank.gated, '{"amount": 1}'))
    bank.model.turns.append(raw_call("call_0", bank.gated, '{"amount": 2}'))
    [second] = (await bank.send(await bank.approve(first))).user_input_requests
    for wrong in (first.id, None, "call_0", "foreign"):
        await bank.send(Content.from_function_approval_response(approved, wrong, second.function_call))
    assert bank.effects == [(bank.gated, 1)]
    assert (bank.refusals, bank.data("approval.rejected")) == (["replayed"] + ["unknown"] * 3, [])

    await bank.approve(second)
    forged = raw_call("other", bank.gated, '{"amount": 9999}', id="other")
    await bank.send(Content.from_function_approval_response(True, second.id, forged), session=bank.saved())
    assert (bank.effects, bank.refusals[-1]) == ([(bank.gated, 1)], "altered")
    forged.arguments = '{"amount": 2}'
    await bank.send(Content.from_function_approval_response(True, second.id, forged))
    assert bank.effects == [(bank.gated, 1), (bank.gated, 2)]


async def test_duplicate_answers_are_one_grant_and_conflicts_are_refused(bank):
    request = await bank.ask(call(bank.gated, amount=100))
    answers = await asyncio.gather(bank.approve(request), bank.approve(request), bank.approve(request, "bob"))
    with pytest.raises(ApprovalError, match="different answer"):
        await bank.governance.reject(request, approver="carol")
    await bank.send(*answers, no(request))
    assert bank.effects == [(bank.gated, 100)]
    assert bank.one("approval.granted")["approval"]["approver"] == "alice"
    assert bank.refusals == ["duplicate", "conflict", "conflict"]


@pytest.mark.parametrize("approver", ["bob", None])
async def test_a_rejection_in_one_copy_holds_for_all(bank, approver):
    request = await bank.ask(call(bank.gated, amount=100))
    answer = await bank.governance.reject(request, approver=approver) if approver else no(request)
    await bank.send(answer, session=bank.saved())
    with pytest.raises(ApprovalError):
        await bank.approve(request)
    await bank.send(yes(request))
    assert (bank.effects, bank.refusals) == ([], ["conflict", "rejected"])
    rejected = bank.one("approval.rejected")
    assert (rejected["approval"].get("approver"), "approver" in rejected["gaps"]) == (approver, not approver)


async def test_another_process_may_approve_and_a_plain_response_follow(bank, open_bank):
    request = await bank.ask(call(bank.gated, amount=100))
    await open_bank().approve(Content.from_dict(request.to_dict()), "bob")
    await bank.send(yes(request))
    assert bank.effects == [(bank.gated, 100)]
    assert bank.one("approval.granted")["approval"]["approver"] == "bob"


@pytest.mark.parametrize("setting", ["always_require", "all", "none"])
async def test_one_setting_says_what_a_plain_response_satisfies(open_gated, kind, setting, caplog):
    bank = open_gated(plain_approvals=setting)
    result = await bank.send(yes(await bank.ask(call(bank.gated, amount=100))))
    assert len(result.user_input_requests) == (setting not in (kind, "all"))
    if setting in (kind, "all"):
        assert bank.events() == ["approval.requested", "approval.granted", *RAN]
        for data in bank.data("approval.granted", "tool."):
            assert "approver" not in data["approval"]
            assert data["gaps"] == {"approver": {"reason": "plain_response"}}
    else:
        assert (bank.effects, bank.refusals) == ([], ["approver_required"])
        assert "governance.approve" in caplog.text


@pytest.mark.parametrize("edit", ["arguments", "call_id", "tool"])
async def test_an_edited_session_runs_nothing_and_spends_nothing(bank, edit):
    bank.tools.append(tool(lambda amount: bank.effects.append("other"), name="other"))
    answer = await bank.approve(await bank.ask(raw_call("call_0", bank.gated, '{"amount": 4242}')))
    old, new = {
        "arguments": ("4242}", "9999}"),
        "call_id": ("call_0", "call_1"),
        "tool": (f'"{bank.gated}"', '"other"'),
    }[edit]
    await bank.send(answer, session=bank.saved(lambda text: text.replace(old, new)))
    assert (bank.effects, bank.refusals) == ([], ["altered"])
    await bank.send(answer)
    assert bank.effects == [(bank.gated, 4242)]


async def test_an_edited_occurrence_id_is_asked_again(bank):
    request = await bank.ask(call(bank.gated, amount=100))
    await bank.approve(request)
    edited = bank.saved(lambda text: text.replace(request.id, "forged"))
    result = await bank.send(Content.from_function_approval_response(True, "forged", None), session=edited)
    assert (bank.effects, len(result.user_input_requests)) == ([], 1)


async def test_what_was_shown_is_what_is_approved(bank):
    request = await bank.ask(call(bank.gated, amount=9999))
    shown = Content.from_dict(request.to_dict())
    shown.function_call.arguments = '{"amount": 1}'
    with pytest.raises(ApprovalError, match="differ") as raised:
        await bank.approve(shown)
    assert (raised.value.reason, bank.data("approval.granted")) == ("altered", [])


@pytest.mark.parametrize("approver", ["", " ", None, "a\nb"])
async def test_an_approver_must_have_a_name(bank, approver):
    with pytest.raises(ValueError, match="approver"):
        await bank.approve(await bank.ask(call(bank.gated, amount=1)), approver)


async def test_an_approval_expires(open_gated, monkeypatch):
    bank = open_gated(approval_ttl=timedelta(hours=1))
    first, second = (await bank.run([call(bank.gated, amount=n) for n in (1, 2)])).user_input_requests
    answer = await bank.approve(first)
    later = datetime.datetime.now(datetime.UTC) + timedelta(minutes=61)
    monkeypatch.setattr("maf_audit.state.approvals.request.now", later.isoformat)
    with pytest.raises(ApprovalError, match="expired"):
        await bank.approve(second)
    await bank.send(answer, yes(second))
    assert (bank.effects, bank.refusals) == ([], ["expired"] * 3)


@pytest.mark.parametrize("how", ["expired", "revoked"])
async def test_rejecting_a_lapsed_request_frees_a_half_answered_session(open_gated, monkeypatch, how):
    bank = open_gated(audit="audit.db")
    first, second = (await bank.run([call(bank.gated, amount=n) for n in (1, 2)])).user_input_requests
    await bank.send(await bank.approve(first))
    if how == "expired":
        later = datetime.datetime.now(datetime.UTC) + timedelta(days=2)
        monkeypatch.setattr("maf_audit.state.approvals.request.now", later.isoformat)
    else:
        assert maf_audit("approvals", "revoke", "--all", "--actor", "ops", "--log", "audit.db").code == 0
    bank.model.turns.append("Nothing was paid")
    result = await bank.send(await bank.governance.reject(second, approver="bob"))
    assert (result.text, result.user_input_requests, bank.effects) == ("Nothing was paid", [], [])
    assert (set(bank.refusals), bank.data("approval.rejected")) == ({how}, [])
    bank.assert_valid_history()


@pytest.mark.parametrize("every", [False, True])
async def test_an_operator_lists_and_revokes_requests(open_gated, any_store, every):
    bank = open_gated(audit=any_store)
    requests = (await bank.run([call(bank.gated, amount=n) for n in (1, 2)])).user_input_requests
    answers = [await bank.approve(request) for request in requests]
    listed = maf_audit("approvals", "--log", any_store).out
    assert all(request.id in listed for request in requests) and "granted by alice" in listed

    which = "--all" if every else requests[0].id
    assert maf_audit("approvals", "revoke", which, "--actor", "ops", "--log", any_store).code == 0
    await bank.send(*answers)
    assert bank.effects == [(bank.gated, 2)] * (not every)
    assert bank.refusals == ["revoked"] * (1 + every)
    assert [data["actor"] for data in bank.data("approval.revoked")] == ["ops"] * (1 + every)
    assert maf_audit("approvals", "--log", any_store).code == 1
    assert maf_audit("approvals", "revoke", requests[0].id, "--actor", "ops", "--log", any_store).code == 1


async def test_a_new_policy_version_voids_the_approval(open_bank):
    old, new = (open_bank(Rules(f"default: require_approval # {n}")) for n in (1, 2))
    answer = await old.approve(await old.ask(call("pay", amount=100)))
    await new.send(answer, session=old.saved())
    assert (new.effects, new.refusals) == ([], ["policy_changed"])


async def test_an_approval_never_lifts_a_deny(open_bank):
    decisions = iter([review_all(None), Decision.deny("Frozen"), Decision.allow()])
    bank = open_bank(lambda _: next(decisions))
    answer = await bank.approve(await bank.ask(call("pay", amount=100)))
    await bank.send(answer, session=bank.saved())
    await bank.send(answer)
    assert (bank.effects, bank.events()[2:], bank.refusals) == (
        [],
        ["tool.denied", "approval.refused"],
        ["denied"],
    )


async def test_middleware_that_retries_pays_once(bank):
    answer = await bank.approve(await bank.ask(call(bank.gated, amount=100), middleware=[twice]))
    await bank.send(answer, middleware=[twice])
    assert (bank.effects, bank.refusals) == ([(bank.gated, 100)], ["replayed"])


async def test_observe_mode_still_spends_an_approval_once(open_bank):
    bank = open_bank(lambda _: Decision.deny("no"), mode="observe")
    request = await bank.ask(call("wire", amount=100))
    await bank.send(yes(request), session=bank.saved())
    await bank.send(yes(request))
    assert (bank.effects, bank.refusals) == ([("wire", 100)], ["replayed"])


async def test_a_pause_resets_no_budget(open_bank):
    def policy(question):
        if question.counters.calls >= 3:
            return Decision.deny("spent")
        return review_all(question) if question.arguments["amount"] == 100 else Decision.allow()

    bank = open_bank(policy)
    request = await bank.ask(call("pay", amount=1), [call("pay", amount=100), call("pay", amount=2)])
    bank.model.turns.append(call("pay", amount=3))
    await bank.send(await bank.approve(request))
    assert [amount for _, amount in bank.effects] == [1, 2, 100]


class Payee(BaseModel):
    iban: str
    urgent: bool = False


async def test_coerced_arguments_raise_no_false_alarm(bank, kind):
    @tool(approval_mode=kind if kind == "always_require" else "never_require")
    def book(amount: float, day: datetime.date, payee: Payee, note: str | None, times: int = 1) -> None:
        bank.effects.append((amount, day, times))

    bank.tools.append(book)
    arguments = {"amount": "2", "day": "2030-01-02", "payee": {"iban": "X"}, "note": None, "extra": 1}
    for form in (call("book", **arguments), raw_call("c", "book", arguments)):
        request = await bank.ask(form)
        bank.session = bank.saved()
        await bank.send(await bank.approve(Content.from_dict(request.to_dict())))
    assert bank.effects == [(2.0, datetime.date(2030, 1, 2), 1)] * 2
    assert bank.events() == ["approval.requested", "approval.granted", *RAN] * 2
    assert [end["gaps"] for end in bank.data("tool.completed")] == [{}, {}]


async def test_a_transformed_call_is_shown_as_it_will_run_and_transformed_once(open_bank):
    bank = open_bank(halve)
    first = await bank.ask(call("wire", amount=100))
    old_copy, old_answer = bank.saved(), await bank.approve(first)
    [second] = (await bank.send(old_answer)).user_input_requests
    assert second.function_call.parse_arguments() == {"amount": 50}

    answer = await bank.approve(second, "bob")
    await bank.send(old_answer, session=old_copy)
    await bank.send(old_answer, session=bank.saved())
    assert (bank.effects, bank.refusals) == ([], ["stale"] * 2)
    await bank.send(answer, session=bank.saved())
    assert bank.effects == [("wire", 50)]
    bank.assert_valid_history()
    start = bank.one("tool.started")
    assert (start["approval"]["approver"], start["decision"]["transformed"]) == ("bob", True)


async def test_a_policy_may_transform_and_ask_at_once(open_bank):
    bank = open_bank(lambda question: Decision("require_approval", arguments=halve(question).arguments))
    request = await bank.ask(call("pay", amount=100))
    assert request.function_call.parse_arguments() == {"amount": 50}
    await bank.send(await bank.approve(request))
    assert bank.effects == [("pay", 50)]


async def test_arguments_that_change_after_every_approval_end_in_a_denial(bank):
    requests = [await bank.ask(call(bank.gated, amount=1), middleware=[inflate])]
    for _ in range(3):
        requests = (
            await bank.send(await bank.approve(requests[0]), middleware=[inflate])
        ).user_input_requests
    assert (requests, bank.effects) == ([], [])
    assert "change each time" in bank.one("tool.denied")["decision"]["reason"]


async def test_middleware_that_always_makes_the_same_change_costs_no_second_approval(open_bank):
    @function_middleware
    async def cap(context, call_next):
        context.arguments = {"amount": min(context.arguments["amount"], 10)}
        await call_next()

    bank = open_bank(review_all)
    await bank.send(
        await bank.approve(await bank.ask(call("pay", amount=99), middleware=[cap])), middleware=[cap]
    )
    assert bank.effects == [("pay", 10)]


async def test_arguments_that_a_request_cannot_show_are_denied(open_bank):
    @tool
    def login(password: SecretStr) -> None:
        bank.effects.append(password)

    bank = open_bank(lambda _: Decision("require_approval", arguments={"password": SecretStr("x")}))
    bank.tools.append(login)
    await bank.run(call("login", password="y"))
    assert "cannot show" in bank.one("tool.denied")["decision"]["reason"]


async def test_with_no_session_a_request_becomes_a_denial(open_bank):
    bank = open_bank(review_all)
    result = await bank.run(call("pay", amount=5), session=None)
    assert (result.user_input_requests, bank.events()) == ([], ["tool.denied"])
    assert "no session" in bank.told[0]


async def test_in_an_agent_that_runs_as_a_tool_a_request_becomes_a_denial(open_bank):
    bank = open_bank(review_all)
    child = Agent(
        ScriptedClient([call("pay", amount=5)]), name="clerk", tools=bank.tools, middleware=[bank.governance]
    )
    await bank.run(call("clerk", task="pay"), agent=Agent(bank.model, tools=[child.as_tool()]))
    assert "runs as a tool" in bank.one("tool.denied")["decision"]["reason"]
