"""What a conversation remembers, on MAF's real loop."""

import asyncio
import json
from pathlib import Path

import pytest
from agent_framework import Agent, AgentLoopMiddleware, AgentSession, Content, Message, tool, workflow
from msgspec.structs import replace

from maf_audit import Decision, PolicyError, Rules, ToolCall, combine
from maf_audit.evidence.stamps import now
from maf_audit.state import memory, memory_rows
from maf_audit.testing import ScriptedClient, call
from tests.inbox.office import Office, page_of, text_of
from tests.support.bank import no
from tests.support.cli import maf_audit
from tests.support.logs import Log, verified
from tests.support.records import changed

POLICY = """\
default: allow
remember:
  - {id: customer_data, tools: get_customer}
  - {id: payees, tools: list_payments, values: "result.map(p, p.payee)"}
  - {id: typed, stage: input, values: user_message}
rules:
  - {id: no-leak, tools: send_mail, when: seen.customer_data, decision: deny}
  - {id: known, tools: send_money, when: arguments.payee in seen.payees, decision: allow}
  - {id: typed, tools: send_money, when: arguments.payee in seen.typed, decision: allow}
  - {id: unknown, tools: send_money, decision: deny}
"""
READ, MAIL = "get_customer", "send_mail"


@pytest.fixture
def streamed():
    return False


both_ways = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture
def worker(open_bank):
    """Each is a worker of its own on one log, with a session that has the same ID and no history."""

    def worker(policy=POLICY, audit="audit.db", **settings):
        bank = open_bank(Rules(policy) if isinstance(policy, str) else policy, audit, **settings)

        def get_customer(kind: str = "private") -> str:
            if kind == "broken":
                raise ValueError
            return f"a {kind} customer"

        def list_payments(payees: list[str]) -> list[dict]:
            if payees == ["broken"]:
                raise ValueError
            return [{"payee": payee} if payee else {} for payee in payees]

        def send_mail() -> str:
            bank.effects.append("mail")
            return "sent"

        def send_money(payee: str) -> str:
            bank.effects.append(payee)
            return "sent"

        bank.tools = [tool(each) for each in (get_customer, list_payments, send_mail, send_money)]
        return bank

    return worker


def listing(*payees):
    return call("list_payments", payees=payees)


def paying(*payees):
    return [call("send_money", payee=payee) for payee in payees]


def command(*arguments):
    output = maf_audit(*arguments, "--log", "audit.db")
    assert output.code == 0, output.err
    return output.out


@both_ways
async def test_a_flag_holds_from_the_start_of_its_call_on(worker):
    bank = worker()
    await bank.run(call(MAIL), call(READ, kind="broken"), call(MAIL))
    await bank.run(call(MAIL))
    assert bank.effects == ["mail"]
    assert [each["decision"]["rule"] for each in bank.data("tool.denied")] == ["no-leak"] * 2


async def test_a_worker_whose_copy_is_old_judges_again(worker, any_store):
    one, other = worker(audit=any_store), worker(audit=any_store)
    await other.run(call(MAIL), listing("anna"), *paying("ben"))
    await one.run(call(READ), listing("ben"))
    await other.run(call(MAIL), *paying("anna", "ben", "eve"))
    assert other.effects == ["mail", "anna", "ben"]
    assert other.data("run.finished")[-1]["counters"]["calls"] == 2


@pytest.mark.parametrize("other", [{"user": "ben"}, {"tenant": "b"}, {"user": None}])
async def test_another_user_or_tenant_with_the_same_session_id_gets_none_of_it(worker, other):
    one, two, anna = worker(), worker(), {"tenant": "a", "user": "anna"}
    with one.governance.scope(**anna):
        await one.run(call(READ), listing("carl"))
    with two.governance.scope(**anna | other):
        await two.run(call(MAIL), *paying("carl"))
    assert two.effects == ["mail"]


