"""Rules on results, on MAF's real loop."""

import base64
import dataclasses
import json
import subprocess
import sys

import pydantic
import pytest
from agent_framework import SKIP_PARSING, Content, FunctionTool, function_middleware, tool

from maf_audit import PolicyError, Rules, combine
from maf_audit.testing import call
from tests.support.cli import maf_audit

CARD = "4111 1111 1111 1111"
MASKS = r"""
default: allow
rules:
  - {id: cards, stage: result, tools: "*", decision: transform, redact: ['\d{4}(\s?\d{4}){3}']}
"""
DENIES = """
default: allow
rules:
  - {id: secret, stage: result, tools: look, when: result.contains("4111"), decision: deny,
     reason: It is secret}
"""


@pytest.fixture
def streamed():
    return False


class Customer(pydantic.BaseModel, frozen=True):
    cards: list[str]


class Computed(pydantic.BaseModel):
    @pydantic.computed_field
    def card(self) -> str:
        return CARD


@dataclasses.dataclass(frozen=True)
class Row:
    card: str


class Printed:
    def __str__(self):
        return CARD


def looking(bank, result, **options):
    bank.tools = [tool(lambda: result, name="look", **options)]
    return call("look")


def everything(bank, response):
    spans = [span.to_json() for span in bank.evidence.spans]
    return str([bank.told, bank.session.to_dict(), response.to_dict(), bank.evidence.records("tool."), spans])


@pytest.mark.parametrize(
    "result",
    [
        f"pay with {CARD}",
        {"a": [{"b": (CARD.replace(" ", "\n"),)}]},
        {CARD: 1},
        {"number": int(CARD.replace(" ", ""))},
        Customer(cards=[CARD]),
        Computed(),
        [Row(CARD)],
        Printed(),
        CARD.encode(),
        [Content.from_text(CARD), "more"],
    ],
    ids=lambda result: type(result).__name__,
)
async def test_every_text_of_a_result_is_masked(open_bank, result):
    bank, before = open_bank(Rules(MASKS)), repr(result)
    response = await bank.run(looking(bank, result))
    assert "[redacted]" in bank.told[0]
    assert "1111 1111" not in everything(bank, response).replace("\\n", " ").replace("11111111", "1111 1111")
    assert repr(result) == before
    assert bank.one("tool.completed")["result_rules"] == [
        {"action": "masked", "enforced": True, "rule": "cards"}
    ]


class Titled(Printed):
    text = "A card"


@pytest.mark.parametrize("result", [Computed(), Titled(), {"cards": [Computed()]}, Customer(cards=[CARD])])
async def test_a_result_that_is_not_parsed_is_masked_as_it_prints(open_bank, result):
    bank = open_bank(Rules(MASKS))
    response = await bank.run(looking(bank, result, result_parser=SKIP_PARSING))
    assert "[redacted]" in bank.told[0]
    assert CARD not in everything(bank, response)


async def test_a_file_is_masked_and_an_image_left_whole(open_bank):
    bank, image = open_bank(Rules(MASKS)), Content.from_data(base64.b64decode("1" * 16), "image/png")
    response = await bank.run(looking(bank, [Content.from_data(CARD.encode(), "text/csv"), image]))
    uris = [item.uri for item in response.messages[1].contents[0].items]
    assert uris == [Content.from_data(b"[redacted]", "text/csv").uri, image.uri]


async def test_a_parser_gets_the_type_that_it_expects_and_adds_no_card(open_bank):
    bank = open_bank(Rules(MASKS))
    await bank.run(
        looking(bank, Customer(cards=[CARD]), result_parser=lambda each: f"{each.cards[0]} {CARD}")
    )
    assert bank.told == ["[redacted] [redacted]"]


async def test_each_transform_applies_until_an_allow_and_its_matches_are_counted(open_bank):
    more = """
  - {id: names, stage: result, tools: look, decision: transform, redact: [Anna, red]}
  - {id: fine, stage: result, tools: look, decision: allow}
  - {id: rest, stage: result, tools: "*", decision: deny}
"""
    bank = open_bank(Rules(MASKS + more))
    await bank.run(looking(bank, f"Anna: {CARD}, {CARD}"))
    assert bank.told == ["[redacted]: [redacted], [redacted]"]
    verdicts = bank.one("tool.completed")["result_rules"]
    assert [(each["rule"], each.get("count", 1)) for each in verdicts] == [("cards", 2), ("names", 1)]


