"""All skills run under one tool's name, so a rule tells them apart by its arguments."""

import pytest
from agent_framework import InlineSkill, SkillFrontmatter, SkillsProvider

from maf_audit import Rules
from maf_audit.testing import call

ONLY_REPORTS = Rules("""
default: deny
rules:
  - {id: read, tools: load_skill, decision: allow}
  - {id: reports, tools: run_skill_script, when: 'arguments.script_name == "report"', decision: allow}
""")


@pytest.fixture
def bank(open_bank):
    return open_bank(ONLY_REPORTS)


def with_skill(bank, **options):
    skill = InlineSkill(
        frontmatter=SkillFrontmatter(name="books", description="Accounts"), instructions="Add up"
    )

    @skill.script
    def report() -> None:
        bank.effects.append("report")

    @skill.script
    def wipe() -> None:
        bank.effects.append("wipe")

    return bank.agent(context_providers=[SkillsProvider([skill], **options)])


def runs(script):
    return call("run_skill_script", skill_name="books", script_name=script)


async def test_a_rule_decides_on_each_script(bank):
    agent = with_skill(bank, disable_load_skill_approval=True, disable_run_skill_script_approval=True)
    await bank.run(call("load_skill", skill_name="books"), runs("wipe"), runs("report"), agent=agent)
    assert bank.effects == ["report"]
    assert bank.evidence.decisions == [
        *(("load_skill", "allow"), ("run_skill_script", "deny"), ("run_skill_script", "allow"))
    ]


async def test_a_scripts_approval_is_used_once(bank):
    agent = with_skill(bank)
    answer = await bank.approve(await bank.ask(runs("report"), agent=agent))
    copy = bank.saved()
    await bank.send(answer, agent=agent)
    await bank.send(answer, agent=agent, session=copy)
    assert (bank.effects, bank.refusals) == (["report"], ["replayed"])
