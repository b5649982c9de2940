"""`opentelemetry-instrument python app.py`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from maf_audit.evidence.facts import Workflow
from tests.support.stores import records, verified

RULES = "default: deny\nrules:\n  - {id: small, tools: pay, when: arguments.amount < 100, decision: allow}\n"


@pytest.fixture
def run_app(isolated, monkeypatch):
    def run_app(rules):
        Path("policy.yaml").write_text(rules)
        monkeypatch.setenv("MAF_AUDIT_POLICY", "policy.yaml")
        monkeypatch.setenv("MAF_AUDIT_LOG", "audit.db")
        command = Path(sys.executable).with_name("opentelemetry-instrument")
        app = Path(__file__).with_name("app.py")
        return subprocess.run([command, sys.executable, app], capture_output=True, text=True, timeout=90)

    return run_app


def test_it_governs_an_unchanged_app_and_uses_the_apps_own_provider(run_app):
    app = run_app(RULES)
    assert app.returncode == 0, app.stderr
    *effects, spans = app.stdout.splitlines()
    assert effects == ["paid 5", "paid 5"]
    assert "Overriding" not in app.stderr

    log = records("audit.db")[1:]
    run = ["run.started", "tool.started", "tool.completed", "tool.denied", "run.finished"]
    assert [record.event for record in log] == [
        "run.started",
        *run,
        "run.finished",
    ] * 2  # the workflow's run, round its agent's
    assert {record.span_id: record.span.name for record in log}.items() <= json.loads(spans).items()
    assert {record.service for record in log} == {"shop"}
    assert [record.data.workflow for record in log] == [
        Workflow(),
        *[Workflow(executor="payer")] * 5,
        Workflow(),
        *[Workflow(name="payroll")] * 7,
    ]
    assert verified("audit.db").signed == 15


def test_a_policy_that_cannot_be_loaded_stops_the_agents(run_app):
    app = run_app(RULES.replace("decision", "decison"))
    assert (app.returncode, app.stdout) == (1, "")
    assert "policy.yaml:3" in app.stderr