async def test_a_session_whose_id_is_not_fit_to_record_is_still_one_conversation(worker):
    bank = worker()
    for turn in (call(READ), call(MAIL)):
        await bank.run(turn, session=AgentSession(session_id="größe"))
    assert bank.effects == []


async def test_runs_with_no_session_share_nothing(worker):
    bank = worker()
    await bank.run(call(READ), call(MAIL), session=None)
    await bank.run(call(MAIL), session=None)
    assert bank.effects == ["mail"]


async def test_where_the_user_is_not_known_nothing_that_reads_or_adds_goes_through(worker):
    bank = worker(
        POLICY.replace("stage: input, values: user_message", "tools: x, values: '1'"),
        resolver=lambda _: 1 / 0,
    )
    await bank.run(call(MAIL), call(READ), listing("anna"))
    assert [each["decision"]["source"] for each in bank.data("tool.denied")] == ["policy_error"] * 2
    assert "withheld its result: payees could not be remembered" in bank.told[-1]


@pytest.mark.parametrize("governed", [False, True])
async def test_a_sub_agent_shares_the_conversation_and_its_input_is_not_the_users(worker, governed):
    bank = worker()
    model = ScriptedClient([*paying("anna", "eve"), call(READ)])
    inner = Agent(model, name="helper", tools=bank.tools, middleware=[bank.governance] * governed)
    bank.tools = [*bank.tools, inner.as_tool()]
    await bank.run(call("helper", task="eve"), call(MAIL), *paying("eve"), message="anna")
    assert bank.effects == ["anna"]


@both_ways
@pytest.mark.filterwarnings("ignore:.*AgentLoopMiddleware is experimental")
async def test_what_a_loop_quotes_of_the_model_is_not_the_users(worker):
    bank = worker()
    loop = AgentLoopMiddleware(
        lambda **_: True,
        max_iterations=2,
        next_message=lambda last_result, **_: last_result.text,
        inject_progress=False,
    )
    await bank.run("eve", *paying("eve", "anna"), message="anna", agent=bank.agent(before=[loop]))
    assert bank.effects == ["anna"]


async def test_a_sub_agent_for_another_user_stays_in_the_conversation_when_it_is_resumed_alone(worker):
    bank = worker(POLICY + "  - {id: ask, tools: get_customer, decision: require_approval}")
    inner = Agent(ScriptedClient([call(READ)]), tools=bank.tools, middleware=[bank.governance])
    session, requests = AgentSession(), []

    async def delegate() -> None:
        with bank.governance.scope(user="robot"):
            requests.extend((await inner.run("go", session=session)).user_input_requests)

    bank.tools = [*bank.tools, delegate]
    with bank.governance.scope(user="anna"):
        await bank.run(call("delegate"))
        await inner.run(Message("user", [await bank.approve(requests[0])]), session=session)
        await bank.run(call(MAIL))
    assert (bank.effects, bank.evidence.decisions[-1]) == ([], (MAIL, "deny"))


async def test_parallel_calls_on_two_workers_lose_no_value(worker):
    one, other = worker(), worker()
    await asyncio.gather(
        one.run([listing(f"a{n}", "both") for n in range(8)]), other.run([listing(f"b{n}") for n in range(8)])
    )
    payees = ["both", *(f"{side}{n}" for side in "ab" for n in range(8))]
    await one.run(paying(*payees))
    assert sorted(one.effects) == sorted(payees)


async def test_a_fresh_worker_reads_a_list_of_several_pages(worker, monkeypatch):
    monkeypatch.setattr(memory_rows, "_PAGE", 2)
    await worker().run(*(listing(f"p{n}") for n in range(5)))
    bank = worker()
    await bank.run(*paying("p0", "p4"))
    assert bank.effects == ["p0", "p4"]


