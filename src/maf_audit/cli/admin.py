"""`key`, `checkpoint`, `backup`, `prune` and `forget`: the operator's commands."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from maf_audit.admin import checkpoints, rotation, withdrawal
from maf_audit.admin import prune as pruner
from maf_audit.admin.backup import backup as back_up
from maf_audit.admin.forget import forget as erase
from maf_audit.admin.rotation import with_spare
from maf_audit.cli.app import (
    CHECK_FAILED,
    ActorOption,
    KeyFileOption,
    LogOption,
    app,
    end_on_problems,
    fail,
    failing_on_contradiction,
    plain,
    progress,
    warn,
)
from maf_audit.cli.output import OutputOption, printing_to, require_replaceable
from maf_audit.evidence.assertion import key_fingerprint, key_text
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Subject
from maf_audit.evidence.stamps import timestamp
from maf_audit.evidence.words import count_text
from maf_audit.log.database import is_postgres, resolve
from maf_audit.log.signing import Keys, KeySource, load_keys, open_existing
from maf_audit.log.source import Query
from maf_audit.log.store import read_store
from maf_audit.review.check.passkeys import list_line
from maf_audit.review.sources import find_records, open_source, read_witnesses

key = typer.Typer(rich_markup_mode=None)
app.add_typer(key, name="key")

_SCRUB_SECONDS = 30
_NewFile = Annotated[Path, typer.Argument(metavar="FILE", help="A new file, which only its owner can read.")]


@key.callback(invoke_without_command=True)
def show(context: typer.Context, log: LogOption = None, output: OutputOption = None) -> None:
    """Print the log's public key. Its subcommands make and rotate the secret ones."""
    if context.invoked_subcommand:
        if log is not None or output:  # ignored, --log would let a rotation fall on the default log
            fail(f"Put {'--output' if log is None else '--log'} after `{context.invoked_subcommand}`.")
        return
    require_replaceable(output, log)
    with open_source(log) as source, printing_to(output):
        print(plain(source.key() or fail(f"{source.name} holds no key.", CHECK_FAILED)))


@key.command()
def new(file: _NewFile) -> None:
    """Make the secret keys for a new log, to give to all its writers."""
    _require_new(file)
    KeySource(file, file).save(Keys.generate(), replace=False)
    warn(f"Wrote {file}. Give it to every writer as MAF_AUDIT_KEY_FILE, or its text as MAF_AUDIT_KEYS.")


@key.command()
def stage(file: _NewFile, log: LogOption = None, key_file: KeyFileOption = None) -> None:
    """Copy the log's keys and add a spare signing key, to give to all writers before a rotation."""
    _require_new(file)
    with read_store(log) as store:
        KeySource(file, file).save(with_spare(load_keys(store, key_file), store.head().key), replace=False)
    warn(f"Wrote {file}. Once every writer has it, run `maf-audit key rotate` with it.")


@key.command()
def rotate(actor: ActorOption, log: LogOption = None, key_file: KeyFileOption = None) -> None:
    """Hand the log to a new signing key, and print its public key. Old checkpoints still verify."""
    with failing_on_contradiction(), open_existing(log) as store:
        source = KeySource(key_file, store.database.default_key_file)
        # SQLite's writers are on this machine and read the key file again. A fleet's have copies.
        print(plain(rotation.rotate(store, source, actor, stage=not is_postgres(resolve(log)))))


@key.command()
def approvers(log: LogOption = None, output: OutputOption = None) -> None:
    """Print the enrolled passkeys. Check each with its owner, and keep the list for `verify --approvers`."""
    require_replaceable(output, log)
    with open_source(log) as source:
        records = find_records(source, Query(equal={"event": Event.KEY_ENROLLED}))
        lines = [list_line(passkey) for each in records if (passkey := each.record.data.passkey)]
        end_on_problems(source)
    with printing_to(output):
        print("\n".join(lines) or fail("No passkey is enrolled.", CHECK_FAILED))


