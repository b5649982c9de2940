"""A rules file from the calls of a period. What comes from the log stays text, in the YAML and the CEL."""

import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import yaml

from maf_audit.evidence.identity import MAX_ID
from maf_audit.evidence.terms import joined
from maf_audit.evidence.words import clock, count_text, plain
from maf_audit.policy.parts import DEFAULT, names_handoff
from maf_audit.policy.rules import Rules, tool_rules
from maf_audit.trial.usage import MOST_CHOICES, Calls, Spread, ToolUse, Usage

Rule = dict[str, Any]

_PLAIN_TOOL = re.compile(r"[A-Za-z0-9_.:/@-]+")
_FIELD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CEL_WORDS = ("true", "false", "null", "in")
_AN_ID = re.compile(r"(?i:(^|[_.])(id|number|no))$|[a-z](Id|ID|Number)$")
"""Tomorrow's IDs are not among today's."""
_CHOICE = re.compile(r"[\w.:/@+-]{1,32}")
"""Anything else may be free text."""
_MOST_CONDITIONS = 12
_RECORD_ALL = [{"tools": "*", "sealed": "*", "facts": "*"}]


class PolicyDraft:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._ids = {DEFAULT}
        self.sealed: list[str] = []
        """The sealed arguments whose values are in the text, as `tool.argument`."""
        self.inexact: list[str] = []
        """The tools and limits under which a call that ran may now be decided otherwise."""
        self._latest = self._rules_of(next(reversed(usage.versions), None))
        self._needs_memory_of: Rules | None = None
        self._limits = self._limits_to_keep()
        self._other_stages = self._other_stages_to_keep()
        rules = list(self._rules())
        self.text = "\n".join([*self._heading(), *self._kept(), *rules, *self._unused()]) + "\n"

    def _heading(self) -> Iterator[str]:
        first, last = self._usage.times or ("", "")
        ran = count_text(sum(use.ran for use in self._usage.tools.values()), "call")
        yield from _comment(f"Drafted from {ran} that ran, {clock(first)} to {clock(last)} UTC.")
        yield from _comment("It allows what was done, and not only what should have been. Read every rule.")
        if self.sealed:
            yield from _comment(self.disclosure)
        if self.inexact:
            yield from _comment(self.caution)
        yield "default: deny"

    @property
    def caution(self) -> str:
        return (
            f"No rules give all the period's approvals and transforms for: {', '.join(self.inexact)}. "
            "`policy replay` shows which calls would change."
        )

    @property
    def disclosure(self) -> str:
        return (
            f"This file has values that were sealed: {', '.join(self.sealed)}. "
            "The log keeps a policy's text in clear, where `forget` cannot erase it."
        )

    # What the policy in force had, and the draft must not lose.

    def _rules_of(self, version: str | None) -> Rules | None:
        members = [rules for rules in self._usage.policies.members(version) if rules]
        if len(members) != 1:
            return None
        return members[0]

    def _limits_to_keep(self) -> list[Rule]:
        """A limit that was not enforced all along would stop calls that ran."""
        held_all_along = list(self._usage.versions.values()) == [True]
        limits = {}
        for version in self._usage.versions:
            for rules in filter(None, self._usage.policies.members(version)):
                for limit in _section(rules, "limits"):
                    if held_all_along or limit["id"] in self._usage.asking_limits:
                        limits[limit["id"]] = limit
        self._ids.update(limits)
        if not held_all_along:
            self.inexact += (f"the limit {name}" for name in limits)
        return list(limits.values())

    def _other_stages_to_keep(self) -> list[Rule]:
        """The rules on inputs and results, of which the log could draft none."""
        rules = []
        if self._usage.is_enforced:
            rules = _other_stages(self._latest)
        self._ids.update(rule["id"] for rule in rules)
        if any("seen" in rule.get("when", "") for rule in rules):
            self._needs_memory_of = self._latest
        return rules

    def _kept(self) -> Iterator[str]:
        memory = self._needs_memory_of
        sections = {
            "record": _section(self._latest, "record"),
            "remember": _section(memory, "remember"),
            "limits": self._limits,
        }
        for name, entries in sections.items():
            if entries:
                yield from ("", f"{name}:  # as in the policy that was in force")
                yield from (f"  - {_flow(entry)}" for entry in entries)
        if not sections["record"]:
            yield from ("", "# For bounds on values, and for a replay, keep the arguments:")
            yield f"# record: {_flow(_RECORD_ALL)}"
        kept = {limit["id"] for limit in self._limits}
        left = [limit["id"] for limit in _section(self._latest, "limits") if limit["id"] not in kept]
        if left:
            yield ""
            yield from _comment(
                f"Limits that were not enforced throughout, and are left out: {', '.join(left)}"
            )
        observed = [rule["id"] for rule in _other_stages(self._latest) if not self._other_stages]
        if observed:
            yield ""
            yield from _comment(f"Rules on inputs and results that were only observed: {', '.join(observed)}")

    # The rules.

    def _rules(self) -> Iterator[str]:
        groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, use in sorted(self._usage.tools.items()):
            if use.needs_rules:
                groups[tuple(sorted(agent or "(no name)" for agent in use.agents))].append(name)
        yield from ("", "rules:" if groups or self._other_stages else "rules: []")
        for place, agents in enumerate(sorted(groups, key=lambda each: (len(each), each))):
            if place:
                yield ""
            yield from _comment(f"--- {'Agent' if len(agents) == 1 else 'Agents'} {', '.join(agents)} ---", 2)
            for name in groups[agents]:
                yield ""
                yield from self._tool(name, self._usage.tools[name])
        if self._other_stages:
            yield from ("", "  # --- Inputs and results, as in the policy that was in force ---", "")
            yield from (f"  - {_flow(rule)}" for rule in self._other_stages)

    def _tool(self, name: str, use: ToolUse) -> Iterator[str]:
        notes = [f"{name}: {_counts(use)}."]
        rules = self._rules_for(name, use, notes)
        if use.has_sealed:
            notes.append("Its sealed values were not read. --unseal would bound them too.")
        yield from _comment(" ".join(notes), 2)
        for rule in rules:
            yield from _block(self._with_id_and_tool(rule, name))

    def _rules_for(self, name: str, use: ToolUse, notes: list[str]) -> list[Rule]:
        if use.is_handoff:
            copied = self._copied(name, use, notes)
            if copied:
                return copied
        ask: Rule = {"id": f"ask-{name}", "decision": "require_approval"}
        terms = joined(*sorted(use.terms, key=repr))
        if terms:
            ask["approvers"] = [msgspec.to_builtins(each) or {"count": 1} for each in terms]
        if use.editable:
            ask["editable"] = sorted(use.editable)
        bounds = _bounds(use.free)
        is_told_apart = not (use.free.count and use.asked.count) or _excludes(bounds, use.free, use.asked)
        keeps_denials = not use.refused.count or (
            not use.asked.count and _excludes(bounds, use.free, use.refused)
        )
        if use.transformed or len(use.terms) > 1 or not (is_told_apart and keeps_denials):
            if use.is_handoff:
                copied = []
            else:
                copied = self._copied(name, use, notes)
            if copied:
                return copied
            if not keeps_denials:
                notes.append("This may let through calls like those that were denied.")
            if use.transformed or len(use.terms) > 1 or not is_told_apart:
                self.inexact.append(name)
            if use.transformed:
                notes.append("A policy that is not on record changed its arguments. This draft does not.")
            if not is_told_apart:
                notes.append("The log does not show which calls needed an approval, so now all do.")
                return [ask]
        if use.is_handoff and not use.asked.count and self._usage.handoffs[name] > use.ran:
            return [{"id": f"allow-{name}", "decision": "allow"}]
        if not use.free.count:
            return [ask]
        if use.named_grants == use.free.count and not use.asked.count:
            return [ask]
        if use.own_requests:
            notes.append("The tool itself asks for an approval, and goes on doing so.")

        self.sealed += (f"{name}.{each}" for each in bounds if use.free.arguments[each].is_sealed)
        allow: Rule = {"id": f"allow-{name}", "when": "\n&& ".join(bounds.values()), "decision": "allow"}
        if use.asked.count:
            return [allow, ask]
        return [allow]

    def _copied(self, name: str, use: ToolUse, notes: list[str]) -> list[Rule]:
        """The tool's rules in the latest policy that restricted it, if the log has its text."""
        version = next(reversed(use.rules), None)
        rules = self._rules_of(version)
        if rules is None or not use.rules[version] <= {*rules.rule_ids, *(each.id for each in rules.limits)}:
            return []
        if rules.remember and self._needs_memory_of not in (None, rules):
            return []
        copied = _written_for(name, use, rules)
        earlier = map(self._rules_of, use.passed_under - {version})
        held_all_along = self._usage.handoffs[name] <= use.ran and all(
            each and _written_for(name, use, each) == copied for each in earlier
        )
        if not (held_all_along or use.asked.count or use.transformed):
            denying = ", ".join(rule["id"] for rule in copied if rule["decision"] == "deny") or DEFAULT
            notes.append(f"Its denials were not enforced throughout, and are left out: {denying}.")
            return []
        self._needs_memory_of = rules if rules.remember else self._needs_memory_of
        notes.append("These are the rules that it had.")
        if not held_all_along:
            notes.append("They are its latest, so earlier calls may now be decided otherwise.")
            self.inexact.append(name)
        return copied

    def _with_id_and_tool(self, rule: Rule, tool: str) -> Rule:
        wanted = unique = rule["id"][: MAX_ID - 10].strip()
        for number in range(2, len(self._ids) + 3):
            if unique not in self._ids:
                break
            unique = f"{wanted}-{number}"
        self._ids.add(unique)

        when = rule.get("when", "").strip()
        if not _PLAIN_TOOL.fullmatch(tool):  # it would be a glob, or no name at all
            when = f"tool == {_cel_text(tool)}" + (f"\n&& (\n{when}\n)" if when else "")
            tool = "*"
        rest = {key: value for key, value in rule.items() if key not in ("id", "tools", "when")}
        return {"id": unique, "tools": tool, **({"when": when} if when else {}), **rest}

    def _unused(self) -> Iterator[str]:
        usage = self._usage
        unused: defaultdict[str, list[str]] = defaultdict(list)
        for agent, name in usage.offered:
            if agent in usage.agents and name not in usage.tools and not name.startswith("handoff_to_"):
                unused[agent or "(no name)"].append(name)
        denied = (f"{name} ({use.denied:,})" for name, use in usage.tools.items() if not use.needs_rules)
        lists = {
            f"Offered to {agent} and never used, so denied": names for agent, names in sorted(unused.items())
        }
        lists["Only ever denied"] = list(denied)
        lists["Ran where no policy is asked"] = [f"{name} ({n:,})" for name, n in usage.ungoverned.items()]
        if usage.unnamed:
            lists["Of tools whose names are unfit for a record, so denied"] = [
                count_text(usage.unnamed, "call")
            ]
        for title, names in lists.items():
            if names:
                yield ""
                yield from _comment(f"{title}: {', '.join(sorted(names))}")


