"""docs/walkthrough.md, typed into one shell in an empty folder, beside a real Collector and Jaeger."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.manual.test_pages import FENCE, WALKTHROUGH
from tests.support.servers import Collector, wait_for
from tests.support.stack import COLLECTOR

NEXT_BLOCK = "--- next block ---"


@pytest.fixture(scope="module")
def walked(jaeger, tmp_path_factory):
    """The page with this Collector's port in it, and what each of its `sh` blocks printed."""
    folder = tmp_path_factory.mktemp("claims")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAF_AUDIT_", "OTEL_"))}
    env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}", "no_proxy": "127.0.0.1"}
    with Collector(sink=folder / "sink", viewer=jaeger.otlp) as collector:
        page = WALKTHROUGH.read_text(encoding="utf-8")
        assert COLLECTOR["MAF_AUDIT_OTLP_HTTP"] in page
        page = page.replace(COLLECTOR["MAF_AUDIT_OTLP_HTTP"], collector.http)
        commands = [text for language, text in FENCE.findall(page) if language == "sh"]
        script = "exec 2>&1\n" + f"echo '{NEXT_BLOCK}'\n".join(commands)
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script], cwd=folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout
        yield SimpleNamespace(page=page, outputs=done.stdout.split(NEXT_BLOCK + "\n"))


def test_each_step_prints_what_the_page_shows(walked):
    """A `text` block has some of the lines of the `sh` block before it, in order, with `...` for the rest."""
    outputs, checked = iter(walked.outputs), 0
    for language, text in FENCE.findall(walked.page):
        if language == "sh":
            output = next(outputs)
        elif language == "text":
            printed, checked = iter(output.splitlines()), checked + 1
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert any(re.fullmatch(pattern, each) for each in printed), f"{line}\nis not in\n{output}"
    assert checked == len(walked.outputs) - 1  # all but the `export`


def test_it_pays_once_and_warns_of_nothing(walked):
    printed = "".join(walked.outputs)

    assert printed.count("Paid 12000") == 1
    assert not re.search("Warning|Traceback|not sent", printed)


def test_jaeger_shows_the_spans_that_the_page_lists_and_their_links_lead_to_each_other(walked, jaeger):
    service, tag, value = re.search(r"service `(\w+)`, .* tag `(.+)=(.+)`", walked.page).groups()
    listed = re.findall(r"^\| `(.+?)`", walked.page, re.MULTILINE)

    def found():
        spans = (span for trace in jaeger.search(service, {tag: value}) for span in trace["spans"])
        tagged = [span for span in spans if (tag, value) in ((t["key"], t["value"]) for t in span["tags"])]
        return len(tagged) >= len(listed) and sorted(tagged, key=lambda span: span["startTime"])

    spans = wait_for(found)
    assert [span["operationName"] for span in spans] == listed
    request, mia, max_, grant, payment, _ = spans
    for span, earlier in ((grant, (mia, max_)), (payment, (request, grant))):
        assert {each["spanID"] for each in earlier} <= {each["spanID"] for each in span["references"]}
