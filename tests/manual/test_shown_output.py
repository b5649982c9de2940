"""The README's first screen and the audit page show what the code really does."""

import re
import shlex
import shutil

from agent_framework import Agent, AgentSession

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call
from tests.manual.test_pages import FENCE, ROOT
from tests.support.cli import demo, maf_audit


def blocks(page, language):
    found = FENCE.findall((ROOT / page).read_text(encoding="utf-8"))
    return [text for each, text in found if each == language]


def assert_shown(lines, printed):
    """Each line is in the output, in order. `...` stands for any text."""
    remaining = iter(printed.splitlines())
    for line in lines:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.search(pattern, each) for each in remaining), f"{line}\nis not in\n{printed}"


async def test_the_one_line_governs_an_agent(isolated):
    shutil.copy(ROOT / "examples/policy.yaml", isolated)
    paid = []

    def refund(order: str, amount: int) -> None:
        paid.append(amount)

    client = ScriptedClient([call("refund", order="7", amount=40), call("refund", order="8", amount=900)])
    names = {"Agent": Agent, "Governance": Governance, "Rules": Rules, "client": client, "refund": refund}
    [line] = blocks("README.md", "py")
    exec(line, names)
    with names["agent"].middleware[0]:
        result = await names["agent"].run("Refund both", session=AgentSession())

    assert (paid, len(result.user_input_requests)) == ([40], 1)


def test_the_readmes_trace_and_the_audit_page_are_the_demos(isolated):
    [trace] = blocks("README.md", "text")
    assert_shown(re.sub(" {2,}", " ...", trace).splitlines(), demo().out)

    script = "".join(blocks("docs/audit.md", "sh")).replace("\\\n", "")
    printed = ""
    for command in re.findall(
        r"^maf-audit ((?:key|checkpoint|export|explain|calls) .*)", script, re.MULTILINE
    ):
        result = maf_audit(*shlex.split(command))
        printed += result.out + result.err
    assert_shown("".join(blocks("docs/audit.md", "text")).splitlines(), printed)
