"""docs/reference/attributes.md lists what the code emits, no more and no less."""

import re
from itertools import product

from opentelemetry.sdk.metrics.export import Gauge, Histogram, Sum

from maf_audit.evidence.facts import Agent, Approval, Facts, Verdict
from maf_audit.evidence.site import span_name
from maf_audit.telemetry import UNRECORDED
from tests.collector import contract, manual

PAGE = (manual.DOCS / "reference/attributes.md").read_text()


def rows(heading):
    """The cells of each table row in a section."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = (line for line in section.splitlines() if line.startswith("| `"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_attributes_and_their_types():
    listed = [(name, kind) for names, kind, _ in rows("Attributes") for name in code(names)]

    emitted = {(contract.numberless(name), kind) for name, kind in contract.SPAN_ATTRIBUTES.items()}
    assert sorted(listed) == sorted(emitted)


def test_metrics_with_their_instruments_units_and_labels():
    listed = {
        code(name)[0]: (kind, code(unit)[0], set(code(labels)))
        for name, kind, unit, labels, _ in rows("Metrics")
    }

    kinds = {Sum: "counter", Histogram: "histogram", Gauge: "gauge"}
    assert listed == {
        name: (kinds[type(metric.data)], metric.unit, contract.LABELS[name])
        for name, metric in contract.METRICS.items()
    }


def test_span_names():
    def name(event, **facts):
        return span_name(event, Facts(tool="TOOL", agent=Agent(name="AGENT"), gaps={}, **facts))

    verdicts = product(("allow", "deny", "require_approval"), (True, False), (True, False), ["policy"])
    made = {
        name(event, decision=Verdict(*verdict), approval=Approval(grant_record=grant))
        for verdict, event, grant in product(verdicts, ("run.started", "tool.started"), (None, "grant"))
    }
    made |= {name(event) for event in ("approval.granted", "approval.rejected", "EVENT")} | {UNRECORDED}

    assert {name for names, _ in rows("Spans") for name in code(names)} == made
