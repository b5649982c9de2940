"""`maf-audit policy test`."""

from pathlib import Path

import pytest

from maf_audit.policy.cases import read_cases
from tests.support.cli import maf_audit

POLICY = """\
default: deny
rules:
- {id: rude, stage: input, when: user_message == 'rude', decision: deny}
- {id: late, tools: pay, when: now.getHours('Europe/Berlin') >= 18, decision: deny}
- {id: often, tools: pay, when: counters.tool_calls >= 3, decision: require_approval}
- {id: cap, tools: pay, when: arguments.amount > facts.cap, decision: transform, set: {amount: facts.cap}}
- {id: anna, tools: pay, when: identity.user == 'anna', decision: allow}
"""
PAY = (
    "tool: pay, arguments: {amount: 5}, facts: {cap: 9}, identity: {user: anna}, now: 2026-03-02T17:00+01:00"
)


@pytest.fixture
def run(isolated):
    def run(*cases, policy=POLICY):
        Path("policy.yaml").write_text(policy)
        Path("cases.yaml").write_text("cases:\n" + "".join(f"- {{{case}}}\n" for case in cases))
        return maf_audit("policy", "test", "policy.yaml", "cases.yaml")

    return run


def test_cases_that_hold_pass_and_the_rules_that_none_reached_are_named(run):
    code, out, _ = run(
        f"{PAY}, expect: allow, rule: anna",
        f"{PAY.replace('+01:00', '')}, expect: deny, rule: late",
        f"{PAY.replace('cap: 9', 'cap: 2')}, expect: transform, set: {{amount: 2}}",
        f"{PAY}, earlier: [{{tool: pay, times: 2}}, {{tool: pay}}], expect: require_approval",
        f"{PAY}, earlier: [{{tool: pay, times: 3, identity: {{run_id: other}}}}], expect: allow",
        f"{PAY.replace('cap: 9', '')}, expect: error, rule: cap",
    )
    assert (code, out) == (0, "No case reached: rude, default\n6 of 6 cases passed.\n")


def test_each_miss_has_its_line_and_the_exit_code_is_1(run):
    code, out, _ = run(
        "input: rude, expect: allow",
        f"name: Anna pays, {PAY}, expect: allow, rule: cap",
        f"{PAY.replace('cap: 9', 'cap: 1')}, expect: transform, set: {{amount: true}}",
        f"{PAY.replace('cap: 9', '')}, expect: deny",
        "tool: other, expect: deny",
        "tool: Pay, expect: allow",
    )
    assert code == 1
    assert out.splitlines() == [
        "cases.yaml:2: rude: expected allow, got deny by rude",
        "cases.yaml:3: Anna pays: expected allow by cap, got allow by anna",
        "cases.yaml:4: pay: expected amount to be true, got 1",
        "cases.yaml:5: pay: expected deny, got an error: rule cap could not be evaluated: "
        "it reads a field that is missing",
        "cases.yaml:7: Pay: expected allow, got deny by default. No rule names the tool 'Pay'",
        "No case reached: late, often",
        "1 of 6 cases passed.",
    ]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("tool: pay", "has no expect"),
        ("tool: pay, expect: denied", "Did you mean deny?"),
        ("tool: pay, input: a, expect: deny", "either a tool or an input"),
        ("tool: pay, expect: deny, now: 02/03/2026", "now takes a time such as"),
        ("tool: pay, expect: deny, identity: {usr: a}", "Did you mean user?"),
        ("tool: pay, expect: deny, arguments: {amount: 1,000}", "no comma in a number"),
        ("tool: pay, expect: deny, arguments: {country: NO}", "put NO in quotes"),
        ("tool: pay, expect: deny, arguments: {zip: 01234}", "put 01234 in quotes"),
        ("tool: pay, expect: deny, earlier: [{tool: a, now: 2999-01-01}]", "later than its case"),
        ("tool: pay, expect: deny, earlier: [{tool: a, times: 99999999999}]", "up to 10000"),
    ],
)
def test_a_bad_case_is_a_bad_call_that_names_the_line_and_the_cause(run, case, cause):
    code, out, err = run(case)
    assert (code, out) == (2, "")
    assert "cases.yaml:2: " in err and cause in err


def test_a_file_with_no_cases_does_not_pass(run):
    assert run().code == 2


def test_values_are_typed_as_in_json_whichever_editor_saved_the_file(tmp_path):
    text = "- tool: t\n  expect: allow\n"
    text += "  arguments: {a: [1, -2.5, 1e3, True, null], b: {c: '7'}, d: 2026-03-02}\n"
    (path := tmp_path / "cases.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    [case] = read_cases(path)
    assert repr(case.question.arguments) == repr(
        {"a": [1, -2.5, 1000.0, True, None], "b": {"c": "7"}, "d": "2026-03-02"}
    )


LIMITS = """\
default: allow
rules:
- {id: cap, tools: pay, when: arguments.amount > 500, decision: transform, set: {amount: 0.1}}
limits:
- {id: daily, tools: pay, sum: arguments.amount, per: identity.user, window: day, zone: Europe/Berlin,
   max: 0.3}
- {id: hourly, tools: pay, window: 1h, max: 5, decision: require_approval}
- {id: idle, tools: other, window: 1h, max: 5}
"""


def test_earlier_calls_count_against_limits_by_key_and_window(run):
    def case(earlier, expect, amount=0.1):
        call = f"tool: pay, arguments: {{amount: {amount}}}, identity: {{user: anna}}"
        call += ", now: 2026-03-02T00:30+01:00"
        return f"{call}, earlier: [{{tool: pay, arguments: {{amount: 0.1}}, {earlier}}}], expect: {expect}"

    code, out, _ = run(
        case("times: 2", "allow"),
        case("times: 2", "transform", amount=900),
        case("times: 3, identity: {run_id: other}", "deny, rule: daily"),
        case("times: 3, identity: {user: bob}", "allow"),
        case("times: 5, now: 2026-03-01T23:59+01:00", "require_approval, rule: hourly"),
        case("times: 5, now: 2026-03-01T23:29+01:00", "allow"),
        case("times: 1", "error, rule: daily", amount=-1),
        "tool: pay, arguments: {amount: 0}, earlier: [{tool: pay}], expect: error",
        policy=LIMITS,
    )
    assert (code, out) == (0, "No case reached: idle\n8 of 8 cases passed.\n")
    checked = maf_audit("policy", "check", "policy.yaml", "--tool", "pay", "--arguments", '{"amount": 1}')
    assert "decision   deny\nrule       daily" in checked.out


def test_a_case_and_a_check_can_give_a_tools_name_on_its_mcp_server(run):
    policy = """
default: allow
rules: [{id: keep, tools: clear_stock, decision: deny}]
limits: [{id: once, tools: order, window: 1h, max: 1}]
"""
    order = "tool: shop_order, mcp_name: order"
    code, out, _ = run(
        "tool: shop_clear_stock, expect: allow",
        "tool: shop_clear_stock, mcp_name: clear_stock, expect: deny, rule: keep",
        f"{order}, earlier: [{{{order}}}], expect: deny, rule: once",
        policy=policy,
    )
    assert (code, out) == (0, "3 of 3 cases passed.\n")
    names = ("--tool", "shop_clear_stock", "--mcp-name", "clear_stock")
    assert maf_audit("policy", "check", "policy.yaml", *names, "--expect", "deny").code == 0
    assert "only with a tool" in run("input: hi, mcp_name: order, expect: allow").err
