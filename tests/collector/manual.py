"""The queries that the docs and the dashboard offer."""

import json
import re

from tests.support.programs import CONFIGS

DOCS = CONFIGS.parent / "docs"


def _fenced(language):
    """The lines, comments aside, of the code blocks in `language`."""
    pages = [CONFIGS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
    text = "\n".join(page.read_text() for page in pages)
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [
        line for block in blocks for line in block.splitlines() if line and not line.startswith(("#", "//"))
    ]


def jaeger_searches():
    return [dict(pair.split("=", 1) for pair in line.split()) for line in _fenced("logfmt")]


def alerts():
    return _fenced("promql")


def dashboard():
    return json.loads((CONFIGS / "grafana" / "dashboards" / "maf-audit.json").read_text())


def dashboard_targets(datasource):
    panels = dashboard()["panels"]
    return [
        target for panel in panels if panel["datasource"]["type"] == datasource for target in panel["targets"]
    ]


def traceql_queries():
    return _fenced("traceql") + [target["query"] for target in dashboard_targets("tempo")]
