"""Why a call fell to the default: the rules that covered its tool, and did not hold."""

from maf_audit.evidence.record import Record
from maf_audit.log.source import Source
from maf_audit.policy.parts import DEFAULT
from maf_audit.policy.rules import Rules, default_of, tool_rules
from maf_audit.trial.logged_policies import LoggedPolicies


def passed_over(rules: Rules, tool: str, mcp_names: tuple[str, ...] = ()) -> dict[str, str]:
    """Their conditions, by their IDs. The first rule that holds decides, so each of these was false."""
    covering = (rule for rule in tool_rules(rules) if rule.covers(tool, mcp_names))
    return {rule.id: " ".join(rule.when.source.split()) for rule in covering if rule.when}


def lines_for(rules: dict[str, str]) -> list[str]:
    return [f"rule {name} did not hold: {when}" for name, when in rules.items()] or [
        "no rule covers this tool"
    ]


class WhyNot:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._policies = LoggedPolicies()
        self._fetched: set[str] = set()

    def of(self, record: Record | None) -> dict[str, str] | None:
        """None unless the default of a text in the log made this decision."""
        verdict = record.data.decision if record else None
        if not (
            record and record.data.tool and verdict and verdict.rule == DEFAULT and verdict.policy_version
        ):
            return None
        if verdict.policy_version not in self._fetched:
            self._fetched.add(verdict.policy_version)
            self._policies.fetch(self._source, verdict.policy_version)
        members = [rules for rules in self._policies.members(verdict.policy_version) if rules]
        if len(members) > 1:  # the record does not say whose default it was
            members = [rules for rules in members if default_of(rules).outcome == verdict.outcome]
        if len(members) != 1 or not tool_rules(members[0]):
            return None
        return passed_over(members[0], record.data.tool, record.data.mcp_names)