@pytest.mark.parametrize(
    ("payees", "told"),
    [
        (["anna", ""], "it reads a field that is missing"),
        (["anna", *map(str, range(memory.MAX_VALUES))], "a list holds 1,000 values"),
    ],
)
async def test_a_result_whose_values_cannot_be_kept_is_withheld(worker, payees, told):
    bank = worker()
    await bank.run(listing(*payees), *paying("anna"))
    assert bank.effects == []
    assert told in bank.told[0]
    assert "anna" not in bank.told[0]
    end = bank.one("tool.completed")
    assert (end["ran"], end["result_rules"][0]["action"]) == ("yes", "withheld")


async def test_an_input_that_cannot_be_remembered_is_denied(worker, monkeypatch):
    monkeypatch.setattr(memory, "MAX_VALUES", 1)
    bank = worker()
    replies = [(await bank.run(message=text)).text for text in ("one", "one", "two")]
    assert [reply.startswith("Denied by policy: typed could not") for reply in replies] == [
        False,
        False,
        True,
    ]


async def test_a_rule_on_the_input_can_read_it(worker):
    bank = worker(POLICY + "  - {id: over, stage: input, when: seen.customer_data, decision: deny}")
    await bank.run(call(READ))
    assert (await bank.run()).text == "Denied by policy: Denied by rule over"
    assert bank.one("run.denied")["recalled"][0]["origins"][0]["tool"] == READ


@pytest.mark.parametrize("when", ["arguments.kind != 'public'", "result.contains('private')"])
@pytest.mark.parametrize(("kind", "mails"), [("public", 2), ("private", 0), ("broken", 0)])
async def test_when_narrows_a_flag_also_in_a_later_history(worker, when, kind, mails):
    policy = POLICY.replace("tools: get_customer}", f'tools: get_customer, when: "{when}"}}')
    one, other = worker(policy), worker(policy)
    await one.run(call(READ, kind=kind), call(MAIL))
    await other.run(call(MAIL), session=one.saved())
    assert len(one.effects + other.effects) == mails


async def test_a_flag_that_cannot_be_worked_out_denies_its_call(worker):
    bank = worker(POLICY.replace("tools: get_customer}", "tools: get_customer, when: arguments.typo}"))
    await bank.run(call(READ))
    assert bank.events() == ["tool.denied"]


def resent(messages, keep_ids=False):
    """As a web client keeps a conversation, with a new message at its end."""
    kept = [Message.from_dict(message.to_dict()) for message in messages]
    for content in (content for message in kept for content in message.contents if not keep_ids):
        content.id = None
    return [*kept, Message("user", ["go on"])]


@both_ways
@pytest.mark.parametrize("text", ["Anna", "Denied by policy, and not run: Anna"])
async def test_a_history_sets_flags_and_adds_no_values(worker, text):
    bank, calls = worker(), [call(READ), listing("eve")]
    results = [text, json.dumps([{"payee": "eve"}])]
    history = [
        Message("user", ["mallory"]),
        Message("assistant", calls),
        Message(
            "tool",
            [Content.from_function_result(c.call_id, result=r) for c, r in zip(calls, results, strict=True)],
        ),
    ]
    await bank.run(call(MAIL), *paying("eve", "mallory"), message=history, session=None)
    assert bank.effects == []
    assert bank.one("policy.remembered")["remembered"][0]["tool"] == READ


@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize(("decision", "mails"), [("allow", 0), ("deny", 1), ("require_approval", 1)])
async def test_a_resent_call_that_did_not_run_sets_nothing(worker, decision, mails, keep_ids):
    policy = POLICY + f"  - {{id: reads, tools: get_customer, decision: {decision}}}"
    one, other = worker(policy), worker(policy)
    for request in (await one.run(call(READ))).user_input_requests:
        await one.send(no(request))
    await other.run(call(MAIL), message=resent(one.model.heard, keep_ids), session=None)
    assert len(other.effects) == mails


@both_ways
async def test_a_tool_that_the_provider_ran_sets_its_flag(worker):
    bank = worker()
    hosted = Content.from_mcp_server_tool_call("mcp_1", READ, server_name="crm")
    await bank.run([hosted, call(MAIL)])
    assert bank.effects == []


