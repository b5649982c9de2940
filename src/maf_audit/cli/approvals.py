"""`maf-audit approvals`: the requests that can still be used, and revoking them."""

import json
from collections.abc import Iterable
from typing import Annotated

import msgspec
import typer

from maf_audit.admin.revocation import revoke as revoke_in
from maf_audit.approvals.table import Request
from maf_audit.cli.app import CHECK_FAILED, LogOption, app, fail, plain
from maf_audit.evidence.identity import require_name
from maf_audit.log.change import Table
from maf_audit.log.store import read_store
from maf_audit.review.phrases import clock

approvals = typer.Typer(rich_markup_mode=None)
app.add_typer(approvals, name="approvals")


@approvals.callback(invoke_without_command=True)
def list_open(
    context: typer.Context,
    log: LogOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """List the requests that are pending, or granted and not yet used."""
    context.obj = log
    if context.invoked_subcommand:
        return
    with read_store(log) as store:
        found = sorted(
            (each for each in map(Request.decode, store.open_rows(Table.APPROVALS)) if not each.is_overdue),
            key=_asked,
        )
    if not found:
        fail("No approval is pending.", CHECK_FAILED)
    for line in map(_json, found) if as_json else _table(found):
        print(line)


@approvals.command()
def revoke(
    context: typer.Context,
    actor: Annotated[str, typer.Option(metavar="NAME", help="Who revokes. It goes on record.")],
    request_id: Annotated[str | None, typer.Argument(metavar="[REQUEST_ID]", show_default=False)] = None,
    every: Annotated[bool, typer.Option("--all", help="Every request that can still be used.")] = False,
    log: LogOption = None,
) -> None:
    """Withdraw a request, so that no answer to it runs anything."""
    if every == (request_id is not None):
        fail("Give one request's ID, or --all.")
    try:
        require_name("--actor", actor)
    except ValueError as error:
        fail(error)
    count = revoke_in(log or context.obj, request_id, actor)
    if not (count or every):
        fail("No open request has that ID. `maf-audit approvals` lists them.", CHECK_FAILED)
    print(f"Revoked {count} request{'' if count == 1 else 's'}.")


def _asked(pending: Request) -> str:
    return pending.asked.time


def _id(pending: Request) -> str | None:
    """A held call was never a request, and goes by its occurrence."""
    correlation = pending.asked.data.correlation
    return pending.terms.request_id or (correlation.occurrence_id if correlation else None)


def _json(pending: Request) -> str:
    fields = {"request_id": _id(pending), "state": pending.state, "approver": pending.approver}
    return json.dumps(fields | {"request": json.loads(msgspec.json.encode(pending.asked))})


def _table(found: list[Request]) -> Iterable[str]:
    rows = [["REQUEST", "TOOL", "KIND", "STATE", "SESSION", "TENANT", "ASKED (UTC)", "EXPIRES (UTC)"]]
    for pending in found:
        request, host = pending.asked, pending.asked.data.host
        state = f"granted by {pending.approver}" if pending.approver else pending.state
        cells = (
            _id(pending),
            request.data.tool,
            pending.kind,
            state,
            request.session_id,
            host and host.tenant,
        )
        times = (clock(request.time), clock(pending.terms.expires or request.time))
        rows.append([plain(cell or "-") for cell in (*cells, *times)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
