"""`maf-audit demo`."""

from maf_audit import AuditLog
from tests.support.cli import demo, maf_audit
from tests.support.stores import bodies


def test_it_can_be_run_again_and_its_hints_work(isolated):
    for _ in range(2):
        shown = demo("--log", "demo.db")
        assert shown.code == 0
    assert "order = 8, amount = 900; approval required" in shown.out
    assert "it read seen.customer_data, from a call of get_customer" in shown.out
    hints = [line.split()[1:] for line in shown.out.splitlines() if line.startswith("  maf-audit ")]
    assert [maf_audit(*hint).code for hint in hints] == [0, 0, 0]


def test_it_keeps_out_of_a_real_log(isolated):
    with AuditLog() as audit:
        audit.log("app.started")
    shown = demo()
    assert (shown.code, "holds real records" in shown.err) == (2, True)
    assert len(bodies(".maf-audit/audit.db")) == 1
