"""`policy replay FILE`, on logs that real agents wrote."""

from datetime import timedelta
from pathlib import Path

import pytest
from agent_framework import AgentLoopMiddleware, AgentSession, Content

from maf_audit import Rules
from maf_audit.evidence.stamps import now
from maf_audit.testing import call
from tests.maf.workflows.test_handoffs import Desk, to_billing
from tests.support.bank import yes
from tests.support.cli import maf_audit
from tests.support.stores import bodies, write_lock
from tests.trial.commands import ALL, CLEAR, causes, counts, replay, rows

OPEN = "default: allow\n"
ASK_LARGE = "rules: [{id: large, tools: pay, when: arguments.amount > 100, decision: require_approval}]\n"
CAP = "limits: [{id: cap, tools: pay, sum: arguments.amount, window: 24h, max: 100}]\n"


def when(condition, tools="pay"):
    return f"{OPEN}rules: [{{id: r, tools: {tools}, decision: deny, when: '{condition}'}}]\n"


async def pay(bank, *amounts):
    await bank.run(*(call("pay", amount=amount) for amount in amounts))


async def test_it_shows_changes_by_pair_of_rules_and_writes_nothing(open_bank):
    await pay(open_bank(Rules(OPEN + CLEAR), mode="observe"), 5, 500, 600, 9000)
    before = bodies("audit.db")
    result = replay("""
default: deny
rules:
  - {id: small, tools: pay, when: arguments.amount <= 100, decision: allow}
  - {id: large, tools: pay, when: arguments.amount <= 1000, decision: require_approval}
  - {id: idle, tools: wire, decision: allow}
""")
    assert (counts(result), result["more_approvals"], result["never_fired"]) == ((4, 3, 0), 2, ["idle"])
    assert rows(result) == [
        (2, "default", "allow", "large", "require_approval"),
        (1, "default", "allow", "default", "deny"),
    ]
    out = maf_audit("policy", "replay", "new.yaml", "--log", "audit.db").out
    assert "2 more" in out and "would have gone on differently" in out
    explain = out.split("To see one: maf-audit ")[1].splitlines()[0].split()
    assert "amount = 600" in maf_audit(*explain, "--log", "audit.db").out
    assert bodies("audit.db") == before


async def test_a_call_that_was_only_observed_is_changed_by_enforcing_the_same_rules(open_bank):
    await pay(open_bank(Rules("default: deny"), mode="observe"), 5)
    assert rows(replay("default: deny")) == [(1, "default", "allow (would_deny)", "default", "deny")]


@pytest.mark.parametrize(
    ("condition", "expected", "cause"),
    [
        ("has(arguments.note)", (2, 0, 2), "arguments.note is not on record. Add sealed: [note] to record:"),
        ("size(arguments) == 1", (2, 0, 2), 'Add sealed: ["*"]'),
        ("facts.?vip.orValue(false)", (2, 0, 2), "Add facts: [vip]"),
        ("arguments.amount > 100 && has(facts.vip)", (2, 0, 1), "facts.vip"),
        ("arguments.amount > 100 || has(facts.vip)", (2, 1, 1), "facts.vip"),
        ('identity.user == null && now > timestamp("2020-01-01T00:00:00Z")', (2, 2, 0), ""),
    ],
)
async def test_what_was_not_recorded_is_never_taken_for_absent(open_bank, condition, expected, cause):
    await pay(open_bank(Rules(OPEN + CLEAR)), 5, 500)
    result = replay(when(condition))
    assert (counts(result), cause in causes(result)) == (expected, True)


async def test_sealed_values_decide_only_when_opened_and_until_they_are_erased(open_bank):
    bank = open_bank(Rules(OPEN + ALL))
    for user in ("anna", "ben"):
        with bank.governance.scope(user=user, facts={"cap": 100}):
            await pay(bank, 500)
    text = when("arguments.amount > facts.cap && !has(arguments.note) && !has(facts.vip)")
    assert "--unseal" in causes(replay(text))
    assert counts(replay(text, "--unseal")) == (2, 2, 0)
    maf_audit("forget", "--user", "anna", "--actor", "dpo", "--log", "audit.db")
    result = replay(text, "--unseal")
    assert (counts(result), causes(result)) == ((2, 1, 1), "arguments.amount was erased")


async def test_limits_and_counters_follow_the_new_decisions(open_bank):
    bank = open_bank(Rules(OPEN + CLEAR))
    await pay(bank, 60, 70, 40, 1)
    await pay(bank, 0)
    assert rows(replay(OPEN + CAP)) == [(2, "default", "allow", "cap", "deny")]  # 70 and 1
    assert counts(replay(when("arguments.amount == 60 || counters.calls >= 2"))) == (5, 2, 0)
    assert counts(replay(when("arguments.amount == 70 || counters.denials > 0"))) == (5, 3, 0)


