"""`maf-audit key`: print the public key, make keys for a fleet, and rotate the signing key."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from maf_audit.cli.app import CHECK_FAILED, LogOption, app, fail, plain
from maf_audit.cli.signed import ActorOption, KeyFileOption, failing_on_contradiction

key = typer.Typer(rich_markup_mode=None)
app.add_typer(key, name="key")

_NewFile = Annotated[Path, typer.Argument(metavar="FILE", help="A new file, which only its owner can read.")]


@key.callback(invoke_without_command=True)
def show(context: typer.Context, log: LogOption = None) -> None:
    """Print the log's public key. Its subcommands make and rotate the secret ones."""
    from maf_audit.review.sources import open_source

    if context.invoked_subcommand:
        if log is not None:  # ignored, it would let a rotation fall on the default log
            fail(f"Put --log after `{context.invoked_subcommand}`.")
        return
    with open_source(log) as source:
        print(plain(source.key() or fail(f"{source.name} holds no key.", CHECK_FAILED)))


@key.command()
def new(file: _NewFile) -> None:
    """Make the secret keys for a new log, to give to all its writers."""
    from maf_audit.log.keys import Keys, KeySource

    _require_new(file)
    KeySource(file, file).save(Keys.generate(), replace=False)
    _say(f"Wrote {file}. Give it to every writer as MAF_AUDIT_KEY_FILE, or its text as MAF_AUDIT_KEYS.")


@key.command()
def stage(file: _NewFile, log: LogOption = None, key_file: KeyFileOption = None) -> None:
    """Copy the log's keys and add a spare signing key, to give to all writers before a rotation."""
    from maf_audit.admin.rotation import with_spare
    from maf_audit.log.keys import KeySource
    from maf_audit.log.signing import load_keys
    from maf_audit.log.store import read_store

    _require_new(file)
    with read_store(log) as store:
        KeySource(file, file).save(with_spare(load_keys(store, key_file), store.head().key), replace=False)
    _say(f"Wrote {file}. Once every writer has it, run `maf-audit key rotate` with it.")


@key.command()
def rotate(actor: ActorOption, log: LogOption = None, key_file: KeyFileOption = None) -> None:
    """Hand the log to a new signing key, and print its public key. Old checkpoints still verify."""
    from maf_audit.admin import rotation
    from maf_audit.log.database import is_postgres, resolve
    from maf_audit.log.keys import KeySource
    from maf_audit.log.signing import open_existing

    with failing_on_contradiction(), open_existing(log) as store:
        source = KeySource(key_file, store.database.default_key_file)
        # SQLite's writers are on this machine and read the key file again. A fleet's have copies.
        print(plain(rotation.rotate(store, source, actor, stage=not is_postgres(resolve(log)))))


def _require_new(file: Path) -> None:
    if file.expanduser().exists():
        fail(f"{file} exists. Keys are never overwritten: name a new file.")


def _say(message: str) -> None:
    print(plain(message), file=sys.stderr)
