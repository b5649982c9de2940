"""`maf-audit prune`: drop the bodies of old records."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from maf_audit.cli.app import LogOption, app, fail
from maf_audit.cli.progress import progress
from maf_audit.cli.signed import ActorOption, KeyFileOption, failing_on_contradiction
from maf_audit.evidence.record import timestamp


@app.command()
def prune(
    before: Annotated[
        str, typer.Option(metavar="DATE", help="Such as 2026-01-31. UTC unless it has a zone.")
    ],
    actor: ActorOption,
    log: LogOption = None,
    force: Annotated[bool, typer.Option("--force", help="Allow a date under 184 days ago.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be dropped.")] = False,
    key_file: KeyFileOption = None,
) -> None:
    """Drop the bodies of old records, for good. The log still verifies."""
    from maf_audit.admin import prune as pruner
    from maf_audit.log import signing

    try:
        moment = datetime.fromisoformat(before.strip())
    except ValueError:
        fail(
            f"--before takes a date such as 2026-01-31, or a time such as 2026-01-31T12:00Z, not {before!r}."
        )
    moment = moment.replace(tzinfo=moment.tzinfo or UTC)
    with failing_on_contradiction(), signing.open_existing(log) as store:
        if not dry_run:
            signing.load_keys(store, key_file)  # missing keys should not show only after the long read
        plan = pruner.plan(store, moment, force=force, watch=lambda entries: progress(entries, "Checking"))
        dropped = plan.count
        if not dry_run:
            pruner.record(store, plan, actor, key_file)
            dropped = sum(1 for _ in progress(pruner.drop(store, plan), "Pruning", plan.count))
    verb = "Would prune" if dry_run else "Pruned"
    print(f"{verb} {dropped:,} of the records before {timestamp(plan.before)}.")
    if plan.kept:
        print(f"{plan.kept:,} stay: what is open, policies, rotations and prunings.")
