"""`policy draft` and `policy replay`: from the calls in a log to rules, and back."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maf_audit.cli.app import (
    CHECK_FAILED,
    KeyFileOption,
    LogOption,
    SinceOption,
    UntilOption,
    fail,
    failing_on_contradiction,
    plain,
    progress,
    query,
    warn,
)
from maf_audit.cli.policy import policy, print_columns
from maf_audit.cli.verify import CheckpointsOption, KeyOption
from maf_audit.evidence.words import count_text
from maf_audit.log.sealed import unseal as unseal_record
from maf_audit.log.signing import load_keys
from maf_audit.log.source import Query, Source, StoreSource
from maf_audit.review.check.proof import Proof
from maf_audit.review.check.verification import Verification, gone, records_text
from maf_audit.review.sources import open_source, read_checkpoints, read_key, within_period
from maf_audit.review.verify import verify

if TYPE_CHECKING:
    from maf_audit.policy.rules import Rules
    from maf_audit.trial.recorded_call import Unseal
    from maf_audit.trial.tally import ReplayCounts

UnsealOption = Annotated[
    bool, typer.Option("--unseal", help="Also use the sealed values. Needs the database and the secret keys.")
]


@policy.command()
def draft(
    log: LogOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    unseal: UnsealOption = False,
    key_file: KeyFileOption = None,
) -> None:
    """Print a rules file that allows what the agents did, and nothing else."""
    from maf_audit.trial.draft import PolicyDraft
    from maf_audit.trial.usage import Usage

    period = query(since, until, None)
    with failing_on_contradiction(), open_source(log) as source:
        usage = Usage(within_period(source, period), _opener(source, unseal, key_file))
        verification = verify(source, watch=partial(progress, label="Reading"), reader=usage.read)
    _end_on([finding.message for finding in verification.findings], verification)
    if not usage.tools:
        fail(f"{source.name} has no governed call{' in this period' * bool(since or until)}.", CHECK_FAILED)
    drafted = PolicyDraft(usage)
    print(drafted.text, end="")
    if drafted.sealed:
        warn(drafted.disclosure)
    if drafted.inexact:
        warn(drafted.caution)


@policy.command()
def replay(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="Rules to try. Default: the policies that the log has."),
    ] = None,
    log: LogOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    unseal: UnsealOption = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    key_file: KeyFileOption = None,
    checkpoint: CheckpointsOption = None,
    key: KeyOption = None,
) -> None:
    """Show what FILE would have changed. With no FILE, exit with 1 if a decision is not its policy's."""
    from maf_audit.trial.recheck import Recheck
    from maf_audit.trial.replay import PolicyReplay

    period = query(since, until, None)
    rules = _rules(file) if file else None
    checkpoints = [one for location in checkpoint or () for one in read_checkpoints(location)]
    trusted = read_key(key) if key else None
    with failing_on_contradiction(), open_source(log) as source:
        opener = _opener(source, unseal, key_file)
        period = within_period(source, period)
        replayer = PolicyReplay(rules, period, opener) if rules else Recheck(period, opener)
        verification = verify(
            source,
            checkpoints=checkpoints,
            key=trusted,
            watch=partial(progress, label="Replaying"),
            reader=replayer.read,
        )

    tally = replayer.tally
    problems = [finding.message for finding in verification.findings]
    problems += (f"the text of the policy {each} is another's" for each in replayer.policies.forged)
    never_fired = _never_fired(rules, tally) if rules else []
    notes = list(_notes(rules, tally, verification, period.since))
    if verification.ok and (verification.period or key or checkpoint):
        notes += _what_is_proven(verification, period)
    if as_json:
        print(json.dumps(_as_json(tally, never_fired, notes, problems), indent=2))
    else:
        _print(tally, never_fired, is_trial=rules is not None)
        for note in notes:
            print(plain(note))
    _end_on(problems, verification)
    if rules is None and tally.changes:
        raise typer.Exit(CHECK_FAILED)


def _end_on(problems: Sequence[str], verification: Verification) -> None:
    if problems:
        fail(
            "\n".join([f"{verification.log} does not verify, so it cannot be relied on:", *problems]),
            CHECK_FAILED,
        )


def _rules(file: Path) -> "Rules":
    from maf_audit.policy.loading import load_policy
    from maf_audit.policy.rules import Rules

    rules = load_policy(file)
    if not isinstance(rules, Rules):
        fail(f"{file} is an ACS manifest, and only a rules file can be replayed. Try it as a shadow.")
    return rules


