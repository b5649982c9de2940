"""`maf-audit policy`: try a policy file, and see what a shadow policy made of real calls."""

import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maf_audit.cli.app import (
    CHECK_FAILED,
    LogOption,
    SinceOption,
    UntilOption,
    app,
    end_on_problems,
    fail,
    plain,
    progress,
    query,
    warn,
)
from maf_audit.evidence.decision import Counters, Decision, RunInput, ToolCall
from maf_audit.evidence.words import count_text
from maf_audit.log.source import Query
from maf_audit.review.listing.shadow import ShadowComparison, compare
from maf_audit.review.phrases import terms_text
from maf_audit.review.sources import find_records, open_source

if TYPE_CHECKING:
    from maf_audit.policy.rules import Rules

policy = typer.Typer(
    help="Work with a rules file or an ACS manifest.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(policy, name="policy")


@policy.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rules, or an ACS manifest.")],
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Try a call of this tool.")] = None,
    mcp_name: Annotated[str | None, typer.Option(metavar="NAME", help="Its name on its MCP server.")] = None,
    arguments: Annotated[str | None, typer.Option(metavar="JSON", help="The call's arguments.")] = None,
    text: Annotated[str | None, typer.Option("--input", metavar="TEXT", help="Try a run's input.")] = None,
    identity: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=VALUE", help="Such as user=alice. Repeatable.")
    ] = None,
    called: Annotated[
        list[str] | None, typer.Option(metavar="TOOL=COUNT", help="Calls that the run has made. Repeatable.")
    ] = None,
    denials: Annotated[int, typer.Option(min=0, metavar="COUNT", help="Denials that the run has had.")] = 0,
    facts: Annotated[str | None, typer.Option(metavar="JSON", help="The application's facts.")] = None,
    now: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 2026-03-02T09:30+01:00. With no offset, UTC.")
    ] = None,
    expect: Annotated[
        str | None, typer.Option(metavar="DECISION", help="Exit with 1 if the decision is another.")
    ] = None,
    log: Annotated[
        str | None, typer.Option(metavar="PATH_OR_URL", help="Check the rules against this log's tools.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if any rule cannot work.")] = False,
) -> None:
    """Validate a policy file, name the rules that cannot work, and try a call or an input against it."""
    from maf_audit.policy.cases import ERROR, EXPECTED, IDENTITY
    from maf_audit.policy.loading import load_policy
    from maf_audit.policy.rules import Rules
    from maf_audit.trial.cases import answer
    from maf_audit.trial.why_not import lines_for, passed_over

    if tool is not None and text is not None:
        fail("Give --tool or --input, not both.")
    if tool is None and arguments is not None:
        fail("--arguments needs --tool.")
    if tool is None and mcp_name is not None:
        fail("--mcp-name needs --tool.")
    mcp_names = (mcp_name,) if mcp_name else ()
    if tool is None and text is None and (identity or called or denials or facts or now or expect):
        fail("Give --tool or --input, to say what to try.")
    if expect not in (None, *EXPECTED):
        fail(f"--expect takes one of: {', '.join(EXPECTED)}.")
    context: dict[str, Any] = {**_identity(identity or []), "counters": _counters(called or [], denials)}
    context |= {"facts": _object("--facts", facts), "now": _moment(now)}

    rules, kind = load_policy(file), "an ACS manifest"
    if isinstance(rules, Rules):
        count = len(rules.rule_ids) - 1
        kind = f"{count} {'rule' if count == 1 else 'rules'}"
    print(f"{plain(file)} is valid: {kind}, version {rules.version}")
    problems = 0
    if isinstance(rules, Rules):
        problems = _print_findings(file, rules, log)
    if log and not isinstance(rules, Rules):
        fail("--log checks only a rules file.")
    if tool is not None:
        sent = _object("--arguments", arguments)
        given = answer(rules, ToolCall(tool=tool, mcp_names=mcp_names, arguments=sent, **context))
    elif text is not None:
        context = {key: value for key, value in context.items() if key not in IDENTITY[:2]}
        given = answer(rules, RunInput(text=text, user_message=text, **context))
    else:
        raise typer.Exit(CHECK_FAILED if strict and problems else 0)
    outcome = given.outcome
    if outcome == ERROR:
        _show("deny (policy error)", given.decision)
        raise typer.Exit(CHECK_FAILED)
    _show(outcome, given.decision)
    if tool is not None and isinstance(rules, Rules) and given.decision.rule == "default":
        for line in lines_for(passed_over(rules, tool, mcp_names)):
            print(f"why        {plain(line)}")
    if expect not in (None, outcome):
        fail(f"Expected {expect}, not {outcome}.", CHECK_FAILED)
    if strict and problems:
        raise typer.Exit(CHECK_FAILED)