def _counts(use: ToolUse) -> str:
    counts = {
        "needed an approval": use.asked.count or use.own_requests,
        "changed by a rule": use.transformed,
        "denied": use.denied,
        "that the observed policy would have denied": use.observed["deny"],
        "that the observed policy would have asked about": use.observed["require_approval"],
    }
    others = (f"{count:,} {words}" for words, count in counts.items() if count)
    return ", ".join([f"{count_text(use.ran, 'call')} ran", *others])


def _section(rules: Rules | None, name: str) -> list[Rule]:
    return yaml.load(rules.text, yaml.BaseLoader).get(name, []) if rules else []


def _other_stages(rules: Rules | None) -> list[Rule]:
    return [rule for rule in _section(rules, "rules") if rule.get("stage", "tool").strip() != "tool"]


def _written_for(name: str, use: ToolUse, rules: Rules) -> list[Rule]:
    """Those of `rules` that can decide a call of the tool, with their default as one more."""
    covering = [rule for rule in tool_rules(rules) if rule.covers(name, use.mcp_names)]
    if use.is_handoff:
        covering = [rule for rule in covering if names_handoff(rule.tools, name)]
    written = {rule["id"].strip(): rule for rule in _section(rules, "rules")}
    found = []
    for rule in covering:
        found.append(written[rule.id])
        if rule.when is None:
            return found
    default = yaml.load(rules.text, yaml.BaseLoader)["default"]
    if default == "deny" or use.is_handoff:
        return found
    return [*found, {"id": f"other-{name}", "decision": default}]