def _opener(source: Source, unseal: bool, key_file: Path | None) -> "Unseal | None":
    if isinstance(source, Proof):
        fail(f"{source.name} is a proof of one call. Read it with `maf-audit verify`.")
    if not unseal:
        return None
    if not isinstance(source, StoreSource):
        fail(f"Only the log's database has the sealed values, and {source.name} is not one.")
    return partial(unseal_record, load_keys(source.store, key_file), source.store)


def _never_fired(rules: "Rules", tally: "ReplayCounts") -> list[str]:
    from maf_audit.policy.rules import tool_rules

    names = [*(rule.id for rule in tool_rules(rules)), *(limit.id for limit in rules.limits)]
    return [name for name in names if name not in tally.fired]


def _notes(
    rules: "Rules | None", tally: "ReplayCounts", verification: Verification, since: str | None
) -> Iterator[str]:
    if rules and tally.changes:
        yield "After a changed answer the model would have gone on differently. These are the calls it made."
    if rules and rules.judges_input:
        yield "Rules with stage: input were not replayed, since no input is on record."
    if rules and rules.result_rules:
        yield "Rules with stage: result were not replayed, since no result is on record."
    if tally.ungoverned:
        yield f"Not replayed: {count_text(tally.ungoverned, 'call')} that ran where no policy was asked."
    if tally.results:
        yield f"Not checked: {count_text(tally.results, 'result')} that a rule acted on. None is on record."
    if tally.inputs:
        yield f"Not checked: {count_text(tally.inputs, 'decision')} on a run's input, which is not on record."
    pruned = gone(verification).since(since)
    if pruned:
        yield f"{count_text(len(pruned), 'record')} had been pruned. Their calls are not counted."


def _what_is_proven(verification: Verification, wanted: Query) -> Iterator[str]:
    period = verification.period
    if period:
        yield from (f"{label.capitalize()}: {text}." for label, text in period.statement())
        if not period.includes(wanted.since, wanted.until):
            yield "The replay reaches beyond the period, where calls are missing."
    if verification.unsigned:
        yield f"No checkpoint covers {records_text(verification.signed, verification.reach)}."
    yield from verification.caveats


def _as_json(
    tally: "ReplayCounts", never_fired: Sequence[str], notes: Sequence[str], problems: Sequence[str]
) -> dict[str, object]:
    changes, lacks = (
        [{"count": count, **row._asdict(), "latest": tally.latest[row]} for row, count in rows.most_common()]
        for rows in (tally.changes, tally.lacks)
    )
    return {
        "calls": tally.calls,
        "changed": tally.changes.total(),
        "undecided": tally.lacks.total(),
        "more_approvals": tally.approvals,
        "changes": changes,
        "causes": lacks,
        "never_fired": never_fired,
        "notes": notes,
        "problems": problems,
    }


def _print(tally: "ReplayCounts", never_fired: Sequence[str], *, is_trial: bool) -> None:
    if is_trial:
        new = "NEW RULE", "NEW DECISION"
    else:
        new = "POLICY'S RULE", "POLICY'S DECISION"
    for headings, rows in (
        (("CHANGED" if is_trial else "WRONG", "RULE", "DECISION", *new), tally.changes),
        (("UNDECIDED", "TOOL", "BECAUSE"), tally.lacks),
    ):
        if rows:
            lines = [(f"{count:,}", *row, tally.latest[row]) for row, count in rows.most_common()]
            print_columns((*headings, "LATEST RECORD"), lines)
            print()

    calls, changed, undecided = count_text(tally.calls, "call"), tally.changes.total(), tally.lacks.total()
    if not is_trial:
        print(f"{calls}: {changed:,} with another decision than the policy gives, {undecided:,} undecided.")
    else:
        print(f"{calls}: {changed:,} changed, {undecided:,} undecided.")
        more = f"{abs(tally.approvals):,} {'more' if tally.approvals > 0 else 'fewer'}"
        print(f"Approvals asked for: {more if tally.approvals else 'as many as before'}.")
    if never_fired:
        print(f"Never fired{' on a decided call' * bool(undecided)}: {plain(', '.join(never_fired))}")
    if tally.changes:
        [(most, _)] = tally.changes.most_common(1)
        print(f"To see one: maf-audit explain {plain(tally.latest[most])}")