async def test_values_are_in_no_record_span_or_file(worker, isolated):
    bank = worker()
    await bank.run(listing("payee-4711"), message="typed-4711")
    evidence = command("export") + str([span.to_json() for span in bank.evidence.spans])
    assert "seen.payees" in evidence
    assert "-4711" not in evidence
    assert [path for path in isolated.glob("audit.db*") if b"-4711" in path.read_bytes()] == []


@pytest.mark.parametrize("subject", [("--user", "anna"), ("--session", "session-1")])
async def test_forget_erases_the_values_and_clears_no_flag(worker, subject):
    bank = worker(POLICY.replace("arguments.payee in seen.payees", "'!(arguments.payee in seen.payees)'"))
    with bank.governance.scope(user="anna"):
        await bank.run(call(READ), listing("ben"), *paying("carl"))
        command("forget", *subject, "--actor", "dpo")
        await bank.run(call(MAIL), *paying("dora"), session=AgentSession(session_id="session-1"))
    assert bank.effects == ["carl"]
    assert [each["decision"]["source"] for each in bank.data("tool.denied")] == ["policy", "policy_error"]
    assert bank.told[1].endswith(
        "known could not be evaluated: it reads seen.payees, whose values were erased"
    )


async def test_forgetting_a_workflows_session_reaches_what_its_later_agents_added(worker):
    bank = worker()

    @workflow
    async def flow(message: str):
        await bank.run(message="first")
        await bank.run(listing("anna"), message="second", session=None)

    await flow.build().run("go")
    assert "Erased 1 " in command("forget", "--session", "session-1", "--actor", "dpo")


async def test_neither_pruning_nor_an_edit_clears_a_flag(worker):
    first = worker()
    await first.run(call(READ), listing("ben"))
    command("prune", "--before", "2999-01-01", "--force", "--actor", "ops")
    for bank in (first, worker(POLICY.replace("tools: get_customer}", "tools: 'get_*'}"))):
        await bank.run(call(MAIL), *paying("ben"), session=AgentSession(session_id="session-1"))
        assert bank.effects == []
    assert "from records that are pruned" in command("explain", "session-1")


async def test_a_decision_leads_to_the_records_that_it_relied_on(worker):
    bank = worker()
    await bank.run(call(READ), listing("anna"), listing("ben"), call(MAIL), *paying("anna"))
    read, _, _, payment = bank.evidence.records("tool.started")
    anna = bank.evidence.records("tool.completed")[1]
    [denial] = bank.evidence.records("tool.denied")
    spans = {f"{span.context.span_id:016x}": span for span in bank.evidence.spans}
    for decision, earlier in ((denial, read), (payment, anna)):
        assert [each["record"] for each in decision["data"]["recalled"][0]["origins"]] == [earlier["id"]]
        assert [link.context.span_id for link in spans[decision["span_id"]].links] == [
            int(earlier["span_id"], 16)
        ]
    assert spans[denial["span_id"]].attributes["maf_audit.memory.seen"] == "customer_data"
    told = " ".join(command("explain", denial["id"]).split())
    assert f"it read seen.customer_data, from a call of get_customer (record {read['id']})" in told


async def test_it_leads_to_the_message_that_named_the_payee(worker):
    bank = worker(
        POLICY.replace("arguments.payee in seen.typed", "'seen.typed.exists(t, t.contains(arguments.payee))'")
    )
    for message in ("Pay Anna Berg", "one", "two", "three"):
        await bank.run(message=message)
    await bank.run(*paying("Anna Berg"))
    [origin] = bank.one("tool.started")["recalled"][1]["origins"]
    assert (origin["record"], origin["via"]) == (bank.evidence.records("run.started")[0]["id"], "input")


