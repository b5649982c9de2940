"""Changing a call before approving it: first the fields, then the changed call to confirm and sign."""

import asyncio
import json
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from maf_audit.evidence import assertion as passkeys
from maf_audit.inbox import ceremonies, words
from maf_audit.inbox.fate import obstacles
from maf_audit.inbox.guards import origin_of
from maf_audit.inbox.pages import Pages, Visit
from maf_audit.inbox.passkey_page import PasskeyPage
from maf_audit.inbox.request_page import RequestPage
from maf_audit.inbox.view import View
from maf_audit.state import passkeys as enrolment
from maf_audit.state.approvals import changes
from maf_audit.state.approvals.changes import Arguments, Versions
from maf_audit.state.approvals.digits import with_digits
from maf_audit.state.approvals.listing import ApprovalRequest
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.table import State

if TYPE_CHECKING:
    from maf_audit.governance import Governance

_MAX_FIELD = 3000
"""Characters of a value that can be edited here. In any script, that fits in a form."""


class ChangePage:
    def __init__(self, governance: "Governance", pages: Pages, one: RequestPage, keys: PasskeyPage) -> None:
        self._log = governance.audit._journal
        self._services = governance._services
        self._pages, self._one, self._keys = pages, one, keys

    async def show(self, visit: Visit) -> Response:
        found = await self._one.find(visit)
        _require_editable(visit, found)
        return await self._render(visit, found, {})

    async def send(self, visit: Visit) -> Response:
        found = await self._one.find(visit)
        if "arguments" in visit.form:
            return await self._approve(visit, found)
        _require_editable(visit, found)
        try:
            values = changes.checked_arguments(_typed_values(visit, found))
        except ValueError as error:
            return await self._render(visit, found, {}, f"{error}.", 400)
        if not values:
            return await self._render(visit, found, {}, "You have changed nothing.", 400)
        return await self._render(visit, found, values)

    async def _approve(self, visit: Visit, found: ApprovalRequest) -> Response:
        try:
            values = changes.checked_arguments(json.loads(visit.form["arguments"]))
        except (TypeError, ValueError, RecursionError):
            raise HTTPException(400, "This form is damaged. Nothing was recorded.") from None
        refusal = None
        if not _is_on_record(visit, found, values):
            reason = visit.form.get("reason", "").replace("\r\n", "\n")
            try:
                refusal = await self._one.record(visit, reason, approved=True, arguments=values)
            except ValueError as error:
                raise HTTPException(400, f"The {error}. Nothing was recorded.") from None
            found = await self._one.find(visit)
        if refusal and not _is_on_record(visit, found, values):  # a second click is no failure
            raise HTTPException(409, f"Your change was not counted. {words.refusal_text(refusal)}")
        return RedirectResponse(View.around(visit).request(found.id), 303)

    async def _render(
        self,
        visit: Visit,
        found: ApprovalRequest,
        values: Arguments,
        problem: str | None = None,
        status: int = 200,
    ) -> Response:
        """With new `values`, the changed call. With none, the fields."""
        view, arguments, fields = View.around(visit), found.arguments or {}, _fields(found)
        add_passkey = view.beside("/passkeys", request=found.id)
        signing = None
        if words.needs_passkey(found):
            signing = await self._signing(visit, found, values)
            if signing is None:
                return RedirectResponse(add_passkey, 303)
        read_obstacles = partial(obstacles, services=self._services, request=found._row)
        return await self._pages.render(
            visit,
            "change.html",
            status,
            section="/",
            request=found,
            action=view.beside(f"/change/{quote(found.id, safe='')}"),
            back=view.request(found.id),
            whole=view.request(found.id, whole="1"),
            add_passkey=add_passkey,
            fields={name: visit.form.get(f"value.{name}", text) for name, text in fields.items()},
            changes=values,
            replaced={name: arguments[name] for name in values},
            others={name: value for name, value in arguments.items() if name not in (values or fields)},
            as_json=json.dumps(values),
            signing=signing,
            obstacles=await asyncio.to_thread(self._log.query, read_obstacles),
            problem=problem,
            typed="",
        )

    async def _signing(self, visit: Visit, found: ApprovalRequest, values: Arguments) -> str | None:
        """What the browser needs to sign a yes to the changed call."""
        current = found.arguments or {}
        vote = changes.changed_facts(
            self._log.keys, found._row, Versions(current, current | values), visit.voter
        )
        challenge = passkeys.challenge(self._log.origin, vote, approved=True)
        keys = enrolment.keys_in(await self._keys.keys_of(visit.me)).values()
        return ceremonies.to_sign(origin_of(visit.http), challenge, keys)


def _require_editable(visit: Visit, found: ApprovalRequest) -> None:
    if found.id != visit.http.path_params["id"]:
        problem = words.refusal_text(Refusal.STALE)
    elif found.state is not State.PENDING:
        problem = "This request no longer waits for an answer."
    elif refusal := found._refuses(visit.voter, approved=False):
        problem = words.refusal_text(refusal)
    elif found.arguments is None or not found.editable:
        problem = "This call cannot be changed."
    else:
        return
    raise HTTPException(409, problem)


def _fields(found: ApprovalRequest) -> dict[str, str]:
    arguments = found.arguments or {}
    texts = {name: changes.as_typed(arguments[name]) for name in found.editable if name in arguments}
    for name in texts:
        number = with_digits(arguments[name], found._digits.get(name))
        if isinstance(number, Decimal):
            texts[name] = str(number)
    return {name: text for name, text in texts.items() if len(text) <= _MAX_FIELD}


def _typed_values(visit: Visit, found: ApprovalRequest) -> Arguments:
    """Of the fields that they have changed. Raises ValueError, with the cause."""
    arguments = found.arguments or {}
    values: dict[str, Any] = {}
    for name, text in _fields(found).items():
        typed = _with_line_feeds(visit.form.get(f"value.{name}", text))
        if typed != _with_line_feeds(text):
            values[name] = changes.from_typed(name, typed, arguments[name])
    return Versions(arguments, values).differences


def _with_line_feeds(text: str) -> str:
    """A browser sends every line end as CRLF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_on_record(visit: Visit, found: ApprovalRequest, values: Arguments) -> bool:
    mine = visit.last_vote_on(found)
    if not (mine and mine.approved and found.changed_by[-1:] == (mine.approver,) and found.arguments):
        return False
    return not Versions(found.arguments, values).differences
