"""What `policy check` finds, what it must not claim, and why a call fell to the default."""

import datetime
import itertools
import json
import random
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from maf_audit import Rules, ToolCall
from maf_audit.evidence.stamps import now
from maf_audit.policy.rules import RuleError
from maf_audit.testing import call
from maf_audit.trial.check import findings
from tests.support.cli import maf_audit


def policy(*rules):
    """Each is `tools` and `when`. Rule N is on line N + 3."""
    lines = (
        json.dumps({"id": f"r{n}", "tools": tools, "decision": "allow", **({"when": when} if when else {})})
        for n, (tools, when) in enumerate(rules)
    )
    return "default: deny\nrules:\n" + "".join(f"- {line}\n" for line in lines)


def found(*rules):
    return [message for _, message in findings(Rules(policy(*rules)), None)]


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("true", "always true"),
        ("1 > 2", "always false"),
        ("arguments.n > 100 && arguments.n < 50", "always false"),
        ('arguments.c != "EUR" || arguments.c != "USD"', "always true"),
        ('now.getHours("UTC") < 9 && now.getHours("UTC") >= 18', "always false"),
        ("counters.calls >= 0", "always true"),
        ('tool == "other"', "always false"),
        ("has(arguments.n) || !has(arguments.n)", "always true"),
        ("arguments.n > 5 || true", "always true"),
        ("arguments.n in []", "always false"),
        ('counters.calls == "3" || has(arguments.n)', 'whose type is number, with the text "3"'),
        ("arguments.n > 1 && arguments.n < 2", None),
        ("arguments.n >= 0", None),
        ("arguments.a > 5 && arguments.b < 5", None),
        ('now.getHours("UTC") < 9 && now.getHours("Asia/Tokyo") >= 12', None),
        ("arguments.all.exists(tool, tool == 5)", None),
    ],
)
def test_a_condition_that_cannot_work_is_named(when, expected):
    messages = found(("pay", when))
    assert [expected in each for each in messages] == ([True] if expected else []), messages


@pytest.mark.parametrize(
    ("rules", "hidden_by"),
    [
        ([("*", None), ("pay", "arguments.n > 1")], "r0 (line 3)"),
        ([("get_*", None), ("get_user_*", None)], "r0 (line 3)"),
        ([("pay", "arguments.n <= 100"), ("pay", "50 >= arguments.n && has(arguments.m)")], "r0 (line 3)"),
        (
            [("pay", "arguments.n <= 9"), ("pay", "arguments.n > 9"), ("pay", None)],
            "r0 (line 3) and r1 (line 4)",
        ),
        ([("a", None), ("b", None), (["a", "b"], None)], "r0 (line 3) and r1 (line 4)"),
        ([("pay", "arguments.n <= 50"), ("pay", "arguments.n <= 100")], None),
        ([("pay", None), (["pay", "wire"], None)], None),
        ([("*", None), ("handoff_to_billing", None)], None),
        ([("get_?", None), ("get_*", None)], None),
    ],
)
def test_a_rule_that_earlier_ones_hide_is_named(rules, hidden_by):
    expected = f"rule r{len(rules) - 1} is never reached: it is hidden by {hidden_by}"
    assert found(*rules) == ([expected] if hidden_by else [])


def test_no_rule_that_is_called_hidden_or_always_false_ever_decides():
    rng = random.Random(0)
    atoms = [
        "N > 1",
        "N <= 2",
        "N == 2",
        "N != null",
        'N in [1, "a"]',
        "has(N)",
        "N == true",
        "N < 1.5",
        'N < "b"',
    ]

    def condition():
        one, other = (rng.choice(["", "!"]) + f"({each})" for each in rng.sample(atoms, 2))
        return f"{one} {rng.choice(['&&', '||'])} {other}".replace("N", "arguments.n")

    claims = 0
    for _ in range(25):
        rules = Rules(policy(*(("pay", condition()) for _ in range(4))))
        dead = {each.split()[1] for _, each in findings(rules, None) if "always true" not in each}
        claims += len(dead)
        for arguments in itertools.chain(
            [{}], ({"n": n} for n in (0, 1, 1.2, 1.7, 2, 3, "a", "c", None, True))
        ):
            try:
                assert rules(ToolCall(tool="pay", arguments=arguments)).rule not in dead, (
                    rules.text,
                    arguments,
                )
            except RuleError:
                continue
    assert claims > 10


class Payee(BaseModel):
    iban: str