# Conditions.


def _bounds(calls: Calls) -> dict[str, str]:
    """A condition on each argument that is known for all of `calls`, and holds for them all."""
    bounds = {}
    for name, spread in calls.arguments.items():
        steps = name.split(".")
        is_readable = all(_FIELD.fullmatch(step) and step not in _CEL_WORDS for step in steps)
        if spread.count < calls.count or spread.is_mixed or not is_readable or _AN_ID.search(name):
            continue
        read = f"arguments.{name}"
        condition = _range(read, spread) or _choice(read, spread)
        if condition and not spread.nulls:
            bounds[name] = condition
        elif condition and len(steps) == 1:
            bounds[name] = f"(!has({read}) || {read} == null || {condition})"
    return dict(list(bounds.items())[:_MOST_CONDITIONS])


def _range(read: str, spread: Spread) -> str | None:
    if spread.least is None or spread.most is None or spread.texts:
        return None
    return f"{read} >= {_cel_number(min(0, spread.least))} && {read} <= {_cel_number(spread.most)}"


def _choice(read: str, spread: Spread) -> str | None:
    """Only a few words that keep coming back."""
    texts = spread.texts
    is_few = 0 < len(texts) <= MOST_CHOICES and spread.count - spread.nulls >= max(3, 2 * len(texts))
    if spread.least is not None or not is_few or not all(map(_CHOICE.fullmatch, texts)):
        return None
    return f"{read} in [{', '.join(map(_cel_text, sorted(texts)))}]"