@key.command()
def withdraw(
    fingerprint: Annotated[
        list[str], typer.Argument(metavar="FINGERPRINT", help="As `key approvers` prints it.")
    ],
    actor: ActorOption,
    log: LogOption = None,
) -> None:
    """End a passkey. Its later votes are refused, and its earlier ones stand."""
    found = withdrawal.withdraw(log, "".join(fingerprint), actor)  # unquoted, it is eight words
    if not found:
        fail("No passkey has that fingerprint. `maf-audit key approvers` lists them.", CHECK_FAILED)
    for passkey, was_in_use in found.items():
        named = f"The passkey {key_text(passkey.name, key_fingerprint(passkey))} of {passkey.approver}"
        print(plain(f"{named} {'is withdrawn' if was_in_use else 'was withdrawn already'}."))


def _require_new(file: Path) -> None:
    if file.expanduser().exists():
        fail(f"{file} exists. Keys are never overwritten: name a new file.")


@app.command()
def checkpoint(
    log: LogOption = None,
    publish: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Also add it to this folder or s3://, az:// or gs:// prefix."),
    ] = None,
    witnesses: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Have the witnesses in this C2SP tlog-policy file cosign it."),
    ] = None,
    key_file: KeyFileOption = None,
    output: OutputOption = None,
) -> None:
    """Print a signed note for the current head. The log changes only to keep cosignatures."""
    require_replaceable(output, log)
    policy = read_witnesses(witnesses) if witnesses else None
    with failing_on_contradiction():
        taken = checkpoints.take(log, key_file, publish, policy)
    if taken.restore:
        warn(taken.restore.text)
    if taken.not_published and not policy:
        fail(f"It was not published: {taken.not_published}")
    with printing_to(output):
        print(taken.checkpoint, end="")
    for failure in taken.failures:
        warn(failure)
    if not taken.has_quorum or taken.not_kept or taken.not_published:
        fail("\n".join(_outcomes(taken, publish)))


def _outcomes(taken: checkpoints.Taken, publish: str | None) -> Iterator[str]:
    yield f"The witnesses that cosigned make {'a' if taken.has_quorum else 'no'} quorum."
    if taken.not_kept:
        yield f"The log did not keep their cosignatures: {taken.not_kept}"
    if publish is not None:
        yield f"It was not published: {taken.not_published}" if taken.not_published else "It was published."


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")], log: LogOption = None
) -> None:
    """Copy a SQLite log to one file. Workers may go on writing."""
    warn(f"Wrote {back_up(log, file):,} records to {file}. The keys are not in it.")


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
    try:
        moment = datetime.fromisoformat(before.strip())
    except ValueError:
        fail(
            f"--before takes a date such as 2026-01-31, or a time such as 2026-01-31T12:00Z, not {before!r}."
        )
    moment = moment.replace(tzinfo=moment.tzinfo or UTC)
    with failing_on_contradiction(), open_existing(log) as store:
        if not dry_run:
            load_keys(store, key_file)  # missing keys should not show only after the long read
        plan = pruner.plan(store, moment, force=force, watch=lambda entries: progress(entries, "Checking"))
        dropped = plan.count
        if not dry_run:
            pruner.record(store, plan, actor, key_file)
            dropped = sum(1 for _ in progress(pruner.drop(store, plan), "Pruning", plan.count))
    verb = "Would prune" if dry_run else "Pruned"
    print(f"{verb} {dropped:,} of the records before {timestamp(plan.before)}.")
    if plan.kept:
        print(f"{plan.kept:,} stay: what is open, policies, rotations and prunings.")
    for line in plan.misdated:
        print(plain(line))


@app.command()
def forget(
    actor: ActorOption,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="As the host asserted it.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="With its sub-agents' runs.")] = None,
    log: LogOption = None,
    key_file: KeyFileOption = None,
) -> None:
    """Erase a user's or a session's sealed values, for good. The log still verifies."""
    if (user is None) == (session is None) or not (name := user or session):
        fail("Give either --user NAME or --session ID.")
    kind: Subject = "user" if user else "session"
    with failing_on_contradiction(), open_existing(log, _SCRUB_SECONDS) as store:
        done = erase(store, kind, name, actor, key_file)
    print(f"Erased {count_text(done.values, 'sealed value')}. Clear values, IDs and backups stay.")
    if done.values and done.counted_until:
        print(
            "Amounts that a limit still counts stay in the table of shares, with no name. "
            f"Any `forget` after {timestamp(done.counted_until)} drops them."
        )
    if not done.values:
        warn(f"The log has none of this {kind}. The spelling must be exact: see `maf-audit calls`.")
    if done.unfinished:
        fail(done.unfinished)