async def test_a_limit_in_force_can_be_tried_lower_on_the_amounts_that_it_recorded(open_bank):
    await pay(open_bank(Rules(OPEN + CAP)), 30, 30, 30)
    assert counts(replay(OPEN + CAP.replace("100", "70"))) == (3, 1, 0)
    assert counts(replay(OPEN + CAP.replace("amount", "amount * 2"))) == (3, 0, 3)


async def test_a_request_that_nobody_answered_leaves_open_only_what_depends_on_it(open_bank):
    await pay(open_bank(Rules(OPEN + CLEAR)), 150, 10, 100)
    result = replay(OPEN + ASK_LARGE + CAP.replace("100", "200"))
    assert (counts(result), "may or may not have run" in causes(result)) == ((3, 1, 1), True)
    counted = ASK_LARGE.replace("}]", "}, {id: n, tools: pay, when: counters.calls >= 2, decision: deny}]")
    assert counts(replay(OPEN + counted)) == (3, 1, 1)


@pytest.mark.slow
async def test_an_approved_call_counts_once_and_keeps_its_answer(open_bank):
    bank = open_bank(Rules(OPEN + CLEAR + ASK_LARGE))
    await bank.send(await bank.approve(await bank.ask(call("pay", amount=500))))
    await bank.send(await bank.approve(await bank.ask(call("wire", amount=1))))
    await bank.send(yes(await bank.ask(call("wire", amount=2))))

    assert counts(replay(OPEN + ASK_LARGE)) == (3, 0, 0)
    relaxed = replay(OPEN)
    assert (rows(relaxed), relaxed["more_approvals"]) == (
        [(1, "large", "require_approval", "default", "allow")],
        -1,
    )
    assert counts(replay(OPEN + ASK_LARGE.replace("}]", ", approvers: {role: boss}}]"))) == (3, 1, 0)
    # Only the plain yes would no longer do.
    assert counts(replay("default: require_approval")) == (3, 1, 0)


async def test_a_run_with_no_session_could_not_have_asked(open_bank):
    await open_bank().run(call("pay", amount=1), session=None)
    assert rows(replay("default: require_approval"))[0][-1] == "deny (nobody could be asked)"
    await open_bank(inbox=True, approval_wait=timedelta(seconds=1)).run(call("pay", amount=1), session=None)
    assert replay("default: require_approval")["more_approvals"] == 1


async def test_the_iterations_of_a_loop_share_their_counters(open_bank, recwarn):
    bank = open_bank()
    loop = AgentLoopMiddleware(lambda **_: True, max_iterations=2)
    await bank.run(call("pay", amount=1), "Once", call("pay", amount=2), agent=bank.agent(before=[loop]))
    assert (len(bank.events("run.started")), counts(replay(when("counters.calls > 0")))) == (2, (2, 1, 0))


async def test_a_transform_is_a_change_only_if_other_arguments_would_run(open_bank):
    cap = (
        OPEN
        + CLEAR
        + "rules: [{id: t, tools: pay, decision: transform, "
        + "set: {amount: 'math.least(arguments.amount, 50)'}}]"
    )
    await pay(open_bank(Rules(cap)), 5, 30, 500)
    assert [counts(replay(each))[1] for each in (cap, cap.replace("50", "20"), OPEN)] == [0, 2, 1]


@pytest.mark.slow
async def test_earlier_calls_count_as_they_happened_and_are_never_guessed(open_bank):
    bank = open_bank(Rules(OPEN + CLEAR))
    await pay(bank, 90)
    await bank.run()
    since = now()
    await pay(bank, 20, 500)
    assert counts(replay(OPEN + CAP, "--since", since)) == (2, 2, 0)

    maf_audit("export", "--since", since, "--output", "period.jsonl", "--log", "audit.db")
    maf_audit("prune", "--before", since, "--actor", "ops", "--force", "--log", "audit.db")
    for log in ("period.jsonl", "audit.db"):
        result = replay(OPEN + CAP, log=log)
        assert (counts(result), "records that are not here" in causes(result)) == ((2, 1, 1), True)
        assert counts(replay(when("counters.calls > 0"), log=log)) == (2, 1, 0)
        assert counts(replay(log=log)) == (2, 0, 0)


async def test_a_halted_call_stays_halted(open_bank):
    bank = open_bank(Rules(when("arguments.amount > 100") + CLEAR))
    maf_audit("halt", "--tool", "pay", "--actor", "ops", "--reason", "incident", "--log", "audit.db")
    await pay(bank, 5, 500)
    assert counts(replay(OPEN)) == counts(replay()) == (2, 0, 0)


@pytest.mark.slow
async def test_a_handoff_is_judged_by_the_rules_that_name_it(open_bank):
    named = when("true", "handoff_to_billing")
    await Desk(open_bank(), [to_billing()]).say("go")
    assert [counts(replay(text)) for text in ("default: deny", named)] == [(0, 0, 0), (1, 1, 0)]

    await Desk(open_bank(Rules(named)), [to_billing()]).say("go")
    assert counts(replay()) == (1, 0, 0)
    drafted = replay(maf_audit("policy", "draft", "--log", "audit.db").out)
    assert [(row[2], row[4]) for row in rows(drafted)] == [("deny", "allow")]  # the one that ran still does


