"""The pages. They decide nothing: `approvals` says who may see a request, and whose answer counts."""

import asyncio
import json
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from maf_audit.evidence import assertion as passkeys
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.record import Record
from maf_audit.inbox import ceremonies, words
from maf_audit.inbox.guards import origin_of
from maf_audit.inbox.sign_in import Approver
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store
from maf_audit.review.tell.story import TooLong, tell
from maf_audit.state import passkeys as enrolment
from maf_audit.state.approvals.listing import ApprovalRequest
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import commit

if TYPE_CHECKING:
    from maf_audit.governance import Governance

PAGE = 25
_FILTERS = ("tool", "user", "state")


class Visit(NamedTuple):
    """A request from someone who is signed in."""

    http: Request
    me: Approver
    token: str
    """For the forms on the page that they get."""
    form: dict[str, str]

    @property
    def root(self) -> str:
        return str(self.http.scope.get("root_path", ""))


class Pages:
    def __init__(self, governance: "Governance", trace_url: str | None, *, can_sign_out: bool) -> None:
        self._governance = governance
        self._log = governance.audit._journal
        self._state = governance._services.log
        self._templates = words.templates()
        self._templates.globals |= {"trace_url": trace_url, "can_sign_out": can_sign_out}

    async def waiting(self, visit: Visit) -> Response:
        return await self._list(visit, "/", "pending")

    async def history(self, visit: Visit) -> Response:
        state = visit.http.query_params.get("state")
        return await self._list(visit, "/history", state if state and state != "pending" else "closed")

    async def _list(self, visit: Visit, section: str, state: str) -> Response:
        query = visit.http.query_params
        filters = {name: value for name in _FILTERS if (value := query.get(name, "").strip())}
        after = query.get("after")
        try:
            found = await self._governance.requests(
                state=state,
                role=visit.me.roles,
                tenant=visit.me.tenant or "",
                tool=filters.get("tool"),
                user=filters.get("user"),
                after=after,
                limit=PAGE + 1,
                newest_first=state != "pending",
            )
        except ValueError as error:
            raise HTTPException(400, f"This address is not valid: {error}.") from None

        def address(after: str | None) -> str:
            fields = urlencode(filters | ({"after": after} if after else {}))
            return visit.root + section + (fields and f"?{fields}")

        return await self._render(
            visit,
            "list.html",
            section=section,
            source=address(after),
            requests=found[:PAGE],
            filters=filters,
            first=after and address(None),
            next=found[PAGE:] and address(found[PAGE - 1].cursor),
        )

    async def request(self, visit: Visit) -> Response:
        found = await self._find(visit)
        if "whole" in visit.http.query_params and found.arguments is not None:
            # In ASCII, so that nothing in it is invisible.
            return PlainTextResponse(await asyncio.to_thread(json.dumps, found.arguments, indent=2))
        return await self._show(visit, found)

    async def answer(self, visit: Visit) -> Response:
        found, form, me = await self._find(visit), visit.form, visit.me
        verdict, reason = form.get("verdict"), form.get("reason", "").replace("\r\n", "\n").strip()
        if verdict not in ("approve", "reject"):
            return await self._show(visit, found, "Choose Approve or Reject.", 400)
        if verdict == "reject" and not reason:
            return await self._show(visit, found, "Give a reason for the rejection.", 400)
        approved, response = verdict == "approve", form.get("passkey") or None
        # The ID in the address, not `found.id`: if the agent has asked again, the new request was not seen.
        seen = visit.http.path_params["id"]
        try:
            with self._governance.scope(tenant=me.tenant):
                await self._governance._answer(
                    seen, me.name, me.roles, reason, approved=approved, passkey=response
                )
        except ApprovalError as error:
            problem = words.refusal_text(Refusal(error.reason))
            return await self._show(visit, await self._find(visit), problem, 409)
        except ValueError as error:
            return await self._show(visit, found, f"The {error}.", 400)
        return RedirectResponse(_address(visit, found), 303)

    async def _find(self, visit: Visit) -> ApprovalRequest:
        found = await self._governance.request(visit.http.path_params["id"], tenant=visit.me.tenant or "")
        if found is None or not found.is_for(visit.me.roles):  # one answer, so that IDs cannot be probed
            raise HTTPException(404, "There is no such request, or it is not for your roles or your tenant.")
        return found

    async def _show(
        self, visit: Visit, found: ApprovalRequest, problem: str | None = None, status: int = 200
    ) -> Response:
        me, outcome = visit.me, None
        signing: dict[bool, str | None] = {True: None, False: None}
        if found.state is not State.PENDING:
            outcome = await asyncio.to_thread(self._log.query, lambda store: _outcome(store, found))
        elif words.needs_passkey(found):
            keys = enrolment.keys_in(await self._keys_of(me)).values()
            vote = found._row.facts(approver=me.name)
            for approved in signing:
                challenge = passkeys.challenge(self._log.origin, vote, approved=approved)
                signing[approved] = ceremonies.to_sign(origin_of(visit.http), challenge, keys)
        return await self._render(
            visit,
            "request.html",
            status,
            section="/" if found.state is State.PENDING else "/history",
            source=_address(visit, found),
            request=found,
            trace_id=found._row.asked.trace_id,  # if no tracer saw it, `ship` makes the trace under this ID
            yes_refused=found.refuses(me.name, me.roles),
            no_refused=found.refuses(me.name, me.roles, approved=False),
            signing=signing,
            outcome=outcome and words.outcome_text(outcome),
            problem=problem,
            typed=visit.form.get("reason", ""),
        )

    async def passkeys(self, visit: Visit) -> Response:
        records = await self._keys_of(visit.me)
        keys, site = enrolment.keys_in(records).values(), origin_of(visit.http)
        options = ceremonies.to_enrol(site, self._log.origin, visit.me, keys, visit.token)
        return await self._render(visit, "passkeys.html", section="/passkeys", keys=records, options=options)

    async def enrol(self, visit: Visit) -> Response:
        me, challenge = visit.me, ceremonies.enrolment_challenge(visit.form["csrf"])
        response = visit.form.get("passkey", "")
        key = passkeys.read_registration(response, challenge, origin_of(visit.http), me.name, me.tenant)
        if key is None:
            raise HTTPException(400, "That is no new passkey that verified its user. Nothing was recorded.")
        try:
            self._log.admit()
            await commit(self._state, partial(enrolment.enrol, key=key))
        except ApprovalError as error:
            raise HTTPException(409, str(error)) from None
        return RedirectResponse(f"{visit.root}/passkeys", 303)

    async def _keys_of(self, me: Approver) -> list[Record]:
        return await commit(self._state, partial(enrolment.enrolled, approver=me.name, tenant=me.tenant))

    async def sign_out(self, visit: Visit) -> Response:
        visit.http.session.clear()
        return self.message(visit.http, "You are signed out", "You can close this window.")

    def message(self, http: Request, title: str, text: str, status: int = 200) -> Response:
        context = {"root": http.scope.get("root_path", ""), "me": None, "source": None}
        page = self._templates.get_template("message.html").render(context, title=title, text=text)
        return HTMLResponse(page, status)

    async def _render(self, visit: Visit, name: str, status: int = 200, **values: Any) -> Response:
        """On a thread, since agents may share this event loop, and arguments may be large."""
        context = {"root": visit.root, "me": visit.me, "csrf": visit.token, "source": None, **values}
        page = await asyncio.to_thread(self._templates.get_template(name).render, context)
        return HTMLResponse(page, status)


def _address(visit: Visit, found: ApprovalRequest) -> str:
    return f"{visit.root}/requests/{quote(found.id, safe='')}"


def _outcome(store: Store, found: ApprovalRequest) -> str:
    """What the records say became of the call, as `explain` would."""
    source, asked = StoreSource(store), found._row.asked.id
    try:
        calls = tell(source, Query(equal={"id": asked})).calls
    except TooLong:
        return "incomplete"
    return calls[0].outcome if calls and not source.problems else "incomplete"
