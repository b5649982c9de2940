"""TraceQL queries are checked with Grafana's grammar; no Tempo runs them."""

import json
import re
import subprocess
from typing import get_args

import pytest

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Source
from tests.collector import contract, manual
from tests.support import programs

PRINT_THE_INVALID = """
import { parser } from "@grafana/lezer-traceql";
const strict = parser.configure({ strict: true });
const fails = (query) => { try { strict.parse(query); return false; } catch { return true; } };
console.log(JSON.stringify(JSON.parse(process.argv[1]).filter(fails)));
"""


def invalid(queries):
    command = [programs.node(), "--input-type=module", "-e", PRINT_THE_INVALID, json.dumps(queries)]
    folder = programs.traceql_grammar().parent
    return json.loads(
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, timeout=60).stdout
    )


def test_every_query_parses():
    queries = manual.traceql_queries()

    assert len(queries) >= 6
    assert invalid(queries) == []


def test_the_grammar_refuses_broken_queries():
    broken = ['{ span.a = "b"', '{ span.a == "b" }', '{ link:nothing = "b" }', "{ } | select(", '{ a = "b" }']

    assert invalid(['{ span.a = "b" }', *broken]) == broken


def test_queries_name_only_attributes_that_are_emitted():
    text = "\n".join(manual.traceql_queries())
    names = set(re.findall(r"\bspan\.([\w.]+)", text)) | {
        name for tags in manual.jaeger_searches() for name in tags
    }

    assert "gen_ai.tool.call.id" in names
    ours = {name for name in names if not name.startswith(("maf_audit.argument.", "maf_audit.asked."))}
    assert ours <= contract.SPAN_ATTRIBUTES.keys()
    assert set(re.findall(r"\bresource\.([\w.]+)", text)) <= contract.RESOURCE_ATTRIBUTES


@pytest.mark.parametrize(
    ("name", "values"),
    [("maf_audit.event", set(Event)), ("maf_audit.decision.source", set(get_args(Source)))],
)
def test_queries_name_only_events_and_sources_that_exist(name, values):
    compared = re.findall(rf'span\.{name} =~? "([^"]+)"', "\n".join(manual.traceql_queries()))
    searched = [tags[name] for tags in manual.jaeger_searches() if name in tags]

    assert compared and searched
    assert {value for each in compared + searched for value in each.split("|")} <= values
