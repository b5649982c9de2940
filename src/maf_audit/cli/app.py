"""What every subcommand shares: the application, `--log`, the exit codes and safe printing."""

import sys
from typing import Annotated, NoReturn

import typer

CHECK_FAILED = 1
"""The evidence fails a check, or nothing was found."""
BAD_CALL = 2

app = typer.Typer(
    name="maf-audit",
    help="Read, check and export the audit log of agents governed by maf-audit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
)

LogOption = Annotated[
    str | None,
    typer.Option(
        "--log",
        metavar="PATH_OR_URL",
        help="The audit log. Default: MAF_AUDIT_LOG, else .maf-audit/audit.db.",
        show_default=False,
    ),
]


def plain(value: object) -> str:
    """`value` on one line, with anything that a terminal would act on spelt out."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def fail(message: object, code: int = BAD_CALL) -> NoReturn:
    for line in str(message).split("\n"):
        print(plain(line), file=sys.stderr)
    raise SystemExit(code)
