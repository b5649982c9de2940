"""A policy's `limits:`. Each says what a call takes, and of which total. The log keeps the totals."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, cast

import yaml
from msgspec.structs import replace

from maf_audit.evidence.decision import Decision, FixedReason, ToolCall
from maf_audit.evidence.defaults import without
from maf_audit.evidence.digest import Undigestible, canonical
from maf_audit.evidence.errors import PolicyError
from maf_audit.evidence.share import Share, digits, exact, length_of, zone_of
from maf_audit.evidence.values import is_secret
from maf_audit.policy import approvers
from maf_audit.policy.parts import read_expression, read_id, read_reason, read_tools
from maf_audit.policy.values import Converter, Unjudgeable, Wanted
from maf_audit.policy.yaml_reader import Document

if TYPE_CHECKING:
    from maf_audit.policy.conditions import Expression

KEYS = ("id", "tools", "sum", "per", "window", "zone", "max", "decision", "reason", *approvers.KEYS)
MAX_LIMITS = 100


@dataclass(frozen=True, slots=True)
class Limit:
    id: str
    tools: re.Pattern[str]
    meaning: bytes
    """Its ID and what it adds up for whom. While these stay, so do its totals."""
    terms: Share
    """A share with no key yet, and the amount of one call."""
    decision: Decision
    """For a call that is over it."""
    sum: "Expression | None" = field(compare=False)
    per: "tuple[Expression, ...]" = field(compare=False)

    def covers(self, *names: str) -> bool:
        return any(map(self.tools.match, names))

    def share(self, call: ToolCall, digest: Callable[[bytes], str], *, enforced: bool) -> Share:
        """Raises `Unjudgeable`, which quotes nothing of the call."""
        name = self._name_of_total(call)
        if self.sum:
            amount = digits(_amount(self.sum, call))
        else:
            amount = self.terms.amount
        former = self._former_name(call) if call._defaults else None
        former_key = None
        if former and former != name:
            former_key = digest(former)
        return replace(self.terms, key=digest(name), amount=amount, enforced=enforced, former_key=former_key)

    def _name_of_total(self, call: ToolCall) -> bytes:
        try:
            values = canonical("", [Converter().convert(each.evaluate(call)) for each in self.per])
        except (Unjudgeable, Undigestible) as error:
            raise Unjudgeable(f"its key has no value, since {error}") from None
        return self.meaning + values

    def _former_name(self, call: ToolCall) -> bytes | None:
        """As format 2 had it, with no defaults. None if that is the same, or if it denied the call."""
        if not any(read.path[0] == "arguments" for each in self.per for read in each.reads):
            return None
        as_sent = without(dict(call.arguments), call._defaults)
        try:
            return self._name_of_total(dataclasses.replace(call, arguments=as_sent, _defaults=()))
        except Unjudgeable:
            return None


def limits_of(lists: Iterable[Iterable[Limit]]) -> tuple[Limit, ...]:
    """The limits of several policies. One that they share counts once."""
    found: dict[str, Limit] = {}
    for limit in (limit for limits in lists for limit in limits):
        if found.setdefault(limit.id, limit) != limit:
            raise PolicyError(f"two of the combined policies have different limits with the id {limit.id}")
    return tuple(found.values())


def read_limits(document: Document, node: yaml.Node, rule_ids: Iterable[str]) -> tuple[Limit, ...]:
    """A decision names a limit as it names a rule, so the two may not share an ID."""
    limits: list[Limit] = []
    taken = dict.fromkeys(rule_ids, "a rule")
    for item in document.items(node, "limits"):
        if len(limits) == MAX_LIMITS:
            document.refuse(item, f"a policy may have {MAX_LIMITS} limits at most")
        limit = _read_limit(document, item)
        limits.append(limit)
        if limit.id in taken:
            document.refuse(item, f"{taken[limit.id]} has the id {limit.id}")
        taken[limit.id] = "an earlier limit"
    return tuple(limits)


def _read_limit(document: Document, node: yaml.Node) -> Limit:
    keys = document.mapping(node, "a limit", KEYS)
    for key in ("id", "tools", "window", "max"):
        if key not in keys:
            document.refuse(node, f"this limit has no {key}")
    limit_id = read_id(document, keys["id"])
    summed = None
    if "sum" in keys:
        summed = read_expression(document, keys["sum"], "sum", "tool")
    if summed and summed.is_constant:
        try:
            _amount(summed, ToolCall(tool="", arguments={}))
        except Unjudgeable as error:
            document.refuse(keys["sum"], f"sum: {error}")
    per = sorted(_read_per(document, keys.get("per")), key=lambda each: each.spelling)
    window, zone = _read_window(document, keys)
    most = _read_max(document, keys["max"], counts=summed is None)
    choices = ("deny", "require_approval")
    chosen = "deny"
    if "decision" in keys:
        chosen = document.choice(keys["decision"], "decision", choices)
    outcome = cast(Literal["deny", "require_approval"], chosen)

    if summed:
        what = most
    else:
        what = f"{most} call{'s' * (most != '1')}"
    if window in ("day", "month"):
        period = f"a {window}"
    else:
        period = f"in {window}"
    if "reason" in keys:
        why = read_reason(document, keys["reason"])
    else:
        why = f"at most {what} {period}"
    decision = Decision(outcome, FixedReason(f"Over the limit {limit_id}: {why}"), limit_id)
    return Limit(
        limit_id,
        read_tools(document, keys["tools"]),
        canonical(limit_id, [summed and summed.spelling, [each.spelling for each in per]]),
        Share(limit_id, "", "1", most, window, zone, outcome),
        approvers.with_terms(decision, document, keys),
        summed,
        tuple(per),
    )


def _read_per(document: Document, node: yaml.Node | None) -> "list[Expression]":
    items = []
    if node is not None:
        if isinstance(node, yaml.SequenceNode):
            items = node.value
        else:
            items = [node]
    return [read_expression(document, item, "per", "tool") for item in items]


def _read_window(document: Document, keys: Mapping[str, yaml.Node]) -> tuple[str, str | None]:
    window, zone, node = document.text(keys["window"], "window"), None, keys["window"]
    try:
        length_of(window)
        if "zone" in keys:
            node = keys["zone"]
            zone = document.text(node, "zone")
            zone_of(zone)
    except ValueError as error:
        document.refuse(node, str(error))
    if zone and window not in ("day", "month"):
        document.refuse(node, f"zone goes only with window: day or month. {window} is a rolling window")
    return window, zone


def _read_max(document: Document, node: yaml.Node, *, counts: bool) -> str:
    text = document.text(node, "max")
    try:
        most = digits(exact(text))
    except ValueError as error:
        document.refuse(node, f"max {error}. Write plain digits, such as 20000 or 99.50")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        document.refuse(node, f"max {text} would be {most}. Write {most}, or {most}000")
    if counts and "." in most:
        document.refuse(node, "max must be a whole number, since a limit with no sum counts calls")
    return most


class _Exact(Converter):
    """Leaves numbers as they are. CEL has only doubles and 64-bit integers."""

    def integer(self, value: int, depth: int) -> Any:
        return int(value)

    def double(self, value: float, depth: int) -> Any:
        return float(value)

    def decimal(self, value: Decimal | Fraction, depth: int) -> Any:
        if isinstance(value, Decimal):
            return value
        return super().decimal(value, depth)


def _amount(expression: "Expression", call: ToolCall) -> Decimal:
    roots = {"arguments": call.arguments, "facts": call.facts}
    if any(is_secret(roots, read.path) for read in expression.reads):
        raise Unjudgeable("the amount reads a secret, which is never recorded")
    try:
        if expression.path[:1] == ("arguments",):
            value = _argument(call.arguments, expression.path[1:])
        else:
            value = expression.evaluate(call)
    except Unjudgeable as error:
        raise Unjudgeable(f"the amount has no value, since {error}") from None
    try:
        return exact(value)
    except ValueError as error:
        raise Unjudgeable(f"the amount {error}") from None


def _argument(arguments: Mapping[str, Any], path: tuple[str, ...]) -> object:
    wanted: Wanted = None
    for name in reversed(path):
        wanted = {name: wanted}
    try:
        value = _Exact().convert(arguments, wanted)
    except Unjudgeable:
        raise
    except Exception:  # from a type of the application's own, whose message may quote the value
        raise Unjudgeable("it reads a value of a type that is no number") from None
    for name in path:
        if isinstance(value, dict):
            value = value.get(name)
        else:
            value = None
    return value
