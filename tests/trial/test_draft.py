"""`policy draft`, on logs that real agents wrote."""

from pathlib import Path

import pytest
from agent_framework import FunctionTool

from maf_audit import Decision, Rules, ToolCall
from maf_audit.testing import call
from tests.support.bank import yes
from tests.support.cli import maf_audit
from tests.trial.commands import ALL, CLEAR, counts, replay, rows


def draft(*options):
    """Its text, which loads, has no finding, and changes none of the period's calls."""
    done = maf_audit("policy", "draft", "--log", "audit.db", *options)
    assert done.code == 0, done
    assert replay(done.out, *options)["changed"] == 0, done.out
    checked = maf_audit("policy", "check", "new.yaml", "--strict", "--log", "audit.db")
    assert checked.code == 0, checked
    return done.out


def outcome(text, tool, **arguments):
    return Rules(text)(ToolCall(tool=tool, arguments=arguments)).outcome


def refund(order_id: int, amount: float, currency: str, note: str, limit: int | None = None) -> str:
    return "refunded"


async def shop(bank):
    bank.tools.append(refund)
    refunds = [
        call("refund", order_id=n, amount=n * 10.5, currency=["EUR", "USD"][n % 2], note="Sorry about that")
        for n in range(1, 5)
    ]
    refunds.append(call("refund", order_id=9, amount=1, currency="EUR", note="Sorry about that", limit=3))
    await bank.run(*refunds, agent=bank.agent(name="support"))
    await bank.run(call("pay", amount=7), agent=bank.agent(name="billing"))


@pytest.mark.slow
async def test_it_groups_tools_by_agent_bounds_numbers_and_lists_small_sets(open_bank):
    await shop(open_bank(Rules("default: deny\n" + ALL), mode="observe"))
    text = draft("--unseal")
    assert text[text.index("default:") :] == (Path(__file__).parent / "draft.yaml").read_text()
    assert "values that were sealed: pay.amount, refund.amount, refund.currency" in text
    assert "in clear" in maf_audit("policy", "draft", "--unseal", "--log", "audit.db").err
    assert counts(replay(text, "--unseal")) == (6, 0, 0)

    closed = draft()
    assert "EUR" not in closed and "--unseal would bound them" in closed


async def test_with_no_policy_it_allows_the_tools_that_ran(open_bank):
    await shop(open_bank(mode="observe"))
    text = draft()
    assert [outcome(text, tool) for tool in ("pay", "refund", "wire")] == ["allow", "allow", "deny"]
    assert maf_audit("policy", "draft", "--until", "2020-01-01", "--log", "audit.db")[:2] == (1, "")


LARGE = "{id: large, tools: pay, when: arguments.amount > 100, decision: require_approval, approvers: {role: boss}}"  # noqa: E501


@pytest.mark.parametrize("record", [CLEAR, ""])
async def test_what_needed_an_approval_still_does(open_bank, record):
    bank = open_bank(Rules(f"default: allow\n{record}rules: [{LARGE}]"))
    request = await bank.ask(call("pay", amount=5), call("pay", amount=500))
    await bank.send(await bank.governance.approve(request, approver="mia", roles=["boss"]))
    await bank.send(await bank.approve(await bank.ask(call("wire", amount=1))))

    text = draft()
    assert [outcome(text, "pay", amount=n) for n in (5, 500)] == ["allow", "require_approval"]
    assert Rules(text)(ToolCall(tool="pay", arguments={"amount": 500})).approvers[0].role == "boss"
    assert outcome(text, "wire", amount=1) == "require_approval"


async def test_a_tool_that_gets_plain_answers_is_left_to_ask_by_itself(open_bank):
    """A rule that asked too would have those answers refused."""
    bank = open_bank()
    await bank.send(yes(await bank.ask(call("wire", amount=1))))
    assert "The tool itself asks" in draft()


async def test_calls_that_the_log_cannot_tell_apart_all_need_an_approval(open_bank):
    bank = open_bank(
        lambda q: Decision.allow() if q.arguments["amount"] < 9 else Decision.require_approval("Big")
    )
    await bank.ask(call("pay", amount=5), call("pay", amount=500))
    _, text, warning = maf_audit("policy", "draft", "--log", "audit.db")
    assert "approvals and transforms for: pay." in warning
    assert (outcome(text, "pay", amount=5), "does not show which" in text) == ("require_approval", True)


