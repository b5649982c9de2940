"""`maf-audit export`."""

import csv
import io
import json
import os
import re
import subprocess
from datetime import datetime

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Verdict
from maf_audit.evidence.site import untraced
from tests.export.logs import bodies
from tests.support import programs
from tests.support.cli import COMMAND, maf_audit

AWKWARD = {"text": 'é \u2028 \U0001f600 \x1b[31m \x9b " , \r\n', "big": 2**63, "float": 1e-7}


def export(log, *options):
    return maf_audit("export", "--log", log.location, *options)


def test_json_lines_are_the_stored_bytes_in_index_order(log):
    log.calls(2).log("note", data=AWKWARD)

    result = export(log)

    assert (result.code, result.err) == (0, "")
    assert result.out.encode() == b"".join(body + b"\n" for body in bodies(log.location))
    assert len(bodies(log.location)) == 5


def test_an_export_of_an_export_is_the_same(log, tmp_path):
    first = export(log.calls(2)).out
    (tmp_path / "copy.jsonl").write_bytes(first.encode())

    assert maf_audit("export", "--log", tmp_path / "copy.jsonl").out == first


def test_cloud_events_are_valid_and_hold_the_record_byte_for_byte(log):
    log.calls(1).log("invoice sent", data=AWKWARD)

    lines = export(log, "--format", "cloudevents").out.encode().splitlines()

    origin = log.checkpoint().split("\n")[0]
    events = [JSONFormat().read(CloudEvent, line) for line in lines]
    assert [(event.get_type(), event.get_subject()) for event in events] == [
        ("maf_audit.tool.started", "refund"),
        ("maf_audit.tool.completed", "refund"),
        ("maf_audit.invoice sent", None),
    ]
    for index, (event, line, body) in enumerate(zip(events, lines, bodies(log.location), strict=True)):
        record = json.loads(body)
        assert (event.get_id(), event.get_source(), event.get_data()) == (record["id"], origin, record)
        assert event.get_time() == datetime.fromisoformat(record["time"])
        assert int(event.get_extension("sequence")) == index
        assert line.endswith(b'"data":' + body + b"}")


def test_csv_has_a_row_for_each_record(log):
    log.calls(1).log("note", data=AWKWARD)

    start, end, note = csv.DictReader(io.StringIO(export(log, "--format", "csv").out, newline=""))

    wanted = {"index": "0", "event": "tool.started", "tool": "refund", "outcome": "allow", "rule": "small"}
    assert wanted.items() <= start.items()
    assert (start["call_id"], start["session_id"], start["ran"], end["ran"]) == (
        "call_0",
        "session-1",
        "",
        "yes",
    )
    assert json.loads(note["data"]) == AWKWARD


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_cell_is_a_formula_whichever_delimiter_the_spreadsheet_assumes(log, delimiter):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "  =1+1", 'a;=1+1;"=2', "a,=1+1", '"=1+1']
    for formula in formulas:
        log.log(formula, session_id=formula, data={formula: formula})
        log.start(formula)

    text = export(log, "--format", "csv").out

    cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
    assert [cell for cell in cells if re.match(r"\s*[-=+@]", cell)] == []
    assert text.count("'=1+1") >= 4


def test_a_hole_in_the_log_is_named_since_it_renumbers_the_export(log):
    log.calls(2).edit("DELETE FROM maf_audit_records WHERE idx = 1")

    result = export(log)

    assert (result.code, len(result.out.splitlines())) == (1, 3)
    assert "expected record 1, and found record 2" in result.err


@pytest.mark.parametrize("form", ["csv", "cloudevents"])
def test_a_damaged_record_is_named_and_the_rest_are_exported(log, form):
    log.calls(2).edit("UPDATE maf_audit_records SET body = x'ff' WHERE idx = 1")

    result = export(log, "--format", form)

    assert (result.code, sum("refund" in line for line in result.out.splitlines())) == (1, 3)
    assert "record 1 is not a record" in result.err


def test_a_missing_log_is_not_made(tmp_path):
    result = maf_audit("export", "--log", tmp_path / "none.db")

    assert (result.code, list(tmp_path.iterdir())) == (2, [])


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_no_control_characters(log):
    log.log("note", data={"text": "\x9b31m\u202e"})
    screen, terminal = os.openpty()
    command = [*COMMAND, "export", "--log", log.location]

    subprocess.run(command, stdout=terminal, check=True, timeout=60)

    os.close(terminal)
    with os.fdopen(screen, "rb", 0) as shown:
        assert rb"\x9b31m\u202e" in shown.read(4096)


def test_the_manuals_duckdb_query_counts_the_denials(log, tmp_path, monkeypatch):
    for tool, rule in [("pay", "cap"), ("close", None), ("pay", "cap")]:
        decision = Verdict("deny", True, False, "policy", rule)
        log.write(untraced(Event.TOOL_DENIED, Facts(tool=tool, decision=decision, gaps={})))
    log.calls(1).log("note", data={"tool": ["not", "text"], "decision": 1})
    monkeypatch.chdir(tmp_path)
    pruned = '{"pruned":"' + "A" * 43 + '="}\n'
    (tmp_path / "audit.jsonl").write_text(pruned + maf_audit("export", "--log", log.location).out)
    page = (programs.CONFIGS.parent / "docs/export.md").read_text()

    exec(re.search(r"```python\n(import duckdb.*?)```", page, re.DOTALL)[1], names := {})

    assert names["denials"] == [("pay", "cap", 2), ("close", None, 1)]