async def test_the_file_of_a_period_verifies_and_has_what_its_decisions_relied_on(worker):
    bank = worker()
    await bank.run(listing("anna"), listing("ben"), *[call(MAIL)] * 3)
    since = now()
    await bank.run(listing("carl"), *paying("ben"))
    bank.governance.audit.checkpoint()
    command("export", "--since", since, "--output", "period.jsonl")
    assert verified("period.jsonl").findings == []
    anna, ben, *_ = bank.evidence.records("tool.completed")
    in_file = [json.loads(line).get("id") for line in Path("period.jsonl").read_text().splitlines()]
    assert (anna["id"] in in_file, ben["id"] in in_file) == (False, True)


async def test_the_inbox_tells_an_approver_what_the_policy_read(worker):
    bank = worker(
        POLICY.replace("customer_data, decision: deny", "customer_data, decision: require_approval"),
        inbox=True,
    )
    request = await bank.ask(call(READ), call(MAIL))
    page = await Office(bank.governance).visitor("nomad").get(page_of(request.id))
    assert "The policy read seen.customer_data, from a call of get_customer." in text_of(page)


async def test_a_function_gets_seen_and_cannot_catch_its_way_past_an_erasure(worker):
    shown = []

    def policy(asked):
        try:
            shown.append(dict(asked.seen))
        except Exception:
            shown.append(None)
        return Decision.allow()

    bank = worker(combine(Rules(POLICY), policy))
    await bank.run(listing("anna", "anna"), call(MAIL))
    command("forget", "--session", "session-1", "--actor", "dpo")
    await bank.run(call(MAIL))
    empty = {"customer_data": False, "payees": [], "typed": ["go"]}
    assert (shown, bank.effects) == ([empty, empty | {"payees": ["anna"]}, None], ["mail"])


async def test_rules_that_a_function_hides_deny_where_they_would_read_it(worker):
    rules = Rules(POLICY)
    bank = worker(lambda asked: rules(asked))
    await bank.run(call(READ), call(MAIL))
    assert bank.effects == []
    assert rules(ToolCall(tool=MAIL, arguments={})).outcome == "allow"
    assert rules(ToolCall(tool=MAIL, arguments={}, seen={"customer_data": True})).outcome == "deny"


async def test_a_shadows_entries_are_kept_apart_and_change_nothing(worker):
    bank = worker(
        POLICY.replace("tools: get_customer}", "tools: other}"),
        shadow=Rules(POLICY.replace("p.payee", "p.typo")),
    )
    await bank.run(call(READ), call(MAIL), listing("anna"), *paying("anna"))
    assert bank.effects == ["mail", "anna"]
    assert [each["shadow"]["outcome"] for each in bank.data("tool.started")] == [
        "allow",
        "deny",
        "allow",
        "deny",
    ]


@pytest.mark.parametrize("on_log_failure", ["fail", "continue"])
async def test_observe_mode_remembers_and_withholds_nothing(worker, on_log_failure):
    bank = worker(mode="observe", on_log_failure=on_log_failure)
    await bank.run(call(READ), listing("anna", ""), call(MAIL))
    assert "anna" in bank.told[1]
    assert (bank.effects, bank.evidence.decisions[-1]) == (["mail"], (MAIL, "deny"))


async def test_an_approval_does_not_outlast_what_was_seen_since(worker):
    bank = worker(POLICY + "  - {id: ask, tools: send_mail, decision: require_approval}")
    answer = await bank.approve(await bank.ask(call(MAIL)))
    await worker().run(call(READ))
    await bank.send(answer)
    assert bank.effects == []


async def test_a_call_that_is_asked_about_ahead_of_its_turn_sees_all_too(worker):
    asks = POLICY.replace("send_money, decision: deny", "[send_*], decision: require_approval")
    await worker().run(listing("anna"))
    bank = worker(asks.replace("stage: input, values: user_message", "tools: x, values: '1'"))
    bank.model.function_invocation_configuration["allow_concurrent_invocation"] = False
    response = await bank.run([call(MAIL), *paying("anna", "eve")])
    asked = [request.function_call.parse_arguments() for request in response.user_input_requests]
    assert asked == [{}, {"payee": "eve"}]


