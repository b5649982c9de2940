"""`maf-audit approvals`: the requests that can still be used, and answering or revoking them."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from maf_audit.admin.revocation import revoke as revoke_in
from maf_audit.cli.app import CHECK_FAILED, KeyFileOption, LogOption, app, fail, plain, warn
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.identity import require_name
from maf_audit.evidence.words import clock, count_text
from maf_audit.log.store import read_store
from maf_audit.review.phrases import terms_text
from maf_audit.state.approvals.request import DamagedRow, Request
from maf_audit.state.approvals.rows import open_requests
from maf_audit.state.approvals.table import State

if TYPE_CHECKING:
    from maf_audit.log.journal import Journal
    from maf_audit.state.approvals.listing import ApprovalRequest
    from maf_audit.telemetry.live import Telemetry

RequestId = Annotated[str, typer.Argument(metavar="REQUEST_ID", show_default=False)]
Approver = Annotated[
    str, typer.Option("--approver", "--actor", metavar="NAME", help="Who answers. It goes on record.")
]
Roles = Annotated[
    list[str] | None, typer.Option("--role", metavar="ROLE", help="A role of theirs. May be repeated.")
]
Account = Annotated[
    str | None, typer.Option(metavar="ID", help="Their ID, which stays when their name changes.")
]
Reason = Annotated[
    str | None, typer.Option(metavar="TEXT", help="It is sealed. A rejection's goes to the model.")
]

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
    damaged: list[DamagedRow] = []
    with read_store(log) as store:
        found = [request for request in open_requests(store, damaged.append) if not request.is_overdue]
    found.sort(key=_asked)
    if found:
        print(*(map(_json, found) if as_json else _table(found)), sep="\n")
    _end_on_damage(damaged)
    if not found:
        fail("No approval is pending.", CHECK_FAILED)


@approvals.command()
def show(
    context: typer.Context,
    request_id: RequestId,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    log: LogOption = None,
    key_file: KeyFileOption = None,
) -> None:
    """Show a request whole: its arguments, its terms and its votes."""
    request = _find(log or context.obj, key_file, request_id)
    if request.id != request_id:
        warn("That request was replaced by this one.")
    for line in [json.dumps(_fields(request))] if as_json else map(plain, _lines(request)):
        print(line)


@approvals.command()
def approve(
    context: typer.Context,
    request_id: RequestId,
    approver: Approver,
    roles: Roles = None,
    account: Account = None,
    reason: Reason = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change an editable argument. May be repeated."),
    ] = None,
    log: LogOption = None,
    key_file: KeyFileOption = None,
) -> None:
    """Say yes to a request that `show` can show. Names and roles are taken on trust."""
    _answer(
        log or context.obj,
        key_file,
        request_id,
        approver,
        roles or [],
        account,
        reason,
        changes or [],
        approved=True,
    )


@approvals.command()
def reject(
    context: typer.Context,
    request_id: RequestId,
    approver: Approver,
    roles: Roles = None,
    account: Account = None,
    reason: Reason = None,
    log: LogOption = None,
    key_file: KeyFileOption = None,
) -> None:
    """Say no to a request, which ends it."""
    _answer(
        log or context.obj, key_file, request_id, approver, roles or [], account, reason, [], approved=False
    )


@approvals.command()
def expire(context: typer.Context, log: LogOption = None, key_file: KeyFileOption = None) -> None:
    """Record the end of each overdue request. Workers do this by themselves while they run."""
    from maf_audit.state.expiry import Expiry

    with _writing(log or context.obj, key_file) as (journal, telemetry):
        expiry = Expiry(journal, telemetry)
        count = expiry.sweep()
        expiry.stop()
    print(f"Closed {count_text(count, 'overdue request')}.")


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
    count, damaged = revoke_in(log or context.obj, request_id, actor)
    if not (count or every or damaged):
        fail("No open request has that ID. `maf-audit approvals` lists them.", CHECK_FAILED)
    print(f"Revoked {count} request{'' if count == 1 else 's'}.")
    _end_on_damage(damaged)


def _end_on_damage(damaged: list[DamagedRow]) -> None:
    if damaged:
        fail("\n".join(map(str, damaged)))


def _find(log: str | None, key_file: Path | None, request_id: str) -> "ApprovalRequest":
    from maf_audit.log.signing import load_keys
    from maf_audit.state.approvals.listing import find_one

    with read_store(log) as store:
        request = find_one(store, load_keys(store, key_file), request_id, None)
    return request or fail("No request has that ID. `maf-audit approvals` lists the open ones.", CHECK_FAILED)


@contextmanager
def _writing(log: str | None, key_file: Path | None) -> Iterator[tuple["Journal", "Telemetry"]]:
    from maf_audit.export.live_spans import sending_spans
    from maf_audit.log.journal import Journal
    from maf_audit.telemetry.live import Telemetry

    with sending_spans(warn) as provider, closing(Journal(log, key_file, create=False)) as journal:
        yield journal, Telemetry(provider, None, ())


def _answer(
    log: str | None,
    key_file: Path | None,
    request_id: str,
    approver: str,
    roles: list[str],
    account: str | None,
    reason: str | None,
    changes: list[str],
    *,
    approved: bool,
) -> None:
    import asyncio

    from maf_audit.state.approvals.answering import Answer, record_answer
    from maf_audit.state.approvals.sealed import checked_reason
    from maf_audit.state.logs import WorkerLog

    try:
        approver, reason = require_name("--approver", approver), checked_reason(reason)
        if account is None:
            account = None
        else:
            account = require_name("--account", account)
    except ValueError as error:
        fail(error)
    arguments = _typed(changes, _find(log, key_file, request_id))  # a typing error needs no record
    with _writing(log, key_file) as (journal, telemetry):
        answer = Answer(
            request_id=request_id,
            approved=approved,
            approver=approver,
            roles=roles,
            account=account,
            reason=reason,
            arguments=arguments,
        )
        try:
            asyncio.run(record_answer(WorkerLog(journal, telemetry), answer))
        except ApprovalError as error:
            fail(error, CHECK_FAILED)
    request = _find(log, key_file, request_id)
    if arguments and request.id != request_id:
        print(plain(f"The call is changed, and is judged again before it runs. Its ID is now {request.id}"))
    if request.state is State.PENDING:
        print(plain(f"The vote is counted. The request still needs {terms_text(request.missing)}."))
    else:
        print(f"The request is {request.state}.")


def _typed(changes: list[str], request: "ApprovalRequest") -> dict[str, Any]:
    from maf_audit.state.approvals.changes import checked_arguments, from_typed

    values = {}
    try:
        for change in changes:
            name, has_value, text = change.partition("=")
            if not has_value or name in values:
                fail("--set takes each name once, with its value, such as --set amount=500.")
            if name not in request.editable:
                fail(f"{name} cannot be changed. Editable: {', '.join(request.editable) or 'nothing'}.")
            values[name] = from_typed(name, text, (request.arguments or {}).get(name))
        return checked_arguments(values)
    except ValueError as error:
        fail(error)


def _fields(request: "ApprovalRequest") -> dict[str, Any]:
    names = (
        each.name for each in dataclasses.fields(request) if each.name not in ("cursor", "_row", "_digits")
    )
    fields = msgspec.to_builtins({name: getattr(request, name) for name in names if name != "arguments"})
    fields["votes"] = [{name: vote[name] for name in vote if name[0] != "_"} for vote in fields["votes"]]
    return {**fields, "arguments": request.arguments}


def _lines(request: "ApprovalRequest") -> Iterator[str]:
    facts = {
        "request": request.id,
        "state": request.state,
        "tool": request.tool,
        "asked by": request.user,
        "tenant": request.tenant,
        "session": request.session_id,
        "rule": request.rule,
        "reason": request.reason,
        "needs": terms_text(request.approvers),
        "editable": ", ".join(request.editable),
        "changed by": " and ".join(request.changed_by),
        "was": request.changed_from and json.dumps(request.changed_from, ensure_ascii=False),
        "asked": f"{request.asked_at:%F %T} UTC",
        "expires": request.expires_at and f"{request.expires_at:%F %T} UTC",
        "trace": request.trace_id,
    }
    yield from (f"{label:10} {value}" for label, value in facts.items() if value)
    for vote in request.votes:
        key = ""
        if vote.passkey:
            key = f", with the passkey {vote.passkey}"
        reason = f": {vote.reason}" if vote.reason else ""
        yield f"{'yes' if vote.approved else 'no':10} {vote.approver}, {vote.time:%F %T} UTC{key}{reason}"
    if request.arguments is None:
        yield f"{'arguments':10} not shown: {request.not_shown}"
    else:
        yield "arguments"
        yield from json.dumps(request.arguments, indent=2, ensure_ascii=False).split("\n")


def _asked(pending: Request) -> str:
    return pending.asked.time


def _id(pending: Request) -> str | None:
    """A held call was never a request, and goes by its occurrence."""
    correlation = pending.asked.data.correlation
    return pending.id_to_answer or (correlation.occurrence_id if correlation else None)


def _json(pending: Request) -> str:
    fields = {"request_id": _id(pending), "state": pending.state, "approver": pending.approver}
    return json.dumps(fields | {"request": json.loads(msgspec.json.encode(pending.asked))})


def _table(found: list[Request]) -> Iterable[str]:
    rows = [["REQUEST", "TOOL", "KIND", "STATE", "SESSION", "TENANT", "ASKED (UTC)", "EXPIRES (UTC)"]]
    for pending in found:
        request, host = pending.asked, pending.asked.data.host
        names = " and ".join(pending.tally.voters) or pending.approver
        if names:
            state = f"{'granted by' if pending.answer else 'pending, with a yes from'} {names}"
        else:
            state = pending.state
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