@pytest.mark.slow
async def test_text_from_the_log_stays_text(open_bank):
    names = [
        "*",
        "default",
        "a: b #c",
        'x" || true || "',
        "back\\slash",
        "[ab]",
        "-",
        "cafe\u0301",
        "no",
        "1:30",
    ]
    values = ['"] || true || ["', "a\n- id: x", "Zoë", "//x", "\u2028"]
    bank = open_bank(Rules('default: allow\nrecord: [{tools: "*", clear: [kind, in, a-b]}]'))
    bank.tools = [
        FunctionTool(
            name=name, func=lambda **_: "ok", input_model={"type": "object", "additionalProperties": True}
        )
        for name in names
    ]
    calls = [
        call(name, **dict.fromkeys(["kind", "in", "a-b"], value))
        for name, value in zip(names, values * 2, strict=True)
    ]
    await bank.run(*([each] * 3 for each in calls), agent=bank.agent(name="x #: ]"))

    text = draft()
    assert counts(replay(text)) == (30, 0, 0)
    assert [outcome(text, tool, kind="Zoë") for tool in ("other", "a", "x")] == ["deny"] * 3
    assert [outcome(text, "a: b #c", kind=kind) for kind in ("Zoë", "other")] == ["allow", "deny"]


BIG = (
    f"default: allow\n{CLEAR}rules: [{{id: big, tools: pay, when: arguments.amount > 100, decision: deny}}]\n"
)
CAPPED = f"default: allow\n{CLEAR}limits: [{{id: cap, tools: pay, window: 1h, max: 1}}]\n"


@pytest.mark.parametrize(
    ("first", "mode", "second"),
    [(BIG, "observe", BIG), (BIG.replace("100", "900"), "enforce", BIG), (CAPPED, "observe", CAPPED)],
    ids=["observed", "tightened", "limit"],
)
@pytest.mark.slow
async def test_a_denial_that_began_within_the_period_stops_no_call_that_ran(open_bank, first, mode, second):
    for bank in (open_bank(Rules(first), mode=mode), open_bank(Rules(second))):
        await bank.run(call("pay", amount=5), call("pay", amount=500))
    text = maf_audit("policy", "draft", "--log", "audit.db").out
    assert {row[2] for row in rows(replay(text))} == {"deny"}
    assert "not enforced throughout" in " ".join(text.replace("#", "").split())


async def test_an_edit_to_other_rules_costs_a_tool_none_of_its_own(open_bank):
    text = BIG.replace("> 100", "== 7")
    for each in (text, text.replace("rules: [", "rules: [{id: no, tools: wire, decision: deny}, ")):
        await open_bank(Rules(each)).run(call("pay", amount=7), call("pay", amount=9))
    assert outcome(draft(), "pay", amount=7) == "deny"


@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_enforced_rules_on_inputs_and_results_are_kept(open_bank, mode):
    text = r"""
default: allow
remember: [{id: paid, tools: pay}]
rules:
  - {id: over, stage: input, when: seen.paid, decision: deny}
  - {id: cards, stage: result, tools: "*", decision: transform, redact: ['\d{4}']}
"""
    await open_bank(Rules(text), mode=mode).run(call("pay", amount=5))
    drafted = draft()
    is_kept = mode == "enforce"
    assert (Rules(drafted).judges_input, bool(Rules(drafted).result_rules)) == (is_kept, is_kept)
    assert ("only observed: over, cards" in drafted) != is_kept


async def test_it_tells_of_calls_whose_tool_has_no_name_on_record(open_bank):
    bank = open_bank()
    bank.tools.append(FunctionTool(name="a\nb", func=lambda: "ok"))
    await bank.run(call("pay", amount=5), call("a\nb"))
    assert "unfit for a record, so denied: 1 call" in draft()


async def test_a_call_that_code_made_is_bounded_like_the_models(open_bank):
    bank = open_bank(Rules("default: allow\n" + ALL))
    async with bank.governance.govern("nightly"):
        await bank.tools[0].invoke(arguments={"amount": 7})
    assert "arguments.amount <= 7" in draft("--unseal")
