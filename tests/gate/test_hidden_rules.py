"""`Rules` inside a function: what only `Governance` can enforce must not silently lapse."""

import pytest

from maf_audit import Decision, Rules, combine
from maf_audit.testing import call

LIMIT = "limits: [{id: once, tools: pay, window: 1h, max: 1}]"
REMEMBER = "remember: [{id: paid, tools: pay}]"
ON_RESULTS = "rules: [{id: hide, stage: result, tools: pay, decision: deny}]"


def plain(rules):
    return lambda asked: rules(asked)


def asynchronous(rules):
    async def policy(asked):
        return rules(asked)

    return policy


@pytest.mark.parametrize("wrap", [plain, asynchronous])
@pytest.mark.parametrize("section", [LIMIT, REMEMBER, ON_RESULTS])
async def test_a_function_that_hides_such_rules_denies_and_says_what_to_do(open_bank, section, wrap):
    bank = open_bank(wrap(Rules(f"default: allow\n{section}")))
    await bank.run(call("pay", amount=1))
    assert (bank.effects, bank.one("tool.denied")["decision"]["source"]) == ([], "policy_error")
    assert "Use combine" in bank.told[0]


async def test_a_function_may_call_plain_rules(open_bank):
    bank = open_bank(plain(Rules("default: allow")))
    await bank.run(call("pay", amount=1))
    assert bank.effects == [("pay", 1)]


async def test_combined_rules_keep_their_limit(open_bank):
    rules = Rules(f"default: allow\n{LIMIT}")
    bank = open_bank(combine(rules, plain(rules), lambda _: Decision.allow()))
    await bank.run(call("pay", amount=1), call("pay", amount=2))
    assert (bank.effects, bank.one("tool.denied")["decision"]["rule"]) == ([("pay", 1)], "once")
