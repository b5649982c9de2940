"""A reason that code computed may quote the call, so it is sealed."""

import pytest

from maf_audit import Decision, Rules, combine
from maf_audit.testing import call
from tests.support.cli import maf_audit
from tests.support.stores import bodies

QUOTE = "the account ending 0532013000"


def quoting(question):
    return Decision.deny(f"Not to {QUOTE}", rule="blocked")


@pytest.mark.parametrize("role", ["policy", "shadow"])
async def test_it_is_in_no_record_or_span_until_it_is_unsealed_and_can_be_forgotten(open_bank, role):
    bank = open_bank(**{role: quoting})
    with bank.governance.scope(user="anna"):
        await bank.run(call("pay", amount=5))
    data = bank.data("tool.")[0]
    assert data["decision" if role == "policy" else "shadow"]["rule"] == "blocked"
    assert (QUOTE in bank.told[0]) == (role == "policy")
    spans = [dict(span.attributes) for span in bank.evidence.spans]
    assert QUOTE not in str([bodies("audit.db"), spans])

    explain = ("explain", "session-1", "--log", "audit.db")
    assert "reason: (sealed)" in maf_audit(*explain).out
    assert QUOTE in maf_audit(*explain, "--unseal").out
    maf_audit("forget", "--user", "anna", "--actor", "ops", "--log", "audit.db")
    assert "reason: (erased)" in maf_audit(*explain, "--unseal").out


@pytest.mark.parametrize(("tools", "reason"), [("pay", f"Not to {QUOTE}"), ("wire", None)])
async def test_a_policy_may_ask_for_it_in_clear(open_bank, tools, reason):
    bank = open_bank(combine(quoting, Rules(f"default: allow\nrecord: [{{tools: {tools}, reason: clear}}]")))
    await bank.run(call("pay", amount=5))
    assert bank.one("tool.denied")["decision"].get("reason") == reason


async def test_an_approver_is_shown_it(open_bank):
    bank = open_bank(lambda question: Decision.require_approval(QUOTE))
    await bank.ask(call("pay", amount=5))
    [request] = await bank.governance.requests()
    assert request.reason == QUOTE and QUOTE not in str(bodies("audit.db"))