def look_up(customer: str) -> list[str]:
    return [customer.upper()]


def mail(to: str) -> str:
    return "sent"


FLAG = "remember: [{id: read, tools: look_up, when: 'arguments.customer != \"test\"'}]\n" + when(
    "seen.read", "mail"
)
LIST = "remember: [{id: known, tools: look_up, values: result}]\n" + when(
    "!(arguments.to in seen.known)", "mail"
)


async def conversations(bank):
    bank.tools = [look_up, mail]
    await bank.run(call("mail", to="ANNA"), call("look_up", customer="anna"))
    await bank.run()
    since = now()
    await bank.run(call("mail", to="ANNA"))
    await bank.run(call("look_up", customer="test"), call("mail", to="EVE"), session=AgentSession())
    await bank.run(call("mail", to="EVE"), session=None)
    return since


@pytest.mark.slow
async def test_a_new_flag_is_worked_out_for_each_conversation(open_bank):
    since = await conversations(open_bank(Rules(OPEN + 'record: [{tools: "*", clear: [customer, to]}]')))
    assert counts(replay(FLAG)) == (6, 1, 0)
    stopped = FLAG.replace("rules: [", "rules: [{id: no, tools: look_up, decision: deny}, ")
    assert [row[3] for row in rows(replay(stopped))] == ["no"]
    result = replay(LIST)
    assert (counts(result), "as a shadow" in causes(result)) == ((6, 2, 2), True)

    # A session may have begun before the period. A run with none has not.
    maf_audit("export", "--since", since, "--output", "period.jsonl", "--log", "audit.db")
    assert counts(replay(FLAG, log="period.jsonl")) == (4, 0, 2)


async def test_what_a_shadow_remembered_of_results_can_be_replayed(open_bank):
    await conversations(open_bank(Rules(OPEN + ALL), shadow=Rules(LIST)))
    assert counts(replay(LIST, "--unseal")) == (6, 3, 0)


async def test_a_file_that_is_no_rules_file_or_a_log_that_was_edited_is_named(open_bank):
    await pay(open_bank(), 5)
    manifest = Path(__file__).parents[1] / "policy/acs/cedar.yaml"
    assert maf_audit("policy", "replay", manifest, "--log", "audit.db").code == 2
    lines = maf_audit("export", "--log", "audit.db").out.splitlines(keepends=True)
    Path("cut.jsonl").write_text("".join(line for line in lines if '"tool.started"' not in line))
    assert replay(OPEN, log="cut.jsonl", code=1)["problems"]


async def test_a_request_that_the_gate_made_of_its_own_accord_is_no_change(open_bank):
    """The call comes back approved, and a transform then makes it another than the approver saw."""
    halve = "{id: t, tools: pay, when: has(facts.late), decision: transform, set: {amount: 1}}"
    text = f"default: require_approval\n{ALL}rules: [{halve}]"
    bank = open_bank(Rules(text))
    answer = await bank.approve(await bank.ask(call("pay", amount=2)))
    with bank.governance.scope(facts={"late": True}):
        assert (await bank.send(answer)).user_input_requests
    assert counts(replay(text, "--unseal")) == counts(replay(None, "--unseal")) == (1, 0, 0)


async def test_a_flag_that_a_resent_history_may_have_set_is_undecided(open_bank):
    bank = open_bank(Rules(OPEN + ALL))
    bank.tools = [look_up, mail]
    for first in (call("look_up", customer="anna"), call("mail", to="ANNA")):
        earlier = await bank.run(first, session=None)
        await bank.run(call("mail", to="EVE"), message=[*earlier.messages, "go on"], session=None)
    result = replay(FLAG, "--unseal")
    assert (counts(result), "in a run's input" in causes(result)) == ((4, 0, 1), True)


@pytest.mark.parametrize("source", ["tools: look_up, values: result", "stage: input, values: user_message"])
@pytest.mark.slow
async def test_what_was_not_remembered_while_the_log_was_down_is_undecided(open_bank, source):
    text = LIST.replace("tools: look_up, values: result", source) + ALL
    bank = open_bank(Rules(text), mode="observe", on_log_failure="continue")
    bank.tools = [look_up, mail]
    with write_lock("audit.db"):
        await bank.run(call("look_up", customer="anna"), call("mail", to="ANNA"), message="ANNA")
    bank.events()
    result = replay(text, "--unseal")
    assert (counts(result), "log was down" in causes(result)) == ((2, 0, 1), True)


async def test_it_says_how_many_calls_ran_where_no_policy_was_asked(open_bank):
    await open_bank().run([Content.from_mcp_server_tool_call("mcp_1", "search", server_name="crm")])
    assert replay("default: deny")["notes"] == ["Not replayed: 1 call that ran where no policy was asked."]
