"""`record:` in a policy file."""

import pytest

from maf_audit import PolicyError, Rules, combine
from maf_audit.policy.judge import Judge
from maf_audit.policy.recording import names_for


def rules(*entries):
    return Rules("default: allow\nrecord:\n" + "".join(f"  - {entry}\n" for entry in entries), "p.yaml")


def test_every_entry_that_covers_a_tool_counts_and_sealing_wins():
    one = rules("{tools: 'pay_*', clear: [amount, payee, payer.country]}", "{tools: other, clear: x}")
    two = rules("{tools: pay_claim, sealed: [payee.iban, payer]}")
    recording = Judge(combine(one, lambda call: None, two), 5).recording
    assert names_for(recording, "pay_claim") == {
        "amount": False,
        "payer.country": False,
        **dict.fromkeys(["payee", "payee.iban", "payer"], True),
    }
    assert names_for(recording, "pay_fee") == dict.fromkeys(["amount", "payee", "payer.country"], False)
    assert names_for(recording, "search") == {}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{clear: [amount]}", "this entry has no tools"),
        ("{tools: pay}", "names 1 to 32 arguments"),
        (f"{{tools: pay, clear: [{', '.join(f'a{n}' for n in range(33))}]}}", "names 1 to 32 arguments"),
        ("{tools: pay, seald: [iban]}", "Did you mean sealed"),
        ("{tools: pay, clear: 'amount, currency'}", r"Write several as \[one, two\]"),
        ("{tools: pay, clear: ['*']}", "is no argument's name"),
        ("{tools: pay, clear: [iban], sealed: [iban]}", "iban in clear would disclose iban"),
        ("{tools: pay, clear: [payee], sealed: [payee.iban]}", "payee in clear would disclose payee.iban"),
    ],
)
def test_a_mistake_is_refused_with_its_line(entry, message):
    with pytest.raises(PolicyError, match=f"p.yaml:3: .*{message}"):
        rules(entry)


def test_a_name_written_as_in_a_condition_is_warned_of(caplog):
    rules("{tools: pay, clear: [arguments.amount]}")
    assert "clear takes amount, and not arguments.amount" in caplog.text