async def test_an_allow_in_one_policy_skips_no_rule_of_another(open_bank):
    allows = "default: allow\nrules: [{id: fine, stage: result, tools: '*', decision: allow}]"
    bank = open_bank(combine(Rules(allows), Rules(MASKS)))
    await bank.run(looking(bank, CARD))
    assert bank.told == ["[redacted]"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("approval_mode", [None, "always_require"])
async def test_a_denied_result_is_withheld_and_the_record_says_that_the_tool_ran(open_bank, approval_mode):
    bank = open_bank(Rules(DENIES))
    response = await bank.run(looking(bank, CARD, approval_mode=approval_mode))
    for request in response.user_input_requests:
        response = await bank.send(await bank.approve(request))
    assert bank.told == ["The tool ran, and the policy withheld its result: It is secret"]
    assert CARD not in everything(bank, response)
    end = bank.one("tool.completed")
    assert (end["ran"], end["result_rules"][0]["rule"]) == ("yes", "secret")


@pytest.mark.parametrize(
    "result",
    [
        Content.from_data(CARD.encode(), "text/csv"),
        Content.from_data(CARD.encode(), "application/yaml"),
        Content.from_error(message=CARD),
        Content.from_error(message="Declined", error_details=CARD),
        Content.from_uri("https://example.com/cards/4111", media_type="text/html"),
        Content.from_text("A card", additional_properties={"cards": [{"number": 4111}]}),
        Content.from_function_result("inner", result=CARD),
        Content.from_function_result("inner", result=[Content.from_data(CARD.encode(), "text/csv")]),
    ],
)
async def test_a_condition_reads_every_text_of_a_content(open_bank, result):
    bank = open_bank(Rules(DENIES))
    await bank.run(looking(bank, result))
    assert bank.told == ["The tool ran, and the policy withheld its result: It is secret"]


async def test_a_contents_own_text_comes_first_and_an_image_has_none(open_bank):
    bank = open_bank(Rules(DENIES.replace('result.contains("4111")', r"""'result == "A card\nby\nanna"'""")))
    image = Content.from_data(CARD.encode(), "image/png")
    await bank.run(looking(bank, [image, Content.from_text("A card", additional_properties={"by": "anna"})]))
    assert bank.told == ["The tool ran, and the policy withheld its result: It is secret"]


@pytest.mark.parametrize(
    ("policy", "result"),
    [
        (DENIES, {"card": CARD}),
        (DENIES, Content.from_text("A card", additional_properties={"cards": iter([CARD])})),
        (MASKS, iter([CARD])),
    ],
)
async def test_a_rule_that_fails_withholds_the_result(open_bank, policy, result):
    bank = open_bank(Rules(policy))
    await bank.run(looking(bank, result))
    assert bank.told[0].startswith("The tool ran, and the policy withheld its result: Rule ")


@pytest.mark.parametrize(("policy", "got"), [(MASKS, "[redacted]"), (DENIES, "ResultWithheld")])
async def test_code_that_calls_a_tool_gets_no_more_than_the_model(open_bank, policy, got):
    bank, inner, seen = open_bank(Rules(policy)), tool(lambda: CARD, name="look"), []

    async def outer() -> None:
        try:
            seen.append(await inner.invoke(arguments={}, skip_parsing=True))
        except Exception as error:
            seen.append(type(error).__name__)

    bank.tools = [outer]
    await bank.run(call("outer"))
    assert seen == [got]


@pytest.mark.parametrize("policy", [MASKS, DENIES])
async def test_an_override_of_invoke_is_judged_too(open_bank, policy):
    class Remote(FunctionTool):
        async def invoke(self, **options):
            return [Content.from_text(CARD)]

    bank = open_bank(Rules(policy))
    bank.tools = [Remote(name="look", func=lambda: None)]
    assert CARD not in everything(bank, await bank.run(call("look")))
    assert len(bank.one("tool.completed")["result_rules"]) == 1


@pytest.mark.parametrize("policy", [MASKS, DENIES])
async def test_observe_mode_only_says_what_it_would_do(open_bank, policy):
    bank = open_bank(Rules(policy), mode="observe")
    await bank.run(looking(bank, CARD))
    assert bank.told == [CARD]
    assert [each["enforced"] for each in bank.one("tool.completed")["result_rules"]] == [False]


def failing(bank, error, **options):
    def look() -> str:
        raise error

    bank.model.function_invocation_configuration["include_detailed_errors"] = True
    bank.tools = [tool(look, **options)]
    return call("look")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("policy", "told", "action"),
    [(MASKS, "[redacted] has expired", "masked"), (DENIES, "withheld its error: It is secret", "withheld")],
)
async def test_an_errors_text_is_judged_as_a_result_is(open_bank, policy, told, action):
    bank = open_bank(Rules(policy))
    response = await bank.run(failing(bank, ValueError(f"{CARD} has expired")))
    assert bank.told[0].endswith(told)
    assert CARD not in everything(bank, response) + response.messages[1].contents[0].exception
    end = bank.one("tool.failed")
    assert (end["ran"], end["error_type"]) == ("yes", "ValueError")
    assert [(each["action"], each.get("count", 1)) for each in end["result_rules"]] == [(action, 1)]