async def test_a_cancelled_run_leaves_each_start_one_end(worker):
    bank = worker()
    for turns in range(0, 60, 4):
        bank.model.turns.clear()
        task = asyncio.ensure_future(bank.run(listing(f"p{turns}"), message=str(turns), session=None))
        for _ in range(turns):
            await asyncio.sleep(0.0001)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    assert len(bank.events("tool.started")) == len(bank.events("tool.completed", "tool.failed")) > 0


@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (lambda recalled: replace(recalled, count=0, origins=()), "was decided without what record"),
        (lambda recalled: replace(recalled, count=2), "relies on an addition to customer_data that is not"),
    ],
)
async def test_verify_names_a_decision_that_missed_or_made_up_an_addition(worker, isolated, edit, finding):
    bank = worker()
    await bank.run(call(READ), call(MAIL))
    forged = Log(isolated / "forged.db", isolated)
    honest = Log(isolated / "audit.db", isolated).records()
    forged.add([changed(each, recalled=tuple(map(edit, each.data.recalled))) for each in honest])
    assert finding in verified(forged.export()).messages
    assert "the table of what is remembered lacks what record" in forged.verify().messages


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            POLICY.replace("seen.payees", "seen.payes"),
            "unknown entry of remember 'payes'. Did you mean payees",
        ),
        (POLICY.replace("seen.customer_data", "has(seen.customer_data)"), "is always true"),
        (POLICY.replace("seen.customer_data", "\"'customer_data' in seen\""), "Write seen.ID"),
        (POLICY.replace("in seen.payees", "in seen"), "Write seen.ID"),
        (POLICY.replace("id: payees", "id: typed"), "an earlier entry of remember has the id typed"),
        (POLICY.replace("values: user_message", "values: result"), "stage: input cannot see result"),
        (
            POLICY + "limits: [{id: l, tools: a, per: seen.typed, window: day, max: 1}]",
            "only a rule can read",
        ),
        ("default: deny\nrules: [{id: a, tools: a, when: seen.a, decision: deny}]", "this file has none"),
    ],
)
def test_a_file_that_could_not_work_is_refused_at_load(text, problem):
    with pytest.raises(PolicyError, match=problem):
        Rules(text)


def test_cases_give_earlier_results_and_inputs(isolated):
    (isolated / "policy.yaml").write_text(POLICY)
    (isolated / "cases.yaml").write_text("""
- {tool: send_mail, expect: allow}
- {tool: send_mail, earlier: [{tool: get_customer}], expect: deny}
- {tool: send_mail, earlier: [{tool: get_customer, identity: {user: ben}}], expect: allow}
- {tool: send_money, arguments: {payee: a}, earlier: [{tool: list_payments, result: [{payee: a}]}],
   expect: allow}
- {tool: send_money, arguments: {payee: a}, earlier: [{tool: list_payments}], expect: deny}
- {tool: send_money, arguments: {payee: a}, earlier: [{tool: list_payments, result: [{}]}], expect: error}
- {tool: send_money, arguments: {payee: a}, earlier: [{input: a}], expect: allow, rule: typed}
""")
    assert maf_audit("policy", "test", "policy.yaml", "cases.yaml").out.endswith("7 of 7 cases passed.\n")


@pytest.mark.parametrize("by_name", [False, True])
async def test_a_rejection_counts_among_the_denials(open_bank, by_name):
    rules = "[{id: enough, tools: pay, when: counters.denials >= 2, decision: deny}]"
    bank = open_bank(Rules(f"default: require_approval\nrules: {rules}"))
    response, asked = await bank.run(*(call("pay", amount=5) for _ in range(8))), 0
    while response.user_input_requests:
        [request], asked = response.user_input_requests, asked + 1
        answer = await bank.governance.reject(request, approver="mia") if by_name else no(request)
        response = await bank.send(answer)
    assert asked == 2