def refund(amount: int, price: Decimal, payee: Payee, due: datetime.datetime, extra: dict, code: str) -> str:
    return "refunded"


async def test_with_a_log_it_names_tools_counters_arguments_and_types(open_bank):
    bank = open_bank()
    bank.tools.append(refund)
    await bank.run()
    Path("p.yaml").write_text(
        policy(
            ("refnd", None),
            ("pay", "counters.by_tool.wires > 0"),
            ("refund", "arguments.ammount > 5"),
            ("refund", 'arguments.payee.IBAN == "x"'),
            ("refund", 'arguments.amount == "5"'),
            ("refund", 'arguments.amount.startsWith("5")'),
            ("refund", 'arguments.due > "2026"'),
            ("refund", "arguments.price > 5 && arguments.extra.any == 1 && arguments.amount < 1.5"),
            ("*", 'has(arguments.code) && arguments.code in ["a"] && arguments.code != null'),
        )
        + "limits: [{id: cap, tools: wire, sum: arguments.sum, window: day, max: 1}]\n"
    )
    code, out, _ = maf_audit("policy", "check", "p.yaml", "--log", "audit.db")
    assert (code, out.splitlines()[1:]) == (
        0,
        [
            "p.yaml:3: rule r0 names the tool refnd, which no agent in the log has. The nearest is refund",
            "p.yaml:4: rule r1 counts the tool wires, which no agent in the log has. The nearest is wire",
            "p.yaml:5: rule r2 names the argument ammount, which refund does not have. The nearest is amount",
            "p.yaml:6: rule r3 names the argument payee.IBAN, which refund does not have. "
            "The nearest is iban",
            'p.yaml:7: rule r4 compares arguments.amount, whose type is number, with the text "5"',
            "p.yaml:8: rule r5 calls startsWith on arguments.amount, whose type is number",
            'p.yaml:9: rule r6 compares arguments.due, whose type is timestamp, with the text "2026"',
            "p.yaml:12: limit cap names the argument sum, which wire does not have. The nearest is amount",
        ],
    )
    assert maf_audit("policy", "check", "p.yaml", "--strict").code == 0
    Path("log.jsonl").write_text(maf_audit("export", "--log", "audit.db").out)
    maf_audit("prune", "--before", "2100-01-01", "--actor", "ops", "--force", "--log", "audit.db")
    for log in ("log.jsonl", "audit.db"):
        assert maf_audit("policy", "check", "p.yaml", "--strict", "--log", log)[:2] == (1, out)


async def test_a_log_that_describes_no_tool_says_so_and_finds_nothing(open_bank):
    open_bank()
    Path("p.yaml").write_text(policy(("pay", "arguments.n > 1")))
    code, _, err = maf_audit("policy", "check", "p.yaml", "--strict", "--log", "audit.db")
    assert (code, "no tool's name was checked" in err) == (0, True)


async def test_a_call_that_fell_to_the_default_lists_the_rules_that_did_not_hold(open_bank):
    text = policy(("pay", "arguments.amount < 10"), ("wire", None), ("p*", 'identity.user == "anna"'))
    bank = open_bank(Rules(text))
    await bank.run(call("pay", amount=50), call("pay", amount=5))
    Path("p.yaml").write_text(text)
    Path("log.jsonl").write_text(maf_audit("export", "--log", "audit.db").out)

    for command in (
        ("explain", "session-1", "--log", "audit.db"),
        ("explain", "session-1", "--log", "log.jsonl"),
        ("policy", "check", "p.yaml", "--tool", "pay", "--arguments", '{"amount": 50}'),
    ):
        lines = [
            line.partition("rule ")[2] for line in maf_audit(*command).out.splitlines() if "not hold" in line
        ]
        assert lines == ["r0 did not hold: arguments.amount < 10", 'r2 did not hold: identity.user == "anna"']


async def test_an_export_whose_descriptions_were_pruned_does_not_call_a_tool_unknown(open_bank):
    bank = open_bank()
    await bank.run()
    before = now()
    bank.tools.append(refund)
    await bank.run()
    maf_audit("prune", "--before", before, "--force", "--actor", "ops", "--log", "audit.db")
    maf_audit("export", "--output", "log.jsonl", "--log", "audit.db")
    Path("p.yaml").write_text(policy(("wire", None)))
    code, _, err = maf_audit("policy", "check", "p.yaml", "--strict", "--log", "log.jsonl")
    assert (code, "no tool's name was checked" in err) == (0, True)