def _excludes(bounds: Iterable[str], allowed: Calls, others: Calls) -> bool:
    """Whether one of the bounded arguments was out of bounds in all the `others`."""
    for name in bounds:
        free, other = allowed.arguments[name], others.arguments[name]
        if other.count < others.count or other.nulls or other.is_mixed:
            continue
        if free.most is not None and other.least is not None and not other.texts and other.least > free.most:
            return True
        if free.texts and len(other.texts) <= MOST_CHOICES and free.texts.isdisjoint(other.texts):
            return True
    return False


def _cel_number(number: float) -> str:
    if number == int(number):
        return str(int(number))
    return repr(number)


def _cel_text(text: str) -> str:
    is_as_it_looks = text.isprintable() and unicodedata.is_normalized("NFC", text)

    def spelt(char: str) -> str:
        if char in '"\\':
            return "\\" + char
        if is_as_it_looks or " " <= char <= "~":
            return char
        return f"\\U{ord(char):08x}"

    return f'"{"".join(map(spelt, text))}"'


# YAML.


def _comment(text: str, indent: int = 0) -> list[str]:
    margin = " " * indent + "# "
    return textwrap.wrap(
        plain(text), 110, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
    )


def _block(rule: Rule) -> Iterator[str]:
    for place, (key, value) in enumerate(rule.items()):
        start = f"  {' ' if place else '-'} {key}:"
        if key == "when" and ("\n" in value or not re.match(r"\w", value) or re.search(": | #|:$", value)):
            yield f"{start} |"
            yield from (f"      {line}" for line in value.split("\n"))
        else:
            yield f"{start} {value if key == 'when' else _flow(value)}"


def _flow(value: Any) -> str:
    """On one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, bool):
        text = str(value).lower()
    else:
        text = str(value)
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_./-]*", text):
        return text
    return str(yaml.safe_dump(text, default_style='"', allow_unicode=True, width=2**30)).strip()
