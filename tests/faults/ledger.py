"""What really happened, kept apart from the log, and the promises that must hold between the two."""

from collections import Counter
from pathlib import Path

from maf_audit import AuditLog
from tests.support.stores import records, verified

_LEDGER = Path("ledger")


def note(what, order):
    """`what` is a tool that ran, or something that the caller was told."""
    with _LEDGER.open("ab", buffering=0) as ledger:  # one appending write, so processes can share it
        ledger.write(f"{what} {order}\n".encode())


def orders(what):
    lines = _LEDGER.read_text().splitlines() if _LEDGER.exists() else []
    return Counter(order for kind, order in map(str.split, lines) if kind == what)


def check_promises(location):
    """Returns the records. Each order has a session of its own, by which its records are found."""
    log = records(location)
    assert len({record.id for record in log}) == len(log), "a record was written twice"

    def count(event, tool=None, ran=None):
        return Counter(
            record.session_id
            for record in log
            if record.event.startswith(event) and record.data.tool == tool and record.data.ran == ran
        )

    for tool in ("charge", "ship", "refund"):
        effects, starts = orders(tool), count("tool.started", tool)
        assert not effects - starts, f"{tool} ran with no start record"
        assert not count("tool.", tool, "yes") - effects, f"the log says that {tool} ran, and it did not"
        assert not effects - (starts - count("tool.", tool, "no")), f"the log denies that {tool} ran"

    refunds = count("tool.started", "refund")
    assert set(refunds.values()) <= {1}, "an approval was used twice"
    assert not refunds - count("approval.granted", "refund"), "a refund started with no grant"
    assert not orders("asked") - count("approval.requested", "refund"), "a request was shown and not kept"

    for ends in (count("run.finished"), *(count("tool.completed", t, "yes") for t in ("charge", "ship"))):
        assert not orders("sold") - ends, "a run returned before its records were durable"
    assert not orders("safe_to_retry") & (orders("charge") + orders("ship")), "tool_ran was wrongly False"

    verified(location)
    with AuditLog(location, timeout=30) as audit:
        audit.log("app.after_the_fault")
    after = verified(location)
    assert after.signed == after.records > len(log)
    return log