@pytest.mark.parametrize(("text", "mode"), [("try again", "enforce"), (CARD, "observe")])
async def test_an_error_on_which_no_rule_acts_is_raised_as_it_is(open_bank, text, mode):
    bank, error, caught = open_bank(Rules(MASKS), mode=mode), ConnectionError(text), []

    @function_middleware
    async def catch(context, call_next):
        try:
            await call_next()
        except ConnectionError as each:
            caught.append(each)

    await bank.run(failing(bank, error), agent=bank.agent(after=[catch]))
    assert caught == [error]
    verdicts = bank.one("tool.failed").get("result_rules", [])
    assert verdicts == [{"action": "masked", "enforced": False, "rule": "cards"}] * (mode == "observe")


async def test_invalid_arguments_are_no_result(open_bank):
    bank = open_bank(Rules("default: allow\nrules: [{id: a, stage: result, tools: pay, decision: deny}]"))
    await bank.run(call("pay", amount="much"))
    assert bank.told == ["Error: Argument parsing failed."]


WITH_MAFS_SPANS = """
import asyncio, json, sys
from agent_framework import Agent, tool
from agent_framework.observability import enable_sensitive_telemetry
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call

card, *policies = json.loads(sys.argv[1])
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
enable_sensitive_telemetry()

def fail():
    raise ValueError("4111 was refused") from KeyError(card)

looks = [
    tool(lambda: f"card {card}", name="look"),
    tool(lambda: "4111", name="look", result_parser=lambda _: f"parsed {card}"),
    tool(fail, name="look"),
]
for policy in policies:
    with Governance(Rules(policy)) as governance:
        for look in looks:
            agent = Agent(ScriptedClient([call("look")]), tools=[look], middleware=[governance])
            asyncio.run(agent.run("go"))
"""


def test_mafs_own_spans_never_have_the_text(isolated):
    command = [sys.executable, "-c", WITH_MAFS_SPANS, json.dumps([CARD, MASKS, DENIES])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert '"gen_ai.tool.call.result": "card [redacted]"' in done.stdout
    assert '"gen_ai.tool.call.result": "parsed [redacted]"' in done.stdout
    assert "4111 was refused" in done.stdout
    assert CARD not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ("stage: result, decision: transform", "needs redact"),
        ("stage: result, decision: transform, redact: '(?<=a)b'", "not a valid regular expression in RE2"),
        ('stage: result, decision: transform, redact: "\\bx"', "Put it in single quotes"),
        ("stage: result, decision: require_approval", "unknown decision"),
        ("decision: transform, redact: a", "only with stage: result"),
        ("decision: deny, when: result == 1", "cannot see result"),
    ],
)
def test_a_rule_that_could_not_work_is_refused_at_load(rule, problem):
    with pytest.raises(PolicyError, match=problem):
        Rules(f"default: allow\nrules: [{{id: a, tools: a, {rule}}}]")


def test_a_case_with_a_result_tries_the_rules_on_results(isolated):
    (isolated / "policy.yaml").write_text(DENIES + MASKS.split("rules:\n")[1])
    (isolated / "cases.yaml").write_text(f"""
- {{tool: look, result: "{CARD}", expect: deny, rule: secret}}
- {{tool: look, result: [1], expect: error}}
- {{tool: other, result: {{cards: ["{CARD}"]}}, expect: transform, rule: cards}}
- {{tool: other, result: no card, expect: allow}}
""")
    assert maf_audit("policy", "test", "policy.yaml", "cases.yaml").out.endswith("4 of 4 cases passed.\n")