def _print_findings(file: Path, rules: "Rules", log: str | None) -> int:
    from maf_audit.trial.check import findings
    from maf_audit.trial.known_tools import known_tools

    known = None
    if log is not None:
        with open_source(log, snapshot=False) as source:
            steps = progress(find_records(source, Query()), "Reading")
            known = known_tools(source, (step.record for step in steps))
        end_on_problems(source)
        if not known.has_all:
            warn(f"{source.name} does not describe every agent's tools, so no tool's name was checked.")
    found = findings(rules, known)
    for line, message in found:
        print(plain(f"{file}:{line}: {message}"))
    return len(found)


@policy.command()
def test(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rules, or an ACS manifest.")],
    cases: Annotated[Path, typer.Argument(metavar="CASES", help="A YAML file of cases.")],
) -> None:
    """Run a file of cases against a policy. Exit with 1 if any gets another decision than it expects."""
    from maf_audit.policy.cases import read_cases
    from maf_audit.policy.loading import load_policy
    from maf_audit.policy.rules import Rules
    from maf_audit.trial.cases import answer, miss

    rules = load_policy(file)
    results = [(case, answer(rules, case.question, case.earlier)) for case in read_cases(cases)]
    missed = [(case, how) for case, given in results if (how := miss(rules, case, given))]
    for case, how in missed:
        print(plain(f"{cases}:{case.line}: {case.name}: {how}"))
    reached = {name for _, given in results for name in given.reached}
    names = (*rules.rule_ids, *(limit.id for limit in rules.limits)) if isinstance(rules, Rules) else ()
    unreached = [name for name in names if name not in reached]
    if unreached:
        print(f"No case reached: {plain(', '.join(unreached))}")
    print(f"{len(results) - len(missed):,} of {count_text(len(results), 'case')} passed.")
    if missed:
        raise typer.Exit(CHECK_FAILED)


@policy.command()
def schema() -> None:
    """Print the JSON Schema of a rules file, for an editor."""
    print((resources.files("maf_audit.policy") / "schema.json").read_text(encoding="utf-8"), end="")


@policy.command()
def shadow(
    log: LogOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines: one for each row.")] = False,
) -> None:
    """List where the shadow policy and the policy in force differ, by rule."""
    with open_source(log, snapshot=False) as source:
        found = progress(find_records(source, query(since, until, None)), "Comparing")
        result = compare(step.record for step in found)
    if not result.compared + result.overruled:
        absent = f"No record in {source.name} has a shadow's answer. Pass Governance(shadow=...)."
        fail("\n".join([*source.problems, absent]), CHECK_FAILED)
    if as_json:
        for difference, count, latest in result.differences:
            print(json.dumps({"count": count, **difference._asdict(), "latest": latest}))
    else:
        _print_comparison(result)
    end_on_problems(source)


def _print_comparison(result: ShadowComparison) -> None:
    rows = []
    for (*answers, version), count, latest in result.differences:
        short = version
        if version and version.startswith("sha256:") and "+" not in version:
            short = version[:19]
        rows.append([f"{count:,}", *answers, short, latest])
    if rows:
        shadows = ("SHADOW RULE", "SHADOW DECISION", "SHADOW VERSION")
        print_columns(("COUNT", "RULE", "DECISION", *shadows, "LATEST RECORD"), rows)
    differing = sum(count for _, count, _ in result.differences)
    print(f"The policies differ in {differing:,} of {count_text(result.compared, 'decision')}.")
    if result.overruled:
        print(f"Not compared: {result.overruled:,} that a limit or another check decided.")


def print_columns(headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> None:
    lines = [headings, *([plain(cell or "-") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _show(outcome: str, decision: Decision) -> None:
    print(f"decision   {outcome}")
    print(f"rule       {plain(decision.rule or 'none matched')}")
    if decision.reason:
        print(f"reason     {plain(decision.reason)}")
    if decision.approvers:
        print(f"needs      {plain(terms_text(decision.approvers))}")
    if decision.expires:
        print(f"expires    after {decision.expires}")
    if decision.arguments is not None:
        print(f"arguments  {plain(json.dumps(decision.arguments, ensure_ascii=False, default=str))}")


def _object(option: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        fail(f"{option} is not JSON: {error}")
    if not isinstance(value, dict):
        fail(f'{option} must be a JSON object, such as {{"amount": 5}}.')
    return value


def _moment(text: str | None) -> datetime:
    from maf_audit.policy.cases import moment

    try:
        if text is None:
            return datetime.now(UTC)
        return moment(text)
    except ValueError as error:
        fail(f"--now {error}.")


def _identity(pairs: list[str]) -> dict[str, str]:
    from maf_audit.policy.cases import IDENTITY

    split = [pair.partition("=") for pair in pairs]
    if not all(field in IDENTITY and value for field, _, value in split):
        fail(f"--identity takes FIELD=VALUE, where FIELD is one of: {', '.join(IDENTITY)}.")
    return {field: value for field, _, value in split}


def _counters(pairs: list[str], denials: int) -> Counters:
    counters = Counters(denials=denials)
    for tool, _, count in (pair.rpartition("=") for pair in pairs):
        if not (tool and count.isdecimal() and len(count) < 16):
            fail("--called takes TOOL=COUNT, such as refund=2.")
        counters = counters.with_call(tool, int(count))
    return counters
