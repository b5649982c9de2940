"""A later MAF, played by an edited copy of the one that is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import agent_framework
import pytest

from maf_audit import Governance
from maf_audit.maf import undocumented

ROOT = Path(__file__).parents[2]

APP = """
import asyncio, sys
from agent_framework import Agent
from maf_audit import MafAuditError

def pay(amount: int) -> str:
    print("paid", amount)
    return "paid"

def policy(asked):
    from maf_audit import Decision
    return Decision.allow() if asked.arguments["amount"] < 100 else Decision.deny("Too much")

async def main():
    if "instrumented" in sys.argv:
        from maf_audit.instrumentor import MafAuditInstrumentor
        MafAuditInstrumentor().instrument()
        await Agent(client=object(), tools=[pay]).run("go")
    from maf_audit import Governance
    from maf_audit.testing import ScriptedClient, call
    model = ScriptedClient([call("pay", amount=500), call("pay", amount=5)])
    await Agent(client=model, tools=[pay], middleware=[Governance(policy)]).run("go")

try:
    asyncio.run(main())
except MafAuditError as error:
    print(error)
"""
THE_LOOPS_INVOKE = r"await tool\.invoke\(\s+arguments=context_obj\.arguments,[^)]*\)"


def run_on_a_copy(folder, old, new, *arguments, version="1.99.0"):
    """What the application prints, on a MAF in whose tool loop `new` has replaced the pattern `old`."""
    copy = shutil.copytree(Path(agent_framework.__file__).parent, folder / "later/agent_framework")
    with (copy / "__init__.py").open("a") as file:
        file.write(f"\n__version__ = {version!r}\n")
    edited, count = re.subn(old, new, (copy / "_tools.py").read_text())
    assert count
    (copy / "_tools.py").write_text(edited)
    env = os.environ | {"PYTHONPATH": str(copy.parent)}
    done = subprocess.run([sys.executable, "-c", APP, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_later_version_that_works_as_before_is_governed(isolated):
    assert run_on_a_copy(isolated, "_unordered_token", "_set_token") == "paid 5\n"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (r"\b_PreparedArgumentsState\b", "_Prepared", "no agent_framework._tools._PreparedArgumentsState"),
        ("_prepare_context_arguments", "_prepare_once", "FunctionTool._prepare_context_arguments"),
        (THE_LOOPS_INVOKE, "tool.func(**context_obj.arguments)", "goes round FunctionTool.invoke"),
        ('"function_call_occurrence_id"', '"occurrence"', "each call with its IDs"),
        (r"== prepared_state\.token", "is None", "the very arguments that were judged"),
        ("was rejected by user", "was declined", "tells of a rejection in another way"),
        (r"except \(MiddlewareFailure, (User\w+)\)", r"except \1", "does not reach the caller"),
    ],
)
def test_one_that_does_not_is_refused_with_the_cause(isolated, old, new, cause):
    [said] = run_on_a_copy(isolated, old, new).splitlines()
    assert said.startswith("maf-audit cannot govern agent-framework-core 1.99.0: ")
    assert cause in said and "agent-framework-core==" in said


@pytest.mark.parametrize(
    ("old", "new"), [("_prepare_context_arguments", "_prepare_once"), (THE_LOOPS_INVOKE, "None")]
)
def test_the_instrumentor_then_refuses_each_run(isolated, old, new):
    assert run_on_a_copy(isolated, old, new, "instrumented").startswith("maf-audit cannot govern")


def test_even_with_no_self_check_a_loop_that_calls_the_tool_directly_runs_nothing(isolated):
    directly = "await tool._invoke_function(context_obj.arguments)"
    assert run_on_a_copy(isolated, THE_LOOPS_INVOKE, directly, version=undocumented.TESTED[-1]) == ""


@pytest.mark.parametrize("streamed", [False])
async def test_the_self_check_leaves_no_evidence_even_inside_a_governed_run(open_bank, monkeypatch):
    @agent_framework.agent_middleware
    async def opens_another(context, call_next):
        monkeypatch.setattr(agent_framework, "__version__", "1.98.0")
        Governance(audit="other.db").close()
        await call_next()

    bank = open_bank()
    await bank.run(middleware=[opens_another])
    assert bank.events("run.", "tool.", "approval.") == ["run.started", "run.finished"]


def test_the_versions_that_skip_the_self_check_are_the_oldest_and_the_locked():
    oldest = re.search(r"agent-framework-core>=([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]
    locked = re.search(r"agent-framework-core==([\d.]+)", (ROOT / "requirements-dev.txt").read_text())[1]
    assert list(undocumented.TESTED) == [f"{oldest}.0", locked]


def test_each_private_name_that_we_use_is_checked_at_import():
    used = re.findall(r"\b_tools\.(_\w+)", Path(undocumented.__file__).read_text())
    assert {f"agent_framework._tools:{name}" for name in used} <= set(undocumented._PRIVATE_NAMES)
